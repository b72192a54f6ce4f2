"""Secrets that show in the shape of a text: in a URL, a DSN, a header, a command line, or JSON that does not parse."""

import re
import string
from collections.abc import Iterator
from typing import NamedTuple

from rayflow.model.masking.names import is_plain, is_secret, is_sensitive, is_strong

MASK = "***"

# Every sensitive name and every shape has one of these, and looking for them is far quicker than any pattern.
_NAME_HINTS = (
    *(b"pass", b"pwd", b"secret", b"token", b"key", b"cred", b"auth", b"bearer", b"webhook", b"account", b"string"),
    *(b"dsn", b"prox", b"jwt", b"cookie", b"psk", b"sig=", b"signature="),
)
# These count only at the end of a word, since so many others contain them.
_SHORT_HINTS = {hint: re.compile(hint + rb"(?![a-z])") for hint in (b"pw", b"sas", b"pat", b"otp", b"pin")}
# No shape is without one of these, and most short strings are.
_PUNCTUATION = re.compile(r"[:=]|--|</|earer ")
# A password may hold an @, a slash or an apostrophe that nobody escaped.
_IN_PASSWORD = r"""(?:(?!://|'[,:)\]}])[^\s"])"""
_TO_HOST = r"@(?=[\w\[/%.-])(?!sha256:)"
_SHAPES = {
    b":\\": (rf""":(?:\\{{1,7}}/){{2}}[^\s:/"'?#]*:(?!\d+[\\?,])({_IN_PASSWORD}{{1,512}}){_TO_HOST}""",),
    b"://": (
        # A port is no password. Digits and a slash are a port on the web, and where a query follows.
        rf"""://[^\s:/@"'?#]*:(?!\d+[/?,])({_IN_PASSWORD}{{1,512}}){_TO_HOST}""",
        rf"""(?<!http)(?<!https)://[^\s:/@"'?#]+:(\d{{1,64}}/[^\s"'?:]{{0,512}}){_TO_HOST}""",
        # After user@host, a colon and a slash belong to a path, as in git's addresses.
        rf"""://[^\s:/@"'?#]+@[^\s:/@"'?#]+:(?!\d+[?,])((?:(?!/){_IN_PASSWORD}){{1,512}}){_TO_HOST}""",
        r"(?:(?<=http)|(?<=https))://([\w%.~-]{16,512})@",
        r"://(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/*-]+)",
    ),
    b"@tcp(": (r"""(?<![\w.-])[\w.-]{1,64}:([^\s"']{1,512})@tcp\(""",),
    b"jdbc:oracle": (r"""jdbc:oracle:\w+:\w+/([^\s"']{1,512})@""",),
    b"private key": (r"-----BEGIN [A-Z ]{0,32}PRIVATE KEY[A-Z ]{0,32}-----((?:(?!-----END)[\w\s+/=\\:,*-])+)",),
    b"bearer ": (r"\b[Bb]earer +((?=[\w.~+/=-]*\d)[\w.~+/=-]{8,})",),
}
_PATTERNS = {hint: list(map(re.compile, patterns)) for hint, patterns in _SHAPES.items()}
_HINTS = (*_NAME_HINTS, *_SHORT_HINTS, *_SHAPES)
_ANY_HINT = re.compile(b"|".join(map(re.escape, _HINTS)))
_PHRASE_ENDS = b"\"'\\{}[]()<>,;=&?\t"
_PHRASES = bytes.maketrans(_PHRASE_ENDS + b"0123456789", b"\n" * len(_PHRASE_ENDS) + b"_" * 10)
_IN_QUERIES = frozenset({"sig", "signature", "key", "x-amz-signature", "x-goog-signature"})

