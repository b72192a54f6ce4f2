"""The tasks that wait for the previous run. Each is looked at again only when what blocks it may have changed."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from rayflow.core import budget
from rayflow.core.runs import dependencies
from rayflow.core.runs.run import Run
from rayflow.core.runs.trigger_rules import ANY_FAILURE, PENDING
from rayflow.store.db.database import Database
from rayflow.store.runs import depends_on_past

Waiter = tuple[int, str]


class PastWatch:
    """Keeps track of which task of which run each `depends_on_past` task waits for."""

    def __init__(self) -> None:
        self.to_check: OrderedDict[Waiter, object] = OrderedDict()
        # By DAG, then by the run that is waited for: each waiter, and the task that blocks it.
        self._blocked: dict[str, dict[int, dict[Waiter, str]]] = defaultdict(dict)

    def on_changed_by_hand(self, dag_id: str) -> None:
        """Check a DAG's waiters again. A run was made or changed, so any may have another previous run."""
        for waiters in self._blocked.pop(dag_id, {}).values():
            self.to_check.update(waiters)

    def on_deleted(self, run_id: int) -> None:
        for blocked in self._blocked.values():
            self.to_check.update(blocked.pop(run_id, {}))

    def on_committed(self, run: Run) -> None:
        blocked = self._blocked.get(run.row.dag_id, {})
        waiters = blocked.get(run.row.id, {})
        for waiter, task_id in list(waiters.items()):
            if (task_run := run.task_runs.get(task_id)) and not task_run.own.states & (PENDING | ANY_FAILURE):
                del waiters[waiter]
                self.to_check[waiter] = None
        if not waiters:
            blocked.pop(run.row.id, None)

    def take_some(self) -> list[Waiter]:
        return [self.to_check.popitem(last=False)[0] for _ in range(min(len(self.to_check), budget.RUNS))]

    def check(self, database: Database, runs: Mapping[int, Run], waiters: Iterable[Waiter]) -> Iterator[Run]:
        """Yield the runs in which a task may go ahead."""
        with database.read() as conn:
            for run_id, task_id in waiters:
                if (run := runs.get(run_id)) and task_id in run.task_runs:
                    if blocker := depends_on_past.blocker(conn, run.row, run.graph, task_id):
                        self._blocked[run.row.dag_id].setdefault(blocker.run, {})[run_id, task_id] = blocker.task_id
                    else:
                        dependencies.on_past_met(run, task_id)
                        yield run

    def waiting_in(self, dag_ids: Iterable[str]) -> list[tuple[int, int]]:
        """Pairs of a run that waits and the run that it waits for."""
        blocked = (pair for dag_id in dag_ids for pair in self._blocked.get(dag_id, {}).items())
        return [(run_id, previous) for previous, waiters in blocked for run_id, _ in waiters]
