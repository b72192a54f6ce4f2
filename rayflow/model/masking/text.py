"""Masking the secrets that a process has seen, and those that a text's shape gives away."""

import json
import re
import shlex
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

from rayflow.model.masking.shapes import MASK, find_spans, without_spans

# Masking anything shorter would garble ordinary text, and so give the secret away.
SHORTEST_SECRET = 4
SEARCHED_AT_ONCE = 4 << 20


class Masker:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets: set[str] = set()
        # Each way in which a secret may be written, with that secret.
        self._spellings: dict[str, str] = {}
        self._pattern: re.Pattern[str] | None = None
        for secret in secrets:
            self.add(secret)

    @property
    def has_secrets(self) -> bool:
        return bool(self.secrets)

    def add(self, secret: str) -> bool:
        """Remember a secret, and return whether it is new."""
        if len(secret.strip()) < SHORTEST_SECRET or secret in self.secrets:
            return False
        self.secrets.add(secret)
        in_json = json.dumps(secret)[1:-1]
        spellings = {secret, repr(secret)[1:-1], in_json, json.dumps(in_json)[1:-1]}
        spellings |= {encode(secret, safe="", errors="replace") for encode in (quote, quote_plus)}
        if "'" in secret:
            spellings.add(shlex.quote(secret)[1:-1])
        # A log is masked line by line, so each line of a secret such as a private key counts too.
        spellings |= {line.strip() for line in secret.splitlines() if len(line.strip()) >= SHORTEST_SECRET}
        self._spellings |= dict.fromkeys(spellings, secret)
        self._pattern = None
        return True

    def mask(self, text: str, found: set[str] | None = None) -> str:
        """Mask the secrets in a text, and add them to `found`."""
        text = self.mask_seen(text, found)
        if not (text and (spans := find_spans(text))):
            return text
        if found is not None:
            values = (text[span.start : span.end] for span in spans if not span.is_ordinary)
            found.update(value for value in values if MASK not in value)
        return without_spans(text, spans)

    def mask_seen(self, text: str, found: set[str] | None = None) -> str:
        if not self._spellings:
            return text
        if self._pattern is None:
            self._pattern = re.compile("|".join(map(re.escape, sorted(self._spellings, key=len, reverse=True))))
        if found is not None:
            found.update(self._spellings[spelling] for spelling in self._pattern.findall(text))
        return self._pattern.sub(MASK, text)

    def seen_in(self, data: bytes | memoryview) -> set[str]:
        """The secrets that occur in binary data, such as a pickle or a file."""
        if not self._spellings:
            return set()
        view, found = memoryview(data).cast("B"), set[str]()
        # NumPy keeps text in UTF-32. Large data is numbers, for which that would only double the time.
        encodings = ("utf-8", "utf-32-le") if len(view) <= SEARCHED_AT_ONCE else ("utf-8",)
        needles = {
            spelling.encode(encoding, "surrogatepass"): secret
            for spelling, secret in self._spellings.items()
            for encoding in encodings
        }
        overlap = max(map(len, needles))
        for start in range(0, len(view), SEARCHED_AT_ONCE):
            piece = bytes(view[start : start + SEARCHED_AT_ONCE + overlap])
            found.update(secret for needle, secret in needles.items() if needle in piece)
        return found