_LONGEST_NAME = 100
_IN_NAMES = f"{string.ascii_letters}{string.digits}_.-"
_NAME_END = re.compile(rf"[\w.-]{{0,{_LONGEST_NAME}}}", re.ASCII)
_SEPARATOR = re.compile(r"""(\\*["'])?([ \t]*(?:=>|[:=])(?![=:]|//)(?:\s*(?=\\*["'{\[])|(?(1)\s*|[ \t]*))| +|>)""")
_IN_ELEMENT = re.compile(r"[^<]*(?=</)|")
_BLOCK_OPENING = re.compile(r"(?:[|>][+\d-]{0,2})?[ \t\r]*\n\s*")
_YAML_MEMBER = re.compile(r"(?:- )?[\w.-]+:(?:\s|\Z)")
_CALL_OR_ITEM = re.compile(r"[\w.]{1,100}[(\[]")
# With its backslashes, since JSON within a string has its quotes escaped.
_OPENING_QUOTE = re.compile(r"""b?(\\*["'])""")
_IN_QUERY = re.compile(r"""[^\s&#"'\\<>]*""")
_IN_DSN = re.compile(r"""[^;\n"'\\]*""")
_ONE_WORD = re.compile(r"""[^\s"']*[^\s"',;)\]}\\]|""")
_TO_LINE_END = re.compile(r"[^\n]*\S|")
_TO_QUOTE = re.compile(r"""[^\n"']*[^\s"'\\]|""")
_TO_MEMBER_END = re.compile(r"[^\n,}\]]*[^\s,}\]]|")
_NESTING = re.compile(r""""(?:\\.|[^"\\\n])*"?|'[^'\n]*'|[\[\]{}]""")
_NUMBER = re.compile(r"[-+]?\d[\d.,]{0,24}(?:e[-+]?\d+|[kKMBT%])?(?![^\s,;)\]}\"'\\&])")
_FLAT_LIST = re.compile(r"\[[^:={]{0,16384}\]")
_LISTED = re.compile(r"""[^\s,'"\[\]]+""")
_NOT_SECRETS = frozenset({"true", "false", "null", "none", "[]", "{}"})
# What a template or a shell puts a secret in place of.
_PLACEHOLDER = re.compile(r"\{\{|\$\{?[A-Z_]+\}?\Z|\$\(")


class Span(NamedTuple):
    """Where a secret is in a text."""

    start: int
    end: int
    # Where the text that shows it to be a secret begins, such as its name.
    label_start: int
    # An ordinary word under a weak name is masked where it stands, and nowhere else.
    is_ordinary: bool = False


def may_hold_secrets(text: str) -> bool:
    """False only if no name or shape in the text, which may be JSON, can be a secret's. Far quicker than masking."""
    folded = _folded(text)
    if len(folded) < _LONGEST_NAME and not _ANY_HINT.search(folded):
        return False
    hints = list(_hints_in(folded))
    if any(pattern.search(text) for hint in hints for pattern in _PATTERNS.get(hint, ())):
        return True
    if all(hint in _PATTERNS for hint in hints):
        return False
    if any(hint in folded for hint in (b"sig=", b"signature=", b"key=")):
        return True
    # However long a value is, it has few different phrases once their digits are gone.
    phrases = set(text.encode("ascii", "replace").replace(b"\\n", b"\n").translate(_PHRASES).split(b"\n"))
    hinted = (phrase.decode() for phrase in phrases if _ANY_HINT.search(phrase.lower()))
    return any(is_sensitive(name) for phrase in hinted for name in (phrase, *re.split("[ :/]", phrase)))


def find_spans(text: str) -> list[Span]:
    """Find the secrets in a text, in order and with none overlapping another."""
    if not _PUNCTUATION.search(text):
        return []
    folded, found = _folded(text), list[Span]()
    for hint in _hints_in(folded):
        if hint in _PATTERNS:
            matches = (match for pattern in _PATTERNS[hint] for match in pattern.finditer(text))
            found += (Span(*match.span(1), match.start()) for match in matches)
        else:
            found += _named(text, folded, hint)
    spans: list[Span] = []
    for span in sorted(found):
        if spans and span.start < spans[-1].end:
            spans[-1] = spans[-1]._replace(end=max(span.end, spans[-1].end))
        elif not _PLACEHOLDER.match(text[span.start : span.end]):
            spans.append(span)
    return spans


def without_spans(text: str, spans: list[Span]) -> str:
    starts = [0, *(span.end for span in spans)]
    ends = [*(span.start for span in spans), len(text)]
    return MASK.join(text[start:end] for start, end in zip(starts, ends, strict=True))


def _folded(text: str) -> bytes:
    """The text in lower case, with each character at the position that it had."""
    return text.encode("ascii", "replace").lower()


def _hints_in(folded: bytes) -> Iterator[bytes]:
    present = filter(folded.__contains__, _HINTS)
    return (hint for hint in present if hint not in _SHORT_HINTS or _SHORT_HINTS[hint].search(folded))


def _named(text: str, folded: bytes, hint: bytes) -> Iterator[Span]:
    at = folded.find(hint)
    while at >= 0:
        end = _end_of(_NAME_END, text, at)
        if separator := _SEPARATOR.match(text, end):
            # Only an option has its value after a space, and most words of a log are followed by one.
            lead = text[max(at - _LONGEST_NAME, 0) : at]
            name_start = at - len(lead) + len(lead.rstrip(_IN_NAMES))
            is_possible = separator[2].strip() or text.startswith("--", name_start)
            if is_possible and (span := _value_after(text, name_start, separator)):
                yield span
                end = span.end
        at = folded.find(hint, max(end, at + 1))


