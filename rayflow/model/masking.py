"""Keeping secrets out of text that people will read."""

import json
import re
from urllib.parse import quote

MASK = "***"
# Masking anything shorter would garble ordinary text, and so give the secret away.
SHORTEST_SECRET = 4
_SENSITIVE = re.compile(
    r"passw(or)?d|passphrase|secret|token|api_?key|access_key|private_key|authorization|keyfile_dict|service_account"
    r"|connection_string|webhook_url|auth_header|bearer|dsn|proxy|proxies",
    re.IGNORECASE,
)


def is_sensitive(name: object) -> bool:
    return isinstance(name, str) and bool(_SENSITIVE.search(name))


class Masker:
    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._spellings: set[str] = set()
        self._pattern: re.Pattern[str] | None = None

    @property
    def has_secrets(self) -> bool:
        return bool(self._secrets)

    def add(self, secret: str) -> bool:
        """Return whether the secret is new."""
        if len(secret.strip()) < SHORTEST_SECRET or secret in self._secrets:
            return False
        self._secrets.add(secret)
        quoted = quote(secret, safe="", errors="replace")
        self._spellings |= {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quoted}
        # A log is masked line by line, so each line of a secret such as a private key counts too.
        self._spellings |= {line.strip() for line in secret.splitlines() if len(line.strip()) >= SHORTEST_SECRET}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._spellings, key=len, reverse=True))))
        return True

    def mask(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text
