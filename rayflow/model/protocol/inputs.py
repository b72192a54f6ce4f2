"""What an attempt was given, as its row keeps it and as clients are told. Only the SDK decodes the values."""

import hashlib
from collections.abc import Iterable

from msgspec import Struct

from rayflow.model.protocol.work import RunInfo

# Of one request for inputs.
MOST_INDEXES = 200


class Pulled(Struct, array_like=True):
    """An argument that is another task's value or, with no index, the list of a mapped task's values."""

    task_id: str
    key: str
    map_index: int | None
    # As they were stored. Long ones are not copied, and their digest tells whether the task still has them.
    texts: list[str] | None
    digest: str = ""


# By name: an argument's text as it is stored, where it came from, or None if it could not be recorded.
RecordedInputs = dict[str, str | Pulled | None]


def digest_of(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:24]


class Argument(Struct, omit_defaults=True):
    """One argument's encoded value, or the encoded items of one that is a list."""

    texts: list[str] = []
    is_list: bool = False
    # Why its value is not known, and whether that is because the value has been replaced.
    problem: str | None = None
    is_replaced: bool = False


class AttemptInputs(Struct):
    """What a task instance's latest attempt was given."""

    run: RunInfo
    map_index: int
    try_number: int
    # None if no attempt has got as far as its arguments.
    arguments: dict[str, Argument] | None
    # Of the run's own environment variables, whose values only its attempts get.
    env_names: list[str]
    # How a child task finds its function, unless that travels by value.
    child_function: str | None
