import json

import pytest

from rayflow import DAG, Variable, task
from rayflow.model.protocol.work import ConnectionRecord
from rayflow.sdk.exceptions import AirflowException
from rayflow.sdk.secrets import backend_lookup
from rayflow.sdk.secrets.backends import LocalFilesystemBackend
from rayflow.settings.sources import INHERITED
from tests.sdk.harness import value

LOCAL = "airflow.secrets.local_filesystem.LocalFilesystemBackend"
OWN = """
from airflow.hooks.base import BaseHook
from airflow.secrets import BaseSecretsBackend

class Vault(BaseSecretsBackend):
    def __init__(self, **secrets):
        self.secrets = secrets

    def get_variable(self, key):
        if key == "down":
            raise TimeoutError("no answer")
        return self.secrets.get(key)

    def get_conn_uri(self, conn_id):
        return self.secrets.get(conn_id)

    def get_config(self, key):
        return self.secrets.get(key)

class LogsIn(BaseSecretsBackend):
    def get_conn_value(self, conn_id):
        return f"http://{BaseHook.get_connection('vault').host}/{conn_id}" if conn_id != "vault" else self.ask()

    def ask(self):
        return BaseHook.get_connection("vault").get_uri()
"""
IMPORTS = "from airflow.sdk import DAG, BaseHook, Variable, conf, task\n"


@pytest.fixture(autouse=True)
def own_backends(bundle, monkeypatch):
    monkeypatch.setattr(backend_lookup, "has_run", False)
    bundle.write("plugins/vault.py", OWN)


def result(bundle, expression):
    return bundle.run(f"task(lambda: {expression}, task_id='t')()", imports=IMPORTS)["t"]


@pytest.mark.parametrize(
    "on_workers, winners",
    [
        (False, ["backend", "backend", "environment", "store"]),
        (True, ["workers", "environment", "environment", "store"]),
    ],
)
def test_sources_are_searched_in_airflows_order(bundle, configure, monkeypatch, on_workers, winners):
    configure(SECRETS__BACKEND="vault.Vault", SECRETS__BACKEND_KWARGS=json.dumps(dict.fromkeys("abe", "backend")))
    if on_workers:
        configure(WORKERS__SECRETS_BACKEND="vault.Vault", WORKERS__SECRETS_BACKEND_KWARGS='{"a": "workers"}')
    for name in "ABC":
        monkeypatch.setenv(f"AIRFLOW_VAR_{name}", "environment")
    bundle.runtime.variables = dict.fromkeys("abcde", "store")
    assert result(bundle, "[Variable.get(key) for key in 'abcde']") == [*winners, "backend"]


def test_a_backend_answers_at_parse_time_and_in_templates_and_its_secrets_are_masked(bundle, configure):
    secrets = {"name": "made", "db": "postgres://me:first-secret@host/db", "api_key": "second-secret"}
    (bundle.root / "kwargs.json").write_text(json.dumps(secrets))
    configure(SECRETS__BACKEND="plugins.vault.Vault", SECRETS__BACKEND_KWARGS_CMD=f"cat {bundle.root}/kwargs.json")
    body = (
        "task(lambda text: len(text), task_id=Variable.get('name'))('{{ conn.db.password }} {{ var.value.api_key }}')"
    )
    assert bundle.run(body, imports=IMPORTS)["made"] == len("first-secret second-secret")
    assert {"first-secret", "second-secret"} <= bundle.runtime.hidden


def test_a_backend_that_fails_is_named_and_the_search_goes_on(bundle, configure, caplog):
    configure(SECRETS__BACKEND="vault.Vault")
    bundle.runtime.variables["down"] = "stored"
    assert result(bundle, "Variable.get('down')") == "stored"
    assert "vault.Vault failed to look up 'down'" in caplog.text and "no answer" in caplog.text


def test_a_backend_may_use_a_connection_itself(bundle, configure):
    configure(SECRETS__BACKEND="vault.LogsIn")
    bundle.runtime.connections["vault"] = ConnectionRecord("vault", "http", host="safe")
    assert result(bundle, "BaseHook.get_connection('other').host") == "safe"


