"""Teams, and what each is promised of the cluster's GPUs."""

from msgspec import Struct


class Quota(Struct, frozen=True):
    """A team's terms for the GPUs of one accelerator type, or for those of any type."""

    # Its guaranteed share. That of a type comes on top of that of any type.
    gpus: float = 0
    # Its ceiling. That of any type counts all the team's GPUs.
    max_gpus: float | None = None
    # Its part of what is idle. A type that has none takes the team's own, which is 1 unless it is set.
    weight: float | None = None


class Team(Struct, frozen=True):
    name: str
    quota: Quota = Quota()
    # By accelerator type.
    by_type: dict[str, Quota] = {}
