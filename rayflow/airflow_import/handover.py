"""Who schedules each DAG after an import, and from where in its schedule Rayflow goes on."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from rayflow.airflow_import.report import Finding, Progress, Report
from rayflow.airflow_import.run_selection import Unfinished
from rayflow.airflow_import.versions import read_definition
from rayflow.model.phrases import first_few
from rayflow.model.protocol.planning import Span
from rayflow.operations.dags import catalog
from rayflow.store import imports
from rayflow.store.airflow import definitions
from rayflow.store.airflow.connecting import AirflowDatabase
from rayflow.store.airflow.definitions import AirflowDag
from rayflow.store.airflow.source import Source
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.definitions import schedules
from rayflow.timetables.moments import decode_delta

# After this much silence, Airflow's own health check calls its scheduler down.
SILENT_SECONDS = 30
LOOK_SECONDS = 0.5
INSTANT = datetime.resolution


def is_scheduler_running(airflow: AirflowDatabase, progress: Progress) -> bool:
    """Watch for a heartbeat, since a scheduler that was killed leaves its row as if it were running."""
    first, until = None, time.monotonic() + SILENT_SECONDS
    while True:
        with airflow.live() as conn:
            found = definitions.last_heartbeat(Source(conn, airflow.name))
        if found is None or found[1] > SILENT_SECONDS:
            return False
        # One from a clock that is far ahead never gets old, and counts as running.
        if found[0] != (first := first or found[0]) or time.monotonic() > until + 1:
            return True
        progress("Waiting to see whether Airflow's scheduler is running", False)
        time.sleep(LOOK_SECONDS)


def last_intervals(source: Source) -> dict[str, Span]:
    """Return the interval after which each DAG's schedule goes on."""
    lasts = definitions.last_scheduled(source)
    # Airflow 2 goes on after a backfill too. So does this, but not over a gap, which would then never be run.
    if source.release == 2:
        for dag_id, interval in definitions.backfilled(source):
            last = lasts.get(dag_id)
            if last is None or last[0] < interval[0] <= last[1]:
                lasts[dag_id] = interval
    return lasts


def _interval_before(source: Source, dag: AirflowDag, unfinished: Span, report: Report) -> Span | None:
    """Return the interval that an unfinished run follows.

    If Airflow has cleaned all those up, one is made up, or catch-up would repeat them.
    """
    start, end = unfinished
    if before := definitions.scheduled_before(source, dag.dag_id, start):
        return before
    timetable = read_definition(source, dag, None, report).translated.spec.header.schedule.timetable
    if timetable.is_custom or not timetable.is_periodic:
        return None
    if "DataInterval" in timetable.kind:
        return start - INSTANT, start
    step = decode_delta(timetable.arguments["delta"]) if "delta" in timetable.arguments else INSTANT
    return start - step, end - step


def has_moved(state: Record | None) -> bool:
    """Whether a DAG is Rayflow's to pause and unpause: it has been unpaused since an import, or ran here before any."""
    if state is None:
        return False
    if state.has_moved is None:
        return not state.is_paused and state.last_interval_start is not None
    return bool(state.has_moved or not state.is_paused)


class Decision(NamedTuple):
    is_paused: bool
    finding: Finding | None = None
    # For whoever unpauses it.
    warning: str | None = None


def decide(dag: AirflowDag, state: Record | None, unfinished: Unfinished | None, *, is_running: bool) -> Decision:
    """`state` is the DAG's here, and `is_running` says whether Airflow's scheduler is."""
    is_on_there, is_on_here = dag.is_active and not dag.is_paused, bool(state and not state.is_paused)
    at = f"At the last import, at {datetime.now(UTC):%Y-%m-%d %H:%M} UTC, Airflow"
    if is_on_here and has_moved(state):
        return Decision(False, (Finding.IN_BOTH if is_running else Finding.UNPAUSED) if is_on_there else None)
    if is_on_there and is_running:
        warning = f"{at} was scheduling it. Pause it there and import again, or it will run in both."
        return Decision(True, Finding.STILL_IN_AIRFLOW, warning)
    if unfinished:
        warning = f"{at} had not finished {first_few(unfinished.run_ids, 3)}. Import again once it has."
        return Decision(True, Finding.NOT_FINISHED, warning)
    if has_moved(state):
        return Decision(True)
    # A running Airflow may find a DAG's file again, as when that only failed to load.
    if not (dag.is_paused or is_running):
        return Decision(False, Finding.UNPAUSED)
    if is_on_here:
        return Decision(True, Finding.PAUSED)
    return Decision(True, Finding.READY if dag.is_active or (state and not state.is_stale) else None)


class Handover:
    def __init__(self, source: Source, theirs: Mapping[str, AirflowDag], report: Report, *, is_running: bool) -> None:
        self._source, self._dags, self._report, self._is_running = source, theirs, report, is_running

    def followers(self, states: Mapping[str, Record]) -> set[str]:
        """Return the DAGs that have moved since an earlier import, and so have to hear of Airflow's new events."""
        moved = (self._dags[dag_id] for dag_id, state in states.items() if state.has_moved and not state.is_paused)
        return {dag.dag_id for dag in moved if dag.is_paused or not (dag.is_active and self._is_running)}

    def plan(self, states: Mapping[str, Record], unfinished: Mapping[str, Unfinished]) -> dict[str, Decision]:
        decisions = {}
        for dag_id, dag in self._dags.items():
            decision = decide(dag, states.get(dag_id), unfinished.get(dag_id), is_running=self._is_running)
            if decision.finding:
                self._report.note(decision.finding, dag_id)
            decisions[dag_id] = decision
        if Finding.UNPAUSED in self._report.findings and (beat := definitions.last_heartbeat(self._source)):
            self._report.note(Finding.SILENT, f"its last heartbeat was at {beat[0]:%Y-%m-%d %H:%M:%S} UTC")
        return decisions

    def apply(self, conn: Connection, states: Mapping[str, Record], unfinished: Mapping[str, Unfinished]) -> None:
        """`states` has every DAG, and their rows are locked."""
        lasts, decisions = last_intervals(self._source), self.plan(states, unfinished)
        for dag_id, own in unfinished.items():
            if own.first_new:
                del lasts[dag_id]
                if before := _interval_before(self._source, self._dags[dag_id], own.first_new, self._report):
                    lasts[dag_id] = before
        schedules.move_on(conn, lasts)
        records = []
        for dag_id, decision in decisions.items():
            state = states[dag_id]
            if decision.is_paused != state.is_paused:
                catalog.set_paused(conn, dag_id, decision.is_paused)
            if state.team:
                imports.give_runs_to(conn, dag_id, state.team)
            records.append(imports.ImportedDag(dag_id, has_moved(state) or not decision.is_paused, decision.warning))
        imports.save_dags(conn, records)
