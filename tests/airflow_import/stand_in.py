"""An SQLite file with just the columns that the import reads of an Airflow 2, for states that are slow to bring about.

`tests/real_airflow` has databases that Airflow itself writes.
"""

import json
import pickle
import sqlite3
from datetime import UTC, datetime

from cryptography.fernet import Fernet

from rayflow.store.db.bulk import to_stamp
from tests.scheduler.harness import DAY_1, day

KEY = Fernet.generate_key().decode()
INSTANCE = "dag_id task_id run_id map_index"
TABLES = {
    "alembic_version": "version_num",
    "job": "job_type state latest_heartbeat",
    "dag": "dag_id is_paused is_active fileloc next_dagrun next_dagrun_data_interval_start "
    "next_dagrun_data_interval_end next_dagrun_create_after",
    "serialized_dag": "dag_id data data_compressed last_updated",
    "dag_code": "fileloc source_code",
    "dag_run": "id dag_id run_id run_type state conf execution_date queued_at start_date end_date updated_at "
    "data_interval_start data_interval_end",
    "dag_run_note": "dag_run_id content",
    "task_instance": f"{INSTANCE} try_number max_tries state queued_dttm start_date end_date updated_at hostname "
    "operator pool queue",
    "task_instance_note": f"{INSTANCE} content updated_at",
    "rendered_task_instance_fields": f"{INSTANCE} rendered_fields",
    "xcom": "dag_run_id task_id map_index key value timestamp",
    "log_template": "id filename",
    "variable": "key val description is_encrypted",
    "connection": "conn_id conn_type description host schema login port password is_encrypted extra is_extra_encrypted",
    "slot_pool": "pool slots description include_deferred",
    "dataset": "id uri extra created_at",
    "dataset_event": "id dataset_id extra timestamp source_dag_id source_task_id source_run_id source_map_index",
    "dagrun_dataset_event": "dag_run_id event_id",
    "dataset_dag_run_queue": "dataset_id target_dag_id created_at",
}


class StandIn:
    def __init__(self, file):
        self.file, self.url = file, f"sqlite:///{file}"
        self._conn = sqlite3.connect(file, isolation_level=None)
        self._conn.execute("PRAGMA synchronous=OFF")
        self._runs = 0
        for name, columns in TABLES.items():
            self.execute(f"CREATE TABLE {name} ({columns.replace(' ', ', ')})")
        self.add("alembic_version", version_num="405de8318b3a")

    def close(self):
        self._conn.close()

    def execute(self, statement, *values):
        self._conn.execute(statement, [to_stamp(one) if isinstance(one, datetime) else one for one in values])

    def add(self, table, /, **row):
        self.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", *row.values())

    def add_dag(self, dag_id, *, paused=True, tasks=None, **fields):
        """`tasks` has the ids of those after each. `fields` are those of the serialized DAG."""
        own = [
            {"task_id": name, "_task_type": "BashOperator", "downstream_task_ids": list(after)}
            for name, after in (tasks or {"a": ""}).items()
        ]
        stored = {"schedule_interval": "@daily", "start_date": DAY_1.timestamp(), "tasks": own} | fields
        self.add("dag", dag_id=dag_id, is_paused=paused, is_active=True, fileloc=f"/dags/{dag_id}.py")
        self.add("serialized_dag", dag_id=dag_id, data=json.dumps({"dag": stored}), last_updated=DAY_1)

    def add_run(self, dag_id, number, state="success", tasks=None, **columns):
        """Add the run for a day, and return its row's id. `tasks` has each task's state."""
        self._runs += 1
        run_id, ended = columns.setdefault("run_id", f"day_{number}"), day(number + 1)
        dates = {"execution_date": day(number), "data_interval_start": day(number), "data_interval_end": ended}
        row = {"id": self._runs, "dag_id": dag_id, "run_type": "scheduled", "state": state, "conf": pickle.dumps({})}
        self.add("dag_run", **row | dates | {"end_date": ended if state in ("success", "failed") else None} | columns)
        for task_id, own in (tasks or {"a": state}).items():
            key = {"dag_id": dag_id, "task_id": task_id, "run_id": run_id, "map_index": -1}
            dates = dict.fromkeys(("queued_dttm", "start_date", "end_date"), ended)
            self.add("task_instance", **key, **dates, state=own, try_number=1, max_tries=0, operator="OldOperator")
        return self._runs

    def set_state(self, run_id, state):
        self.execute("UPDATE dag_run SET state = ?, end_date = ? WHERE run_id = ?", state, datetime.now(UTC), run_id)
        self.execute("UPDATE task_instance SET state = ?, try_number = try_number + 1 WHERE run_id = ?", state, run_id)

    def set_variable(self, name, value, key=KEY):
        self.execute("DELETE FROM variable WHERE key = ?", name)
        self.add("variable", key=name, val=Fernet(key).encrypt(value.encode()).decode(), is_encrypted=True)
