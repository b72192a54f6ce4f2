"""Importing assets, their events, and the events that wait to start a run."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import msgspec

from rayflow.airflow_import.report import Progress, Report
from rayflow.airflow_import.run_selection import safe_run_id
from rayflow.airflow_import.values import read_object
from rayflow.model.assets import AssetRef, AssetSpec
from rayflow.model.dag_spec import UNMAPPED
from rayflow.storage.sealed_values import SealingStorage
from rayflow.store import imports
from rayflow.store.airflow import assets as theirs
from rayflow.store.airflow.source import Source
from rayflow.store.assets import asset_catalog
from rayflow.store.db import bulk, schema
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record

EVENT_COLUMNS = (
    *("id", "asset_id", "extra", "at", "team"),
    *("source_dag_id", "source_run_id", "source_task_id", "source_map_index"),
)


def count_new(source: Source, conn: Connection, report: Report) -> None:
    names = {row.name for row in theirs.assets(source)}
    report.taken["asset"] = sum(not asset_catalog.find_asset(conn, AssetRef("name", name)) for name in names)
    report.taken["asset event"] = sum(len(_unknown(conn, batch)) for batch in theirs.events(source))


def _unknown(conn: Connection, events: Sequence[Record]) -> list[Record]:
    known = imports.known_events(conn, [event.id for event in events])
    return [event for event in events if (event.id, event.at) not in known]


class AssetWriter:
    def __init__(self, source: Source, conn: Connection, storage: SealingStorage, report: Report) -> None:
        self._source, self._conn, self._storage, self._report = source, conn, storage, report
        # By id in Airflow: each asset's id here, and the keys that a schedule can name it by.
        self._assets: dict[int, tuple[int, tuple[str, ...]]] = {}

    def write_assets(self) -> None:
        """Add the assets that are new. Of the others, DAG files here have the say."""
        for row in theirs.assets(self._source):
            self._report.taken["asset"] += not asset_catalog.find_asset(self._conn, AssetRef("name", row.name))
            spec = AssetSpec(row.name, row.uri, row.group or "dataset", read_object(row.extra)[0])
            own = asset_catalog.find_or_add(self._conn, spec, bulk.from_stamp(row.created_at))
            self._assets[row.id] = own.id, (f"name:{own.name}", f"uri:{own.uri}")

    def write_events(self, teams: Mapping[str, str | None], followers: Collection[str], progress: Progress) -> None:
        """Add the new events, and queue them for the `followers`, which are scheduled here and not in Airflow."""
        waiting = defaultdict(list)
        for dag_id, key in imports.awaited_keys(self._conn):
            if dag_id in followers:
                waiting[key].append(dag_id)
        for batch in theirs.events(self._source):
            if events := [event for event in _unknown(self._conn, batch) if event.asset_id in self._assets]:
                self._write_events(events, teams, waiting)
                self._report.taken["asset event"] += len(events)
                progress(f"Asset events: {self._report.taken['asset event']:,}", False)

    def _write_events(
        self, events: Sequence[Record], teams: Mapping[str, str | None], waiting: Mapping[str, list[str]]
    ) -> None:
        conn = self._conn
        ids = dict(zip((one.id for one in events), bulk.new_ids(conn, schema.asset_event, len(events)), strict=True))
        rows = []
        for one in events:
            extra = self._storage.to_envelope(msgspec.json.encode(read_object(one.extra)[0]).decode())
            run_id = one.source_run_id and safe_run_id(one.source_run_id)
            index = UNMAPPED if one.source_map_index is None else one.source_map_index
            own = ids[one.id], self._assets[one.asset_id][0], extra, one.at, teams.get(one.source_dag_id)
            rows.append((*own, one.source_dag_id, run_id, one.source_task_id, index))
        bulk.insert(conn, schema.asset_event, EVENT_COLUMNS, rows)
        known = [(one.id, one.at, ids[one.id]) for one in events]
        bulk.insert(conn, schema.imported_event, ("airflow_id", "at", "event_row"), known)
        aliases = [row for row in theirs.aliases(self._source, min(ids), max(ids)) if row.event_id in ids]
        bulk.insert(conn, schema.asset_event_alias, ("event_id", "alias"), [(ids[id], name) for id, name in aliases])
        if waiting:
            keys = [(one.id, key) for one in events for key in self._assets[one.asset_id][1]]
            keys += [(id, asset_catalog.ALIAS + name) for id, name in aliases]
            handled = theirs.consumers(self._source, ids)
            due = ((dag_id, key, id) for id, key in keys for dag_id in waiting.get(key, ()))
            imports.enqueue(conn, [(dag_id, key, ids[id]) for dag_id, key, id in due if (id, dag_id) not in handled])

    def copy_queues(self, dag_ids: Collection[str]) -> None:
        """Have the same imported events wait for these DAGs as do in Airflow.

        A DAG's file may not have been read yet, so each event waits under every key that it could be awaited by.
        """
        imports.unqueue_imported(self._conn, dag_ids)
        for batch in theirs.queued(self._source):
            if not (rows := [row for row in batch if row.dag_id in dag_ids and row.asset_id in self._assets]):
                continue
            known = imports.known_events(self._conn, ids := {row.id for row in rows})
            aliases = defaultdict(list)
            for id, name in theirs.aliases(self._source, min(ids), max(ids)):
                aliases[id].append(asset_catalog.ALIAS + name)
            waiting = [
                (row.dag_id, key, event)
                for row in rows
                if (event := known.get((row.id, row.at)))
                for key in (*self._assets[row.asset_id][1], *aliases[row.id])
            ]
            imports.enqueue(self._conn, waiting)
