"""Writing imported runs, with all that is in them and the events that started them."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from rayflow.airflow_import.instances import InstanceWriter, PlacedRun, storable
from rayflow.airflow_import.report import Finding, Progress, Report
from rayflow.airflow_import.run_selection import Chosen
from rayflow.airflow_import.values import read_object
from rayflow.airflow_import.versions import Versions
from rayflow.airflow_import.xcoms import write_xcoms
from rayflow.model.errors import ConflictError
from rayflow.model.masking import may_hold_secrets
from rayflow.model.states import RunType
from rayflow.operations.maintenance import deletion
from rayflow.operations.secrets import confs
from rayflow.operations.secrets.cipher import Cipher
from rayflow.storage.sealed_values import SealingStorage
from rayflow.store import imports
from rayflow.store.airflow.runs import Page
from rayflow.store.airflow.source import Source
from rayflow.store.db import bulk, schema
from rayflow.store.db.database import Connection
from rayflow.store.definitions import versions
from rayflow.store.runs import live

RUN_COLUMNS = (
    *("id", "dag_id", "run_id", "run_type", "state", "revision", "version_id", "snapshot_id", "conf", "logical_date"),
    *("data_interval_start", "data_interval_end", "run_after", "queued_at", "start_date", "end_date", "clear_number"),
    *("triggered_by", "note", "team"),
)
RUN_TYPES = {kind.value: kind.value for kind in RunType} | {"dataset_triggered": "asset_triggered"}
# Airflow 2 does not say what made a run, but its type mostly does.
MADE_BY = {"scheduled": "timetable", "backfill": "backfill", "asset_triggered": "asset"}
# How each release stores the conf of most runs.
EMPTY_CONFS = (None, "{}", "null", b"\x80\x05}\x94.", b"\x80\x04}\x94.")


class HistoryWriter:
    def __init__(
        self,
        source: Source,
        conn: Connection,
        cipher: Cipher,
        storage: SealingStorage,
        shown_with: Versions,
        teams: Mapping[str, str | None],
        report: Report,
        progress: Progress,
    ) -> None:
        self._source, self._conn, self._cipher, self._storage = source, conn, cipher, storage
        self._versions, self._teams, self._report = shown_with, teams, report
        self._instances = InstanceWriter(conn, progress)
        self._now = bulk.to_stamp(datetime.now(UTC))
        self.changed_dags: set[str] = set()

    def write(self, chosen: Sequence[Chosen]) -> None:
        heads = [one.head for one in chosen]
        page = Page(self._source, [head.id for head in heads], dag_ids := {head.dag_id for head in heads})
        self.changed_dags |= dag_ids
        self._make_room(chosen)
        runs = self._write_runs(page, chosen)
        self._instances.write(page, runs)
        write_xcoms(self._conn, self._storage, page, runs, self._report)
        self._link_events(page, runs)

    def _make_room(self, chosen: Sequence[Chosen]) -> None:
        if replaced := sorted({id for one in chosen for id in one.replaces}):
            if any(row.revision for row in live.run_rows(self._conn, replaced, lock=True)):
                raise ConflictError("Someone changed an imported run meanwhile, so nothing was imported. Import again.")
            deletion.delete_ended_runs(self._conn, replaced)
        for dag_id, own in groupby((one.head for one in chosen if one.was_imported), lambda head: head.dag_id):
            imports.forget_runs(self._conn, dag_id, [head.run_id for head in own])

    def _write_runs(self, page: Page, chosen: Sequence[Chosen]) -> dict[int, PlacedRun]:
        """Insert the runs, and return them by their ids in Airflow."""
        conn, shown_with = self._conn, self._versions.of_runs(page, [one.head for one in chosen])
        ids = bulk.new_ids(conn, schema.dag_run, len(chosen))
        by_id = {one.head.id: (id, one) for id, one in zip(ids, chosen, strict=True)}
        placed = {}
        for batch in page.details():
            rows = []
            for theirs, clears, way, user, run_after, queued_at, updated_at, conf in batch:
                id, one = by_id[theirs]
                head, (version_id, snapshot_id) = one.head, shown_with[theirs]
                run_type = RUN_TYPES.get(head.run_type, "manual")
                # Airflow 2 has only the end of the interval for that, which says nothing of a run that was triggered.
                has_due = self._source.release == 3 or run_type in ("scheduled", "backfill")
                due = (has_due and run_after) or head.logical_date or self._now
                # Here a run with no end is unfinished, and Airflow leaves some that people mark without one.
                ended = head.end_date or updated_at or head.start_date or due
                run = placed[theirs] = PlacedRun(id, version_id, snapshot_id, ended, f"{head.dag_id} {head.run_id}")
                way = way.lower() if way else MADE_BY.get(run_type, "rest_api")
                rows.append(
                    (
                        *(id, head.dag_id, one.run_id, run_type, head.state, 0, version_id, snapshot_id),
                        *(self._conf(conf, run), head.logical_date, head.data_interval_start, head.data_interval_end),
                        *(due, queued_at or head.start_date or due, head.start_date, ended, clears or 0),
                        *(f"{way}:{user}" if user else way, storable(head.note), self._teams.get(head.dag_id)),
                    )
                )
            bulk.insert(conn, schema.dag_run, RUN_COLUMNS, rows)
        known = [(one.head.dag_id, one.head.run_id, id, one.digest, one.size) for id, one in by_id.values()]
        bulk.insert(conn, schema.imported_run, ("dag_id", "run_id", "run_row", "digest", "size"), known)
        return placed

    def _conf(self, stored: Any, run: PlacedRun) -> str:
        if (bytes(stored) if isinstance(stored, memoryview) else stored) in EMPTY_CONFS:
            return "{}"
        conf, is_whole = read_object(stored)
        if not is_whole:
            self._report.note(Finding.UNREADABLE, f"the conf of {run.name}")
        params = versions.get_spec(self._conn, run.version_id).header.params
        may_be_secret = params or may_hold_secrets(json.dumps(conf))
        return confs.to_stored(self._conn, self._cipher if may_be_secret else None, params, conf)

    def _link_events(self, page: Page, runs: Mapping[int, PlacedRun]) -> None:
        for batch in page.consumed_events():
            events = imports.known_events(self._conn, {id for _, id, _ in batch})
            rows = [(runs[run].id, event) for run, id, at in batch if (event := events.get((id, at)))]
            bulk.insert(self._conn, schema.run_event, ("run", "event_id"), rows)
