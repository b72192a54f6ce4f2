"""Which of an Airflow's runs an import takes: those that have ended, and are new or have changed since the last."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import msgspec

from rayflow.airflow_import.report import Finding, Progress, Report
from rayflow.model.protocol.planning import Span
from rayflow.model.run_ids import RUN_ID
from rayflow.model.states import RunType
from rayflow.store import imports
from rayflow.store.airflow import runs
from rayflow.store.airflow.definitions import ENDED
from rayflow.store.airflow.runs import Head
from rayflow.store.airflow.source import Source
from rayflow.store.db.bulk import from_stamp
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record

RUNS_IN_A_PAGE = 5000


class Chosen(NamedTuple):
    head: Head
    # Its id here.
    run_id: str
    digest: str
    was_imported: bool = False
    # The row ids of the earlier imports that it takes the place of.
    replaces: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return self.head.instances + self.head.xcoms


@dataclass
class Unfinished:
    """A DAG's scheduled runs that Airflow has yet to finish."""

    run_ids: list[str] = field(default_factory=list)
    # The interval of the earliest of them that has never been imported.
    first_new: Span | None = None


def safe_run_id(run_id: str) -> str:
    """Return the id that a run has here. A digest keeps two apart that differ only in what is replaced."""
    if RUN_ID.fullmatch(run_id):
        return run_id
    digest = hashlib.sha256(run_id.encode(errors="replace")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_:+-]', '_', run_id)[:240]}_{digest}"


class RunSelection:
    def __init__(self, source: Source, conn: Connection, report: Report, progress: Progress) -> None:
        self._source, self._conn, self._report, self._progress = source, conn, report, progress
        self.unfinished: dict[str, Unfinished] = {}

    def pages(self) -> Iterator[list[Chosen]]:
        """Yield the runs to take. It writes nothing, so a dry run can count them."""
        with_history, taken = imports.dags_with_history(self._conn), self._report.taken
        done, total = 0, runs.count(self._source)
        self._progress(f"Runs: 0 of {total:,}", not total)
        for heads in runs.heads(self._source, RUNS_IN_A_PAGE):
            page: list[Chosen] = []
            for dag_id, own in groupby(heads, lambda head: head.dag_id):
                page += self._choose(dag_id, list(own), has_history=dag_id in with_history)
            for one in page:
                taken["changed run" if one.replaces else "run"] += 1
                taken["task instance"] += one.head.instances
                taken["XCom"] += one.head.xcoms
                if one.run_id != one.head.run_id:
                    self._report.note(Finding.RENAMED, f"{_name(one.head)} is {one.run_id}")
            if page:
                yield page
            done += len(heads)
            self._progress(
                f"Runs: {done:,} of {total:,}, with {taken['task instance']:,} task instances", done == total
            )

    def _choose(self, dag_id: str, heads: Sequence[Head], *, has_history: bool) -> list[Chosen]:
        known = imports.known_runs(self._conn, dag_id, [head.run_id for head in heads]) if has_history else {}
        wanted = []
        for head in heads:
            before = known.get(head.run_id)
            if head.state not in ENDED:
                self._note_unfinished(head, was_imported=before is not None)
            elif head.is_looped:
                self._report.note(Finding.LOOPED, _name(head))
            else:
                one = Chosen(head, safe_run_id(head.run_id), _digest_of(head), was_imported=before is not None)
                if before is None or _has_changed(one, before):
                    wanted.append(one)
        return self._with_room(dag_id, wanted) if has_history and wanted else wanted

    def _with_room(self, dag_id: str, wanted: list[Chosen]) -> list[Chosen]:
        """Keep the runs whose id and logical date are free, or are held by what an earlier import wrote."""
        dates = [one.head.logical_date for one in wanted if one.head.logical_date]
        rows = imports.runs_in_the_way(self._conn, dag_id, [one.run_id for one in wanted], dates)
        by_id, by_date = {row.run_id: row for row in rows}, {row.logical_date: row for row in rows if row.logical_date}
        kept = []
        for one in wanted:
            in_the_way = {by_id.get(one.run_id), by_date.get(one.head.logical_date or "")}
            if all(row.is_untouched for row in in_the_way if row):
                kept.append(one._replace(replaces=tuple(row.id for row in in_the_way if row)))
            else:
                self._report.note(Finding.CHANGED_IN_BOTH if one.was_imported else Finding.RAN_IN_BOTH, _name(one.head))
        return kept

    def _note_unfinished(self, head: Head, *, was_imported: bool) -> None:
        self._report.note(Finding.UNFINISHED, f"{_name(head)} ({head.state})")
        if head.run_type != RunType.SCHEDULED:
            return
        own = self.unfinished.setdefault(head.dag_id, Unfinished())
        own.run_ids.append(head.run_id)
        if head.logical_date and not was_imported:
            start, end = (
                from_stamp(one or head.logical_date) for one in (head.data_interval_start, head.data_interval_end)
            )
            own.first_new = min((start, end), own.first_new or (start, end))


def _has_changed(one: Chosen, before: Record) -> bool:
    # What `airflow db clean` has taken out of a run stays here.
    was_thinned = one.size < before.size and before.end_date in (None, one.head.end_date)
    return bool(one.digest != before.digest and not was_thinned)


def _digest_of(head: Head) -> str:
    return hashlib.blake2b(msgspec.json.encode(head.contents), digest_size=8).hexdigest()


def _name(head: Head) -> str:
    return f"{head.dag_id} {head.run_id}"
