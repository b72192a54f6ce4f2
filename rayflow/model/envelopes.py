"""What is stored in place of JSON that holds a secret, or that came from whoever triggered a run.

An envelope is JSON itself, so the scheduler, the database and work orders carry it as they do any value.
"""

from functools import lru_cache

import msgspec
from msgspec import Struct

from rayflow.model.value_tags import TAG

_PREFIX = f'{{"{TAG}":"envelope"'
# No string before it can contain this, since its quotes would be escaped.
_VALUE = ',"value":'


class Envelope(Struct, frozen=True, omit_defaults=True, tag_field=TAG, tag="envelope"):
    """The head of a stored value.

    Its last member, `value`, follows it: all of the value, or what anyone may see of one that is sealed.
    """

    # The trigger input that it was made from, as an error would name it.
    origin: str | None = None
    # The whole of it and its secrets, encrypted.
    sealed: bytes | None = None
    # The files in storage that it refers to, where `db clean` can see them.
    stored: tuple[str, ...] = ()

    def around(self, value: str) -> str:
        return f"{msgspec.json.encode(self).decode()[:-1]}{_VALUE}{value}}}"


class DataKey(Struct, frozen=True):
    """Seals values. The database keeps it encrypted with the Fernet key, which workers never get."""

    name: str
    key: bytes


def is_envelope(text: str) -> bool:
    return text.startswith(_PREFIX)


# Each index of a mapped task reads the same text, and what was split is remembered by its identity.
@lru_cache(maxsize=8)
def read_envelope(text: str) -> tuple[Envelope, str]:
    """Split a text into its envelope and the text of its value."""
    head, _, value = text.partition(_VALUE)
    return msgspec.json.decode(head + "}", type=Envelope), value[:-1]


def is_sealed(text: str) -> bool:
    return is_envelope(text) and read_envelope(text)[0].sealed is not None


def shown(text: str) -> str:
    """What anyone may see of a text that may be in an envelope."""
    return read_envelope(text)[1] if is_envelope(text) else text
