"""Trigger rules. Each depends only on which states occur upstream, so a set of states is a few bits."""

from rayflow.model.states import TaskState, TriggerRule

SUCCEEDED, FAILED, UPSTREAM_FAILED, SKIPPED, PENDING = BITS = (1, 2, 4, 8, 16)
ANY_FAILURE = FAILED | UPSTREAM_FAILED

BIT: dict[TaskState | None, int] = dict.fromkeys([None, *TaskState], PENDING) | {
    TaskState.SUCCESS: SUCCEEDED,
    TaskState.FAILED: FAILED,
    TaskState.UPSTREAM_FAILED: UPSTREAM_FAILED,
    TaskState.SKIPPED: SKIPPED,
    TaskState.REMOVED: 0,
}

# A verdict is the state that the waiting task takes.
Verdict = TaskState | None
WAIT, RUN, SKIP, FAIL = None, TaskState.SCHEDULED, TaskState.SKIPPED, TaskState.UPSTREAM_FAILED
OTHERWISE = ~0
Clauses = tuple[tuple[int, Verdict], ...]

# The first clause with any of its states upstream gives the verdict. If none has, the task runs.
RULES: dict[TriggerRule, Clauses] = {
    TriggerRule.ALL_SUCCESS: ((ANY_FAILURE, FAIL), (SKIPPED, SKIP), (PENDING, WAIT)),
    TriggerRule.ALL_FAILED: ((SUCCEEDED | SKIPPED, SKIP), (PENDING, WAIT)),
    TriggerRule.ALL_DONE: ((PENDING, WAIT),),
    TriggerRule.ALL_DONE_SETUP_SUCCESS: ((PENDING, WAIT),),
    TriggerRule.ALL_DONE_MIN_ONE_SUCCESS: ((SKIPPED, SKIP), (PENDING, WAIT), (SUCCEEDED, RUN), (OTHERWISE, FAIL)),
    TriggerRule.ALL_SKIPPED: ((SUCCEEDED | ANY_FAILURE, SKIP), (PENDING, WAIT)),
    TriggerRule.ONE_SUCCESS: ((SUCCEEDED, RUN), (PENDING, WAIT), (ANY_FAILURE, FAIL), (OTHERWISE, SKIP)),
    TriggerRule.ONE_FAILED: ((ANY_FAILURE, RUN), (PENDING, WAIT), (OTHERWISE, SKIP)),
    TriggerRule.ONE_DONE: ((SUCCEEDED | FAILED, RUN), (PENDING, WAIT), (OTHERWISE, SKIP)),
    TriggerRule.NONE_FAILED: ((ANY_FAILURE, FAIL), (PENDING, WAIT)),
    TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS: (
        (ANY_FAILURE, FAIL),
        (PENDING, WAIT),
        (SUCCEEDED, RUN),
        (OTHERWISE, SKIP),
    ),
    TriggerRule.NONE_SKIPPED: ((SKIPPED, SKIP), (PENDING, WAIT)),
    TriggerRule.ALWAYS: (),
}


def _apply(rule: TriggerRule, states: int) -> Verdict:
    for wanted, outcome in RULES[rule]:
        if states & wanted:
            return outcome
    return RUN


def verdict(rule: TriggerRule, upstream: int, setups: int = 0) -> Verdict:
    """Decide a task's next state from its rule, and the states that occur among its upstream tasks and its setups."""
    by_upstream = _apply(rule, upstream)
    if not setups or rule is TriggerRule.ALWAYS:
        return by_upstream
    if rule is TriggerRule.ALL_DONE_SETUP_SUCCESS:
        return _apply(TriggerRule.ONE_SUCCESS, setups) if by_upstream is RUN else by_upstream
    by_setups = _apply(TriggerRule.ALL_SUCCESS, setups)
    return by_upstream if by_setups is RUN else by_setups


class Tally:
    """Counts how often each state occurs, and keeps the set of those that do."""

    __slots__ = ("_counts", "states")

    def __init__(self) -> None:
        self._counts = dict.fromkeys(BITS, 0)
        self.states = 0

    def count(self, bit: int) -> int:
        return self._counts[bit]

    def replace(self, old: int, new: int) -> bool:
        """Count one member as `new` in place of `old`. Return whether the set of states changed."""
        before, counts, differing = self.states, self._counts, old ^ new
        while differing:
            bit = differing & -differing
            differing ^= bit
            counts[bit] += 1 if new & bit else -1
            self.states = self.states | bit if counts[bit] else self.states & ~bit
        return self.states != before
