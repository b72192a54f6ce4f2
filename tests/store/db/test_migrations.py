import json
from datetime import UTC, datetime

import pytest
from alembic import command
from sqlalchemy import insert, select, text

from rayflow.model.errors import RayflowError
from rayflow.operations.monitoring import curves
from rayflow.store.db import schema
from rayflow.store.db.database import Database, alembic_config


def test_migrations_yield_the_schema(database):
    with database.write() as conn:
        command.check(alembic_config(conn))
    assert database.is_current()


def test_database_from_a_newer_release_is_refused(database):
    with database.write() as conn:
        conn.execute(text("UPDATE rayflow_version SET version_num = '9999'"))
    with pytest.raises(RayflowError, match="9999, from a newer Rayflow"):
        database.migrate()


def test_airflows_own_database_is_left_alone(database_url):
    database = Database(database_url)
    with database.write() as conn:
        conn.execute(text("CREATE TABLE dag_run (id integer)"))
    with pytest.raises(RayflowError, match="another program's tables"):
        database.migrate()


def test_unreachable_database_is_named_without_its_password(tmp_path):
    with pytest.raises(RayflowError, match="Cannot open the database") as raised:
        Database(f"postgresql://me:hunter2@/nothing?host={tmp_path}").migrate()
    assert "hunter2" not in str(raised.value)


def test_shipped_code_gets_its_author_from_the_audit_log(database_url):
    database, now = Database(database_url), datetime.now(UTC)
    with database.write() as conn:
        command.upgrade(alembic_config(conn), "0001")
        conn.execute(insert(schema.dag).values(dag_id="d", file="f", version_id=0, is_paused=False, is_stale=False))
        conn.execute(insert(schema.upload).values(name="team", snapshot_id="s"))
        events = [("submit_dag", "one"), ("submit_dag", "two"), ("deploy_dag", "one")]
        for number, (event, owner) in enumerate([*events, ("put_bundle", "one"), ("put_bundle", "two")]):
            extra = json.dumps({"snapshot_id": "s", "name": "team"})
            conn.execute(insert(schema.event_log).values(at=now, event=event, owner=owner, dag_id="d", extra=extra))
            # The first two are from before the log begins.
            blank = dict.fromkeys(("digest", "spec", "header"), "")
            conn.execute(
                insert(schema.dag_version).values(dag_id="d", number=number, snapshot_id="s", created_at=now, **blank)
            )
    database.migrate()
    with database.read() as conn:
        version = schema.dag_version.c
        authors = conn.execute(select(version.author, version.is_submission).order_by(version.number)).all()
        assert authors == [(None, None), (None, None), ("one", True), ("two", True), ("one", False)]
        assert conn.scalar(select(schema.upload.c.owner)) == "two"
    database.close()


def test_stops_versions_and_curves_of_the_first_release_are_understood(database_url):
    database, now = Database(database_url), datetime.now(UTC)
    own = {"run": 1, "map_index": -1, "try_number": 1}
    with database.write() as conn:
        command.upgrade(alembic_config(conn), "0001")
        conn.execute(insert(schema.dag).values(dag_id="d", file="f", version_id=1, is_paused=False, is_stale=False))
        shared = {"dag_id": "d", "created_at": now, **dict.fromkeys(("digest", "spec", "header"), "")}
        made = [shared | {"id": number, "number": number, "snapshot_id": name} for number, name in enumerate("st", 1)]
        conn.execute(insert(schema.dag_version), made)
        run = {"run_id": "r", "run_type": "manual", "state": "failed", "revision": 0, "conf": "{}", "clear_number": 0}
        conn.execute(
            insert(schema.dag_run).values(
                **run, id=1, dag_id="d", snapshot_id="t", version_id=2, run_after=now, queued_at=now
            )
        )
        for name, reason in [("fit", None), ("next", "ann marked the run failed."), ("other", "'b' ruled it out.")]:
            counts = dict.fromkeys(("max_tries", "clears", "reruns"), 0)
            conn.execute(
                insert(schema.task_instance).values(**own, **counts, task_id=name, state="skipped", reason=reason)
            )
        # The second starts afresh, and the third goes on from it.
        for number, steps in enumerate([range(5), range(2), range(2, 3)], 1):
            ended = {"state": "failed", "snapshot_id": "s", "queued_at": now, "start_date": now, "end_date": now}
            conn.execute(insert(schema.attempt).values(**own, **ended, id=number, task_id="fit", gpus=1))
            points = [{"attempt": number, "name": "loss", "step": step, "value": number, "at": now} for step in steps]
            conn.execute(insert(schema.metric), points)
    database.migrate()
    with database.read() as conn:
        assert conn.scalars(select(schema.task_instance.c.task_id).filter_by(was_stopped=True)).all() == ["next"]
        assert set(conn.scalars(select(schema.attempt.c.version_id))) == {1}
        assert [one.values for one in curves.series(database, curves.find(conn, "d", "r", "fit", None), 100)] == [
            [2, 2, 3]
        ]
    database.close()
