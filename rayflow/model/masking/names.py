"""Which names stand for secrets. A strong name hides any value. A weak one is also an ordinary word, and hides text."""

import re
from collections.abc import Iterator
from functools import lru_cache

from rayflow.model.value_tags import TAG


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# No harmless word contains these, so they count however the name is split.
_ANYWHERE = re.compile(
    r"passw(or)?d|passphrase|passcode|secret(?!ar(y|i)|ion)|credential|authori[sz]ation|bearer|webhook(url|$)"
    r"|(api|access|private)key|keyfile(dict|json)|serviceaccount|conn(ection)?string|authheader"
)
_SECRET_WORD = re.compile(r".*(pwd|dsn)|jwt|creds|cookies?|psk|(pg|db|ssh|user|admin|root|smtp|ftp|store|key)pass")
_STRONG_LAST_WORDS = _set("pw otp pin")
_WEAK_LAST_WORD = re.compile(r"auth|sas|pat|(https?|all)?prox(y|ies)(url)?")
_GLUED_TOKEN = re.compile(r"(access|api|auth|bot|github|hf|hub|oauth|refresh|session|slack)tokens?")
# A name that ends in one of these says something about a secret, and does not hold it.
_FACTS = _set(
    "at backend count email enabled error exception expiration expires expiry found len length lifetime limit name "
    "policy rate required seconds size time timeout ttl type usage warning"
)
_BEFORE_PLAIN_TOKEN = _set(
    "bos cls end eod eos eot first image mask max min num pad padding per sep special start stop unk"
)
_BEFORE_PLAIN_TOKENS = _BEFORE_PLAIN_TOKEN | _set(
    "cached completion generated input n new output prompt reasoning total"
)
_AFTER_PLAIN_TOKEN = _set(
    "acc accuracy budget classification counts dim dropout embedding embeddings id ids idx index indices lengths level "
    "logprobs loss pattern per probs seen type types used"
)
# Keys of tables, mappings and object stores. A key of anything else, such as a service, is a secret.
_BEFORE_PLAIN_KEY = _set(
    "agg answer asset blob bucket business by cache candidate cluster clustering column composite compound conf config "
    "data dataset date dedup dedupe dest destination dict dist distribution dst entity feature field file filter "
    "foreign gcs group grouping hash id idempotency image index input instance issue item join json label left lock "
    "lookup map merge message metadata metric missing model name natural object order ordering output param parent "
    "partition path primary project pub public query range record redis result return right routing row s shard "
    "sharding sort sorting source split src state str surrogate table tag target task text ti time timestamp unique "
    "upsert value variable xcom "
    "another any custom default each example first last my next no other own same sample second some the unknown wrong"
)
_AFTER_PLAIN_KEY = _set(
    "alias arn col cols column columns dim field fields file format func id ids padding path pattern prefix template "
    "value values"
)
_GLUED_KEY = re.compile(
    r"(access|account|admin|api|app|auth|aws|client|crypto|deploy|encryption|fernet|gpg|hf|hmac|licen[cs]e|master|openai|pgp|priv(ate)?"
    r"|rsa|session|shared|sign|signing|ssh|ssl|subscription|tls|wandb)keys?"
)
_BEFORE_PLAIN_PASS = _set("backward band first forward high last low multi must n num one second single total two")
# In a list under the name `tokens`, anything shorter is a piece of text.
SHORTEST_LISTED_TOKEN = 12
# Under a name such as `acme_key`, whose first word says nothing, only this can be a secret.
_KEY_OF_A_SERVICE = re.compile(r"\S{6,}|.*\n.*", re.DOTALL)
_ORDINARY_WORD = r"[^\W\d_][^\W\d_A-Z]{0,19}"
_PLAIN = re.compile(rf"\W{{0,2}}{_ORDINARY_WORD}(?:\d?(?:[ _./'-]{_ORDINARY_WORD}\d?){{1,7}})?\W?|[\d.,]{{1,15}}")
_LONG_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_MIXED = re.compile(r"\d[A-Za-z]|[a-z][A-Z]{2}")
SHORTEST_RANDOM = 16
_TAGS_OF_TEXTS = ("tuple", "set", "frozenset", "dict", "dataclass", "bytes")


