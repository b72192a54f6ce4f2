"""Which names stand for secrets. It goes by words, and a name that could be either counts as a secret's."""

import re
from functools import lru_cache


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# No harmless word contains these, so they count however the name is split.
_ANYWHERE = re.compile(
    r"passw(or)?d|passphrase|passcode|secret(?!ar(y|i)|ion)|credential|authori[sz]ation|bearer|webhook(url|$)"
    r"|(api|access|private)key|keyfile(dict|json)|serviceaccount|conn(ection)?string|authheader"
)
_SECRET_WORD = re.compile(
    r".*(pwd|dsn)|(https?|all)?prox(y|ies)|jwt|creds|cookies?|psk|(pg|db|ssh|user|admin|root|smtp|ftp|store|key)pass"
)
_SECRET_LAST_WORDS = _set("auth pw sas pat otp pin")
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
_BEFORE_PLAIN_PASS = _set("backward band first forward high last low multi must one second single two")
# In a list under the bare name `tokens`, anything shorter is a piece of text.
SHORTEST_LISTED_TOKEN = 12
# Under a name such as `acme_key`, whose first word says nothing, only this can be a secret.
_KEY_OF_A_SERVICE = re.compile(r"\S{6,}|.*\n.*", re.DOTALL)


def is_sensitive(name: object) -> bool:
    return isinstance(name, str) and len(name) <= 512 and _is_sensitive(name)


def is_secret(name: object, value: object) -> bool:
    """Whether all of a value is hidden for its name's sake."""
    if not is_sensitive(name) or value is None or isinstance(value, bool):
        return False
    if isinstance(value, str | list | dict) and not value:
        return False
    words = _words(str(name))
    if words[-1] == "key" and not (_GLUED_KEY.fullmatch("".join(words[-2:])) or _is_sensitive(" ".join(words[:-1]))):
        return isinstance(value, str) and bool(_KEY_OF_A_SERVICE.fullmatch(value))
    if words[-1] == "auth" and isinstance(value, dict):
        return False  # Its members have names of their own.
    if words[-1] != "tokens":
        return True
    if isinstance(value, list) and len(words) == 1:
        return any(not isinstance(item, int) and len(str(item)) >= SHORTEST_LISTED_TOKEN for item in value)
    return not (isinstance(value, int | float) or (isinstance(value, str) and value.isdigit()))


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(name))


@lru_cache(maxsize=4096)
def _is_sensitive(name: str) -> bool:
    words = _words(name)
    if not words or (len(words) > 1 and words[-1] in _FACTS) or words == ("no", "proxy"):
        return False
    if _ANYWHERE.search("".join(words)) or words[-1] in _SECRET_LAST_WORDS:
        return True
    return any(map(_is_secret_word, ["", *words], words, [*words[1:], ""]))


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
