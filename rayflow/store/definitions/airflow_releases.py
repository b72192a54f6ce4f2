"""Which Airflow release each bundle's files are read as."""

from collections import defaultdict
from collections.abc import Collection

import msgspec
from sqlalchemy import Connection, exists, select

from rayflow.model.bundles import DAG_FOLDER, DEPLOYED, SUBMITTED, AirflowVersion, Reading, split_key
from rayflow.model.states import RunType
from rayflow.store.db import dialects
from rayflow.store.db.dialects import json_field
from rayflow.store.db.keyed_table import KeyedTable
from rayflow.store.db.schema import airflow_release, dag, dag_run, dag_version
from rayflow.store.definitions import dag_files

# No bundle has this name. Its row holds the release of the Airflow whose database was imported.
IMPORTED = ""
_table = KeyedTable(airflow_release)


def get_reading(conn: Connection, bundle: str, *, lock: bool = False) -> Reading:
    row = _table.get(conn, bundle, lock=lock)
    return Reading(row.version, row.source, msgspec.json.decode(row.exceptions)) if row else Reading()


def imported_version(conn: Connection) -> AirflowVersion | None:
    return get_reading(conn, IMPORTED).version


def save_reading(conn: Connection, bundle: str, reading: Reading) -> None:
    _table.put(conn, _row(bundle, reading))


def decide_once(conn: Connection, bundle: str, decision: Reading) -> Reading:
    """Save a decision unless another has been made meanwhile, and return the one that stands."""
    _table.add(conn, _row(bundle, decision))
    if (current := get_reading(conn, bundle, lock=True)).version:
        return current
    exceptions = {name: version for name, version in current.exceptions.items() if version != decision.version}
    save_reading(conn, bundle, made := Reading(decision.version, current.source, exceptions))
    return made


def forget(conn: Connection, bundle: str) -> None:
    _table.remove(conn, bundle)


def record_imported(conn: Connection, release: AirflowVersion, dag_ids: Collection[str]) -> None:
    """Have the bundles of these DAGs read as the release that ran them, and so too a DAG folder that is undecided.

    Any other DAG there that has had scheduled runs keeps its dates.
    """
    save_reading(conn, IMPORTED, Reading(release, "import"))
    imported = set(dag_ids)
    has_run = exists().where(dag_run.c.dag_id == dag.c.dag_id, dag_run.c.run_type == RunType.SCHEDULED)
    query = select(dag.c.dag_id, dag.c.file, json_field(dag_version.c.header, "airflow_version"), has_run)
    query = query.join(dag_version, dag_version.c.id == dag.c.version_id)
    bundles = set() if get_reading(conn, DAG_FOLDER).version else {DAG_FOLDER}
    misread = []
    exceptions: dict[str, dict[str, AirflowVersion]] = defaultdict(dict)
    for dag_id, file, version, is_scheduled in conn.execute(query):
        bundle = split_key(file)[0]
        if dag_id in imported:
            bundles.add(bundle)
            if version and int(version) != release:
                misread.append(dag_id)
        elif is_scheduled and version and int(version) != release:
            exceptions[bundle][dag_id] = 2 if release == 3 else 3
    for bundle in bundles - {SUBMITTED, DEPLOYED}:
        save_reading(conn, bundle, Reading(release, "import", exceptions[bundle]))
    # They start no run until their files have been read again.
    for some in dialects.chunks(misread, 1000):
        dag_files.make_stale(conn, dag.c.dag_id.in_(some))


def _row(bundle: str, reading: Reading) -> dict[str, object]:
    exceptions = msgspec.json.encode(reading.exceptions).decode()
    return {"bundle": bundle, "version": reading.version, "source": reading.source, "exceptions": exceptions}
