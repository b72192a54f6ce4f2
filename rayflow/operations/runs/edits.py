"""Changing runs from outside the scheduler: lock them, take the core's steps, and tell the scheduler."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import partial

import msgspec

from rayflow.core import budget
from rayflow.core.changes import Changes, InstanceKey, key_of
from rayflow.core.runs import attempts, callbacks, clear_and_mark, deadlines
from rayflow.core.runs.run import Run
from rayflow.core.runs.trigger_rules import SUCCEEDED
from rayflow.model.api.rest import Change
from rayflow.model.dag_spec import SKIPPED_KEY
from rayflow.model.rows import InstanceRow, RunRow
from rayflow.model.states import TaskState
from rayflow.operations.runs.scopes import Choice, Chooser, Scope
from rayflow.store.coordination import outbox
from rayflow.store.db import dialects
from rayflow.store.db.database import Connection
from rayflow.store.runs import children, dag_runs, live, xcoms

# The slowest that an edit may work in memory before its transaction is taken for an idle one.
INSTANCES_A_SECOND = 5000


class Edit:
    """One change to any number of runs, in the caller's transaction."""

    def __init__(self, conn: Connection, chooser: Chooser, scope: Scope, dry_run: bool) -> None:
        self._conn, self._chooser = conn, chooser
        self._choices: Mapping[int, Choice] = chooser.choose(scope)
        self._dry_run = dry_run
        self.changes = Changes(datetime.now(UTC), callbacks.placeholder_ids())
        # Every task instance that it changes, whether or not that was asked for by name.
        self.changed: dict[InstanceKey, Change] = {}
        self._added: set[InstanceKey] = set()

    def open(
        self, wanted: Callable[[InstanceRow], bool] | None, *, for_new: bool = False
    ) -> Iterator[tuple[Run, list[InstanceRow]]]:
        """Lock and yield the runs in which something is chosen and wanted, oldest first. For None, yield every run.

        With `for_new`, it is enough that the run's new version has a task that it lacked. Only a few runs are in memory
        at a time: what the caller has changed in them is written before the next are read.
        """
        rows = live.run_rows(self._conn, self._choices, lock=not self._dry_run)
        rows.sort(key=lambda row: row.logical_date or row.run_after)
        changed_runs: list[int] = []
        for some in self._in_groups(rows):
            yield from self._open(some, wanted, for_new)
            if not self._dry_run:
                live.save(self._conn, self.changes)
                changed_runs += self.changes.runs
            self.changes = Changes(self.changes.now, self.changes.callback_ids)
        outbox.send(self._conn, outbox.Subject.RUN, changed_runs)

    def _in_groups(self, rows: list[RunRow]) -> Iterator[list[RunRow]]:
        for some in dialects.chunks(rows):
            heads = live.run_heads(self._conn, [row.id for row in some]) if len(some) > 1 else {}
            group, size = [], 0
            for row in some:
                group.append(row)
                size += heads[row.id].size if row.id in heads else 0
                if size > budget.ROWS or row is some[-1]:
                    yield group
                    group, size = [], 0

    def _open(
        self, rows: list[RunRow], wanted: Callable[[InstanceRow], bool] | None, for_new: bool
    ) -> Iterator[tuple[Run, list[InstanceRow]]]:
        ids = [row.id for row in rows]
        instances, out = live.instance_rows(self._conn, ids), live.unfinished_attempts(self._conn, ids)
        if not self._dry_run and (count := sum(map(len, instances.values()))) > budget.ROWS:
            seconds = dialects.IDLE_SECONDS + count / INSTANCES_A_SECOND
            dialects.limit_idle_transactions(self._conn, seconds, only_this_one=True)
        for row in rows:
            choice, own = self._choices[row.id], instances[row.id]
            # On trial, since a run in which nothing is cleared keeps its version.
            trial = Changes(self.changes.now, iter(()))
            had = {instance.task_id for instance in own if instance.state is not TaskState.REMOVED}
            if choice.snapshot_id and choice.version_id != row.version_id:
                own = clear_and_mark.fit_to_version(row, choice.graph, own, trial)
            has_children = len(choice.graph.tasks) > len(choice.graph.spec.tasks)
            run = Run(row, choice.graph, own, out[row.id], children.rows_of(self._conn, row.id) if has_children else ())
            present = [i for i in run.instances() if i.state is not TaskState.REMOVED]
            added = [i for i in present if i.task_id not in had]
            chosen = [i for i in present if wanted and choice.has(i.task_id, i.map_index) and wanted(i)]
            if chosen or wanted is None or (added and for_new):
                # What the new version adds runs too, whatever was chosen.
                chosen += [i for i in added if not (wanted and choice.has(i.task_id, i.map_index) and wanted(i))]
                if choice.snapshot_id:
                    row.version_id, row.snapshot_id = choice.version_id, choice.snapshot_id
                self.changes.instances |= trial.instances
                self.changed |= {key: "removed" for key, i in trial.instances.items() if i.state is TaskState.REMOVED}
                self._added.update(map(key_of, added))
                self.changes.deleted_triggers |= trial.deleted_triggers
                row.revision += 1
                self.changes.runs[row.id] = row
                yield run, chosen

    def clear(self, run: Run, instances: Iterable[InstanceRow], *, resume: bool = False) -> None:
        """Clear task instances, and all that a stop has left undone in their run, and reopen the run."""
        cleared = {key_of(instance): instance for instance in (*instances, *clear_and_mark.left_undone(run))}
        for child in clear_and_mark.clear(run, cleared.values(), self.changes, resume=resume):
            self.changed[key_of(child)] = "removed"
        for key in cleared:
            self.changed.setdefault(key, "added" if key in self._added else "cleared")
        if any(node.own.states & SUCCEEDED for node in run.task_runs.values()):
            self._skip_again(run)
        if run.graph.header.is_imported:
            self._give_code(run)
        was_finished = run.row.end_date is not None
        clear_and_mark.reopen(run, self.changes)
        if was_finished:
            deadlines.arm(
                run.row,
                run.graph.header.deadlines,
                partial(dag_runs.average_runtime, self._conn, run.row.dag_id),
            )

    def _give_code(self, run: Run) -> None:
        """Move a run that was imported from Airflow to its DAG's latest version, since its own has no code to run."""
        row = run.row
        row.version_id, row.snapshot_id = self._chooser.code_for_imported(row)
        clear_and_mark.fit_to_version(row, self._chooser.graph(row.version_id), run.instances(), self.changes)

    def _skip_again(self, run: Run) -> None:
        """Skip again what a branch ruled out, unless the branch runs again too."""
        for task_id, map_index, data in xcoms.under_key(self._conn, run.row.id, SKIPPED_KEY):
            if (branch := run.instance(task_id, map_index)) and branch.state is TaskState.SUCCESS:
                attempts.skip(run, branch, msgspec.json.decode(data).get("skipped", ()), self.changes)