def _value_after(text: str, name_start: int, separator: re.Match[str]) -> Span | None:
    name, start = text[name_start : separator.start()], separator.end()
    before, sign = text[name_start - 1 : name_start], separator[2].strip()
    is_in_query = before in ("?", "&", ";") and separator[0] == "="
    if not (is_sensitive(name) or (is_in_query and name.lower() in _IN_QUERIES)):
        return None
    if not sign and (separator[1] or not name.startswith("--") or text.startswith("-", start)):
        return None
    is_weak = is_sensitive(name) and not is_strong(name)
    if is_weak and _is_data(name, text, start):
        return None
    if sign == ">":
        end = _end_of(_IN_ELEMENT, text, start) if before == "<" else start
    elif sign == ":" and not separator[1] and (block := _yaml_block(text, name_start, start)):
        start, end = block
        if is_weak and _YAML_MEMBER.match(text, start):
            return None  # Its members have names of their own.
    elif quote := _OPENING_QUOTE.match(text, start):
        start, end = quote.end(), _closing_quote(text, quote.end(), quote[1])
    elif text.startswith(("{", "["), start) and not text.startswith("{{", start):
        end = _closing_bracket(text, start)
    elif pattern := _bare_value(text, name_start, separator):
        end = _end_of(pattern, text, start)
    else:
        return None
    value = text[start:end]
    if not value or value.lower() in _NOT_SECRETS or (is_sensitive(name) and not is_secret(name, value)):
        return None
    return Span(start, end, name_start, is_ordinary=is_weak and is_plain(value))


def _is_data(name: str, text: str, start: int) -> bool:
    """Whether a weak name is followed by a number, or by a list that it would not hide in JSON."""
    if listed := _FLAT_LIST.match(text, start):
        return not is_secret(name, [item for item in _LISTED.findall(listed[0]) if not _NUMBER.fullmatch(item)])
    return bool(_NUMBER.match(text, start))


def _yaml_block(text: str, name_start: int, start: int) -> tuple[int, int] | None:
    """The lines below a name that are indented further, if its own line has no value."""
    lead = text[max(name_start - _LONGEST_NAME, 0) : name_start].rpartition("\n")[2]
    if lead.strip(" \t-") or not (opening := _BLOCK_OPENING.match(text, start)):
        return None
    if len(opening[0].rpartition("\n")[2]) <= len(lead):
        return None
    lines = re.compile(rf"[^\n]*(?:\n[\r\n]*[ \t]{{{len(lead) + 1}}}[^\n]*)*")
    return opening.end(), opening.end() + len(text[opening.end() : _end_of(lines, text, opening.end())].rstrip())


def _bare_value(text: str, name_start: int, separator: re.Match[str]) -> re.Pattern[str] | None:
    """What a value without quotes looks like here. None where the name is more likely part of a sentence or of code."""
    lead = text[max(name_start - _LONGEST_NAME, 0) : name_start].rpartition("\n")[2]
    if separator[1]:
        return _TO_MEMBER_END
    if separator[0] == "=":
        if lead.endswith(("?", "&")):
            return _IN_QUERY
        return _IN_DSN if lead.endswith(";") else _ONE_WORD
    if "=" in separator[0]:
        if not lead:
            return _TO_LINE_END
        # Elsewhere it may be a line of code, as in a traceback.
        if _CALL_OR_ITEM.match(text, separator.end()) or not is_strong(text[name_start : separator.start()]):
            return None
        return _TO_LINE_END if lead.isspace() else _ONE_WORD
    if ":" not in separator[0]:
        return _ONE_WORD
    if not lead.strip(" \t-"):
        return _TO_LINE_END
    if lead.endswith(("'", '"')) or text[name_start : separator.start()].lower().endswith("authorization"):
        return _TO_QUOTE
    if lead.rstrip().endswith(("{", ",")):
        return _TO_MEMBER_END
    word = text[separator.end() : _end_of(_ONE_WORD, text, separator.end())]
    return _ONE_WORD if len(word) >= 6 and not word.rstrip(".:").isalpha() else None


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    return match.end() if (match := pattern.match(text, start)) else start


def _closing_quote(text: str, start: int, quote: str) -> int:
    """The position of a string's closing quote, or of the end of the line for one that was cut off."""
    closing = re.compile(
        rf"(?<!\\)(?:\\\\)*?({re.escape(quote)})" if len(quote) == 1 else rf"(?<!\\)({re.escape(quote)})"
    )
    line_end = end if (end := text.find("\n", start)) >= 0 else len(text)
    return match.start(1) if (match := closing.search(text, start, line_end)) else line_end


def _closing_bracket(text: str, start: int) -> int:
    depth = 0
    for match in _NESTING.finditer(text, start, start + 16_384):
        if match[0] in "[{":
            depth += 1
        elif match[0] in "]}":
            depth -= 1
        if not depth:
            return match.end()
    return min(len(text), start + 16_384)
