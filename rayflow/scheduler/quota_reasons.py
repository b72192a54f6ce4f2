"""Saying which of its team's limits holds a request back."""

from rayflow.core.cluster.quotas import Limit
from rayflow.model.protocol.cluster import SchedulingClass

TO_BORROW = "To borrow other teams' idle GPUs, have it name `checkpoint`, or give it preemptible=True."


def too_large(sched_class: SchedulingClass, limit: Limit) -> str:
    """For a request that would pass the limit even if its team held nothing."""
    if limit.is_ceiling:
        return f"It asks for more than the ceiling of the team {sched_class.tenant.team}, which is {_gpus(limit)}."
    return f"{_not_preemptible(sched_class, limit)}, and it asks for more. {TO_BORROW}"


def at_limit(sched_class: SchedulingClass, limit: Limit, held_by: str) -> str:
    if limit.is_ceiling:
        return f"It waits for room below the ceiling of the team {sched_class.tenant.team}, {_gpus(limit)}{held_by}."
    return f"{_not_preemptible(sched_class, limit)}{held_by}. {TO_BORROW}"


def _not_preemptible(sched_class: SchedulingClass, limit: Limit) -> str:
    team = sched_class.tenant.team
    usable = f"the share of the team {team} and " if team else ""
    return f"It cannot be preempted, so it may use only {usable}what is in no team's share. That is {_gpus(limit)}"


def _gpus(limit: Limit) -> str:
    return f"{limit.gpus:g} {limit.kind or 'GPU'}"
