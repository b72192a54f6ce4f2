"""Airflow's older ways of naming states, run types and trigger rules."""

from enum import StrEnum
from typing import Any, cast

from rayflow.model import states
from rayflow.model.states import FAILURES, FINISHED, LIVE, RunState, RunType, TaskState
from rayflow.sdk.definitions.options import OLD_TRIGGER_RULES


class _Rules(StrEnum):
    @classmethod
    def all_triggers(cls) -> set[str]:
        return set(cls)

    @classmethod
    def is_valid(cls, trigger_rule: str) -> bool:
        return trigger_rule in cls.all_triggers()


_RULES = {rule.name: rule for rule in states.TriggerRule} | {old.upper(): new for old, new in OLD_TRIGGER_RULES.items()}
TriggerRule = cast(Any, _Rules)("TriggerRule", {name: rule.value for name, rule in _RULES.items()})

_RUN_TYPES = {**RunType.__members__, "DATASET_TRIGGERED": RunType.ASSET_TRIGGERED}
DagRunType = StrEnum("DagRunType", {name: kind.value for name, kind in _RUN_TYPES.items()})  # type: ignore[misc]

DagRunTriggeredByType = StrEnum("DagRunTriggeredByType", "CLI OPERATOR REST_API UI TEST TIMETABLE ASSET BACKFILL")

State = type(
    "State",
    (),
    {
        **TaskState.__members__,
        "NONE": None,
        # No task is ever in it, but files list it among the states that they check for.
        "SHUTDOWN": "shutdown",
        "task_states": (None, *TaskState),
        "finished": FINISHED,
        "unfinished": frozenset({None, *TaskState}) - FINISHED,
        "dag_states": tuple(RunState),
        "finished_dr_states": frozenset(RunState) - LIVE,
        "unfinished_dr_states": LIVE,
        "failed_states": FAILURES,
        "success_states": frozenset({TaskState.SUCCESS, TaskState.SKIPPED}),
    },
)