def is_sensitive(name: object) -> bool:
    return isinstance(name, str) and len(name) <= 512 and _is_sensitive(name)


def is_strong(name: object) -> bool:
    """Whether it can hardly name anything but a secret, unlike `token`, `pass` or `monitor_key`."""
    return isinstance(name, str) and is_sensitive(name) and _is_strong(name)


def is_plain(text: str) -> bool:
    """Whether it is a number, a word, or words joined as in `val_loss`."""
    return bool(_PLAIN.fullmatch(text))


def looks_random(text: str) -> bool:
    """Whether it is one long word with a stretch as mixed as a generated key's."""
    return len(text) >= SHORTEST_RANDOM and " " not in text and any(map(_MIXED.search, _LONG_RUN.findall(text)))


def is_secret(name: object, value: object) -> bool:
    """Whether all of a value is hidden for its name's sake."""
    if not (isinstance(name, str) and is_sensitive(name)) or value is None or isinstance(value, bool):
        return False
    if isinstance(value, str | list | dict) and not value:
        return False
    if _is_strong(name):
        return True
    last = _words(name)[-1]
    if last == "key":
        # In capitals it is most likely an environment variable, and those hold keys of services.
        could_be = isinstance(value, str) and (name.isupper() or not is_plain(value))
        return could_be and bool(_KEY_OF_A_SERVICE.fullmatch(str(value)))
    if isinstance(value, str):
        return last not in ("auth", "tokens") or not is_plain(value)
    if last == "auth" and isinstance(value, dict) and TAG not in value:
        return False  # Its members have names of their own.
    if last == "tokens" and not (isinstance(value, dict) and TAG not in value):
        return any(len(text) >= SHORTEST_LISTED_TOKEN and not is_plain(text) for text in _texts(value))
    return any(_texts(value))


def _texts(value: object) -> Iterator[str]:
    """The texts in a value. Numbers are not among them, whether they are plain, tagged or in a pickled array."""
    waiting, met = [value], set[int]()
    while waiting:
        if isinstance(one := waiting.pop(), str | bytes):
            yield str(one)
        elif isinstance(one, list | tuple | dict) and id(one) not in met:
            met.add(id(one))
            if not isinstance(one, dict):
                waiting += one
            elif TAG not in one:
                waiting += one.values()
            elif one[TAG] in _TAGS_OF_TEXTS:
                waiting.append(one.get("value"))


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(name))


@lru_cache(maxsize=4096)
def _is_sensitive(name: str) -> bool:
    words = _words(name)
    if not words or (len(words) > 1 and words[-1] in _FACTS) or words == ("no", "proxy"):
        return False
    if _ANYWHERE.search("".join(words)) or words[-1] in _STRONG_LAST_WORDS:
        return True
    if any(_WEAK_LAST_WORD.fullmatch("".join(words[-count:])) for count in (1, 2)):
        return True
    return any(map(_is_secret_word, ["", *words], words, [*words[1:], ""]))


@lru_cache(maxsize=4096)
def _is_strong(name: str) -> bool:
    """Whether a sensitive name is a strong one."""
    words = _words(name)
    if _ANYWHERE.search("".join(words)) or words[-1] in _STRONG_LAST_WORDS or (words[-1] == "pass" and words[:-1]):
        return True
    glued = [*words, *map(str.__add__, words, words[1:])]
    return any(pattern.fullmatch(word) for pattern in (_SECRET_WORD, _GLUED_KEY, _GLUED_TOKEN) for word in glued)


def _is_secret_word(before: str, word: str, after: str) -> bool:
    if word.endswith(("token", "tokens")):
        plain = _BEFORE_PLAIN_TOKENS if word.endswith("s") else _BEFORE_PLAIN_TOKEN
        return (word.rpartition("token")[0] or before) not in plain and after not in _AFTER_PLAIN_TOKEN
    if word == "key":
        return bool(before) and before not in _BEFORE_PLAIN_KEY and after not in _AFTER_PLAIN_KEY
    if word == "keys":
        return bool(_GLUED_KEY.fullmatch(before + word))
    if word == "pass":
        return before not in _BEFORE_PLAIN_PASS and not after
    return bool(_SECRET_WORD.fullmatch(word) or (_GLUED_KEY.fullmatch(word) and after not in _AFTER_PLAIN_KEY))
