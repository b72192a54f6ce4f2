import pytest
from cryptography.fernet import Fernet
from sqlalchemy import select

from rayflow.model.errors import ConflictError
from rayflow.operations.auth import accounts
from rayflow.operations.maintenance import installation
from rayflow.operations.maintenance.storage_gc import StorageCollector, claim_storage
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.settings import load_settings
from rayflow.store.coordination import lease
from rayflow.store.db import schema
from rayflow.store.db.database import Database, open_database
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, succeed
from tests.scheduler.harness import Scheduler


def settings_of(home, **more):
    return load_settings(
        {"RAYFLOW_HOME": str(home)} | {f"RAYFLOW__{name.upper()}": value for name, value in more.items()}
    )


def content(database):
    with database.read() as conn:
        tables = (table for table in schema.metadata.sorted_tables if table is not schema.installation)
        return {table.name: conn.execute(select(table).order_by(*table.primary_key)).all() for table in tables}


def test_a_copy_has_every_row_and_a_scheduler_goes_on_from_it(tmp_path, database_url):
    settings = settings_of(tmp_path)
    source = open_database(settings)
    SecretsStore(source, settings).set_variable("名前", "secret", None)
    before = Scheduler(source, tmp_path, None)
    before.behaviour |= {"a": succeed([1, 2]), "b": HOLD}
    before.deploy("d", task("a"), task("b", "a"))
    run = before.trigger("d")
    with source.write() as conn:
        lease.take(conn, lease.read(conn), "another/machine/1")
    with pytest.raises(ConflictError, match="Stop Rayflow first"):
        installation.copy_database(settings, database_url)
    with source.write() as conn:
        lease.give_up(conn, lease.read(conn).generation)

    installation.copy_database(settings, database_url)
    target = Database(database_url)
    assert content(target) == content(source)
    assert SecretsStore(target, settings).get_variable("名前") == "secret"
    with pytest.raises(ConflictError, match="not empty"):
        installation.copy_database(settings, database_url)
    after = Scheduler(target, tmp_path, None, executor=before.executor)
    after.end("b")
    assert after.state(run) == "success"
    assert after.trigger("d").id > run.id


def test_only_the_new_database_may_sweep_after_a_copy(tmp_path):
    settings, url = settings_of(tmp_path), f"sqlite:///{tmp_path / 'new.db'}"
    claim_storage(old := open_database(settings), settings)
    installation.copy_database(settings, url)
    StorageCollector(Database(url), settings, dry_run=False)
    with pytest.raises(ConflictError, match="another installation"):
        StorageCollector(old, settings, dry_run=False)


def test_a_generated_key_is_replaced_and_the_old_one_opens_nothing(tmp_path):
    settings = settings_of(tmp_path)
    database = open_database(settings)
    SecretsStore(database, settings).set_variable("name", "secret", None)
    old = (tmp_path / "fernet-key").read_text().strip()
    assert installation.rotate_fernet_key(settings) == 1
    assert SecretsStore(database, settings).get_variable("name") == "secret"
    assert old not in (tmp_path / "fernet-key").read_text()
    with pytest.raises(ConflictError, match="another key"):
        SecretsStore(database, settings_of(tmp_path, core__fernet_key=old)).get_variable("name")


def test_with_keys_that_are_set_the_first_takes_over(tmp_path):
    old, new = (Fernet.generate_key().decode() for _ in range(2))
    database = open_database(settings_of(tmp_path))
    SecretsStore(database, settings_of(tmp_path, core__fernet_key=old)).set_variable("name", "secret", None)
    installation.rotate_fernet_key(settings_of(tmp_path, core__fernet_key=f"{new},{old}"))
    assert SecretsStore(database, settings_of(tmp_path, core__fernet_key=new)).get_variable("name") == "secret"


def test_changing_the_signing_key_also_revokes_peoples_tokens(tmp_path):
    settings = settings_of(tmp_path)
    accounts.ensure_admin(database := open_database(settings), settings)
    with database.write() as conn:
        token = accounts.issue_token(conn, "admin", "script", 3600).access_token
    assert accounts.user_of(database, token)
    installation.rotate_signing_key(settings)
    assert accounts.user_of(database, token) is None
