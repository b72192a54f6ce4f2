import json
from datetime import UTC, datetime

import pytest
from alembic import command
from sqlalchemy import insert, select, text

from rayflow.model.errors import RayflowError
from rayflow.store import schema
from rayflow.store.database import Database, alembic_config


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
