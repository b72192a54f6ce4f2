"""The outcome of a gang, from those of its ranks."""

import msgspec

from rayflow.core.changes import Changes
from rayflow.core.runs.run import Run
from rayflow.model.protocol.work import Outcome
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import INFRASTRUCTURE, Cause, TaskState


def outcome_so_far(instance: InstanceRow) -> Outcome | None:
    """The outcome that the gang will have, going by the ranks that have ended."""
    return msgspec.json.decode(instance.gang_outcome, type=Outcome) if instance.gang_outcome else None


def on_rank_ended(
    run: Run, instance: InstanceRow, attempt: AttemptRow, outcome: Outcome, changes: Changes
) -> Outcome | None:
    """Return the gang's outcome once its last rank has ended.

    That is rank 0's if all succeed. Otherwise the others are stopped, and it is that of the rank that was to blame.
    """
    so_far = outcome_so_far(instance)
    was_sound = so_far is None or so_far.state is TaskState.SUCCESS
    if outcome.state is TaskState.SUCCESS:
        decides = was_sound and attempt.rank == 0
    else:
        # When a node goes, the ranks on other nodes often fail before its loss is known.
        decides = was_sound or (so_far is not None and _blame(outcome) > _blame(so_far))
    others = run.attempts_of(instance)
    if decides:
        error = outcome.error and f"Rank {attempt.rank}: {outcome.error}"
        so_far = msgspec.structs.replace(
            outcome, attempt_id=attempt.lead_id, values=(), metrics=(), log=None, error=error, notified=False
        )
        if was_sound and outcome.state is not TaskState.SUCCESS:
            changes.stops += others
    instance.gang_outcome = msgspec.json.encode(so_far).decode() if others and so_far else None
    changes.save(instance)
    return None if others else so_far


def _blame(outcome: Outcome) -> int:
    """A rank that runs out of memory may take its node down, and a rank or a node that goes makes the others fail."""
    if outcome.cause is Cause.OUT_OF_MEMORY:
        return 3
    if outcome.gave_way:
        return 2
    return 1 if outcome.cause in INFRASTRUCTURE else 0