@pytest.mark.parametrize(
    "path, kwargs, cause",
    [
        ("no.such.Backend", "", "[secrets] backend names no.such.Backend, which cannot be imported"),
        ("json.JSONDecoder", "", "which is no BaseSecretsBackend"),
        (LOCAL, "{'a': 1}", "[secrets] backend_kwargs is not JSON"),
        (LOCAL, '{"variables": "x"}', "unexpected keyword argument 'variables'"),
    ],
)
def test_a_backend_that_cannot_be_made_is_never_passed_over(bundle, configure, path, kwargs, cause):
    configure(SECRETS__BACKEND=path, SECRETS__BACKEND_KWARGS=kwargs)
    assert cause in bundle.define("Variable.get('a', default=1)", imports=IMPORTS).error


def test_a_relative_path_starts_where_rayflow_was_started(bundle, configure, monkeypatch):
    bundle.write("started/vars.json", '{"k": "from the file"}')
    bundle.write("started/config/x", "")
    monkeypatch.setenv(INHERITED, json.dumps({"folders": [str(bundle.root / "started")]}))
    configure(SECRETS__BACKEND=LOCAL, SECRETS__BACKEND_KWARGS='{"variables_file_path": "vars.json"}')
    assert result(bundle, "Variable.get('k')") == "from the file"
    configure(SECRETS__BACKEND="vault.Vault", SECRETS__BACKEND_KWARGS='{"config_path": "config"}')
    assert result(bundle, "Variable.get('config_path')") == "config"


@pytest.mark.parametrize("ending, value", [("CMD", "echo 'for mail'"), ("SECRET", "mail")])
def test_a_password_may_come_from_a_command_or_a_backend(bundle, configure, ending, value):
    configure(SECRETS__BACKEND="vault.Vault", SECRETS__BACKEND_KWARGS='{"mail": "for mail"}')
    configure(**{f"SMTP__SMTP_PASSWORD_{ending}": value, f"TEAM__COLOUR_{ending}": value})
    asked = "[conf.get('smtp', 'smtp_password') == 'for mail', conf.has_option('team', 'colour')]"
    assert result(bundle, asked) == [True, False]
    assert "for mail" in bundle.runtime.hidden


@pytest.mark.parametrize(
    "name, text",
    [
        ("c.env", "# One\r\ndb=postgres://me:p%40ss@host/main?sslmode=require\r\n"),
        ("c.json", '\ufeff{"db": {"uri": "postgres://me:p%40ss@host/main?sslmode=require"}}'),
        ("c.yml", "db:\n  conn_type: postgres\n  password: p@ss\n  extra_dejson: {sslmode: require}"),
    ],
)
def test_connections_are_read_from_each_kind_of_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    backend = LocalFilesystemBackend(connections_file_path=str(tmp_path / name))
    found = backend.get_connection("db")
    assert (found.conn_type, found.password, found.extra_dejson) == ("postgres", "p@ss", {"sslmode": "require"})
    assert backend.get_connection("other") is backend.get_variable("db") is None


@pytest.mark.parametrize(
    "name, text", [("v.env", "a=1\nhunter2"), ("v.json", '{\n"a": hunter2}'), ("v.yaml", "a: 1\n@hunter2")]
)
def test_a_malformed_file_is_named_with_its_line_and_not_quoted(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(AirflowException, match=rf"{name} is malformed at line 2$"):
        LocalFilesystemBackend(str(tmp_path / name)).get_variable("a")


@pytest.mark.parametrize(
    "name, text, cause",
    [("c.env", 'db="postgres://u:hunter2@h"', "is in quotes"), ("c.yaml", "db: {pasword: hunter2}", "has: pasword$")],
)
def test_a_mistyped_connection_is_refused_with_its_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(AirflowException, match=cause):
        LocalFilesystemBackend(connections_file_path=str(tmp_path / name)).check_files()


def test_code_can_list_the_sources_as_in_airflow(bundle, configure):
    configure(SECRETS__BACKEND="vault.Vault")
    imports = IMPORTS + "from airflow.configuration import ensure_secrets_loaded\n"
    run = bundle.run(
        "task(lambda: [type(one).__name__ for one in ensure_secrets_loaded()], task_id='t')()", imports=imports
    )
    assert run["t"] == ["Vault", "EnvironmentVariablesBackend", "MetastoreBackend"]


def test_dag_test_in_a_script_has_the_installations_backend(bundle, configure):
    configure(
        SECRETS__BACKEND="vault.Vault", SECRETS__BACKEND_KWARGS='{"k": "found"}', CORE__DAGS_FOLDER=bundle.root / "dags"
    )
    with DAG("script") as dag:
        task(lambda: Variable.get("k"), task_id="t")()
    assert value(dag.test(), "t") == "found"
