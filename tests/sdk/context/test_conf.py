import io
from datetime import timedelta

import pytest

from rayflow.sdk.context.configuration import Configuration
from rayflow.sdk.exceptions import AirflowConfigException


@pytest.fixture
def conf():
    return Configuration()


@pytest.mark.parametrize("version, catchup", [(2, True), (3, False)])
def test_an_unset_key_has_the_default_of_the_release_that_the_file_is_read_as(bundle, configure, version, catchup):
    configure(CORE__AIRFLOW_VERSION=version)
    body = """
        assert conf.getint("core", "max_active_tasks_per_dag") == conf.getint("core", "dag_concurrency") == 16
        at_load = conf.getboolean("scheduler", "catchup_by_default")
        task(lambda: [at_load, conf.getboolean("scheduler", "catchup_by_default")], task_id="t")()
    """
    imports = "from airflow import DAG\nfrom airflow.decorators import task\nfrom airflow.configuration import conf\n"
    assert bundle.run(body, imports=imports)["t"] == [catchup, catchup]


def test_what_is_in_force_comes_before_airflows_default(conf, configure):
    configure(CORE__DEFAULT_TASK_RETRIES=3)
    assert (conf.getint("core", "default_task_retries"), conf.getint("core", "max_map_length")) == (3, 100_000)
    assert (conf.get("operators", "default_owner"), conf["kubernetes"]["namespace"]) == ("airflow", "default")


def test_values_are_converted_as_airflow_converts_them(conf, configure):
    configure(A__FLAG="T # on", A__WHOLE="3.0", A__ITEMS="x; y", A__JSON='{"a": 1}', A__CLASS="datetime.timedelta")
    assert (conf.getboolean("a", "flag"), conf.getint("A", "Whole"), conf.getjson("a", "json")) == (True, 3, {"a": 1})
    assert (conf.getlist("a", "items", delimiter=";"), conf.getimport("a", "class")) == (["x", "y"], timedelta)
    assert conf.gettimedelta("a", "whole") == timedelta(seconds=3)
    assert (conf.getboolean("a", "none", fallback="False"), conf.get("a", "none", fallback=None)) == (False, None)
    assert conf.getjson("a", "none") is None
    with pytest.raises(AirflowConfigException, match=r"\[a\] items must be a whole number"):
        conf.getint("a", "items")
    with pytest.raises(AirflowConfigException, match="RAYFLOW__COMMON_IO__NONE sets it"):
        conf.get("common.io", "none")


def test_code_can_set_a_value_that_no_variable_sets(conf, configure):
    configure(TEAM__FIXED="variable")
    conf.set("team", "fixed", "code")
    conf.read_string("[team]\nsize = 4")
    conf["core"]["default_task_retries"] = "9"
    assert conf.getsection("team") == {"fixed": "variable", "size": 4}
    assert conf.getint("core", "default_task_retries") == 9
    assert conf.remove_option("team", "size") and conf.items("team") == [("fixed", "variable")]
    assert "team" in conf and "other" not in conf and conf.getsection("other") is None


def test_no_way_of_reading_gives_a_credential(conf, configure, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/rayflow.toml").write_text('[database]\nsql_alchemy_conn = "postgresql://u:hunter2@h/d"')
    configure(CORE__FERNET_KEY="hunter2", SMTP__SMTP_PASSWORD="for mail")
    conf.write(written := io.StringIO())
    assert "hunter2" not in str([conf.as_dict(display_sensitive=True), conf.getsection("database")])
    assert "smtp_password = ***" in written.getvalue() and conf.get("smtp", "smtp_password") == "for mail"
    with pytest.raises(AirflowConfigException, match="is a credential"):
        conf.get("core", "fernet_key")
    assert "no_database" in conf.get("core", "sql_alchemy_conn")
