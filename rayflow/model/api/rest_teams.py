"""Replies of the REST API about teams."""

from dataclasses import dataclass

from rayflow.model.api.cluster_view import TeamUse


@dataclass(kw_only=True)
class TypeQuota:
    """A team's terms for one accelerator type. The share comes on top of the team's own."""

    accelerator_type: str
    gpus: float
    max_gpus: float | None
    # None takes the team's own.
    weight: float | None


@dataclass(kw_only=True)
class TeamInfo:
    name: str
    # Its guaranteed share of GPUs of any type, its ceiling for all its GPUs, and its part of what is idle.
    gpus: float
    max_gpus: float | None
    weight: float
    by_type: list[TypeQuota]
    members: list[str]
    # Only in the list of teams, and only while a scheduler answers.
    use: TeamUse | None = None
