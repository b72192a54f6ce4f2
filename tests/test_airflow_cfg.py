import os
from collections import defaultdict
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from rayflow.bundles.listing.folders import list_folders
from rayflow.model.errors import InvalidError
from rayflow.settings import adopt_environment, load_settings, raw_settings, shared_environment, without_credentials
from rayflow.settings.airflow_defaults import HOME, defaults_of
from rayflow.settings.unused import without_effect


@pytest.fixture
def environ(tmp_path, monkeypatch):
    (tmp_path / "airflow").mkdir()
    monkeypatch.chdir(tmp_path)
    return {"RAYFLOW_HOME": str(tmp_path / "home"), "AIRFLOW_HOME": str(tmp_path / "airflow")}


@pytest.fixture
def cfg(tmp_path, environ):
    return tmp_path / "airflow/airflow.cfg"


def generated(release, home, **changes):
    """The file that Airflow writes at its first start, with some lines edited. Those are given as section__key."""
    values = defaults_of(release) | {("core", "fernet_key"): "hunter2", ("api", "secret_key"): "hunter2"}
    sections = defaultdict(str)
    for (section, key), value in (values | {tuple(name.split("__")): changes[name] for name in changes}).items():
        sections[section] += f"# What it does\n{key} = {value.replace(HOME, str(home)).replace('%', '%%')}\n"
    return "".join(f"[{section}]\n{lines}" for section, lines in sections.items())


@pytest.mark.parametrize("release", [2, 3])
def test_a_generated_file_that_happens_to_be_there_changes_nothing(environ, cfg, release, monkeypatch):
    monkeypatch.setenv("HOME", str(cfg.parents[1]))
    del environ["AIRFLOW_HOME"]
    before = load_settings(environ)
    cfg.write_text(generated(release, cfg.parent))
    assert (load_settings(environ), without_effect(environ)) == (before, [])


@pytest.mark.parametrize(("release", "chosen"), [(2, True), (3, None)])
def test_airflow_2s_defaults_for_dates_hold_as_they_do_after_an_upgrade(environ, cfg, release, chosen):
    before = load_settings(environ)
    cfg.write_text(generated(release, cfg.parent))
    keys = ("catchup_by_default", "create_cron_data_intervals", "create_delta_data_intervals")
    expected = replace(before, scheduler=replace(before.scheduler, **dict.fromkeys(keys, chosen)))
    assert (load_settings(environ), without_effect(environ)) == (expected, [])


def test_what_was_edited_in_a_generated_file_is_honoured_or_named(environ, cfg):
    edits = {
        # The default of the other release.
        "scheduler__catchup_by_default": "False",
        "core__parallelism": "8",
        "core__load_examples": "False",
        "core__executor": "CeleryExecutor",
        "database__sql_alchemy_conn": "postgresql://airflow:hunter2@db/airflow",
        "api__port": "9090",
        "core__dagbag_import_timeout": "0",
        "logging__remote_logging": "True",
        "celery__worker_concurrency": "4",
        "team__colour": "green",
    }
    cfg.write_text(generated(2, cfg.parent, **edits))
    found, warnings = load_settings(environ), "\n".join(without_effect(environ))
    assert (found.scheduler.catchup_by_default, found.core.parallelism) == (False, 8)
    assert (found.core.executor, found.api.port, found.core.dagbag_import_timeout) == ("RayExecutor", 8080, 30)
    assert found.database.sql_alchemy_conn is found.core.fernet_key is None
    named = {name for name in edits if name.partition("__")[2] in warnings}
    assert edits.keys() - named == {
        "scheduler__catchup_by_default",
        "core__parallelism",
        "core__load_examples",
        "team__colour",
    }
    assert "hunter2" not in warnings


def test_each_source_beats_the_next(environ, cfg, tmp_path):
    keys = ("parallelism", "max_map_length", "max_log_mib", "max_templates")
    cfg.write_text("[core]\n" + "".join(f"{key} = 4\n" for key in keys))
    (tmp_path / "home").mkdir()
    (tmp_path / "home/rayflow.toml").write_text("[core]\n" + "".join(f"{key} = 3\n" for key in keys[:3]))
    environ |= {"RAYFLOW__CORE__PARALLELISM": "1"} | {f"AIRFLOW__CORE__{key.upper()}": "2" for key in keys[:2]}
    assert [getattr(load_settings(environ).core, key) for key in keys] == [1, 2, 3, 4]


def test_the_file_is_found_as_airflow_finds_it(environ, cfg, tmp_path, monkeypatch):
    def retries(**changes):
        given = {name: value for name, value in (environ | changes).items() if value}
        return load_settings(given).core.default_task_retries

    cfg.write_text("[core]\ndefault_task_retries = 1")
    (other := tmp_path / "other.cfg").write_text("[core]\ndefault_task_retries = 2")
    assert (retries(), retries(AIRFLOW_CONFIG=str(other)), retries(RAYFLOW__CORE__AIRFLOW_CONFIG=os.devnull)) == (
        1,
        2,
        0,
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    assert retries(AIRFLOW_HOME=None) == 1
    assert "There is no file" in without_effect(environ | {"AIRFLOW_CONFIG": "gone.cfg"})[0]


def test_a_file_is_read_as_people_save_it(environ, cfg, monkeypatch):
    monkeypatch.setenv("BUCKET", "lake")
    text = """\
; Café
[Core]
DAG_CONCURRENCY: 5
dags_are_paused_at_creation = F  # for now
[scheduler]
min_file_process_interval = 7
[team]
share = 100%
escaped = 5%%
path = s3://$BUCKET/a
[core]
default_task_retries = 2
"""
    cfg.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    core, parsing = (found := load_settings(environ)).core, found.dag_processor
    assert (core.max_active_tasks_per_dag, core.dags_are_paused_at_creation, core.default_task_retries) == (5, False, 2)
    assert parsing.min_file_process_interval == 7
    assert raw_settings(environ)["team"] == {"share": "100%", "escaped": "5%", "path": "s3://lake/a"}
    cfg.write_bytes(text.encode("latin-1"))
    with pytest.raises(InvalidError, match="is not UTF-8 text"):
        load_settings(environ)


@pytest.mark.parametrize("text", ["\nkey = hunter2", "[core]\nhunter2"])
def test_a_malformed_file_is_named_with_its_line_and_not_quoted(environ, cfg, text):
    cfg.write_text(text)
    with pytest.raises(InvalidError, match=r"Line 2 of .*airflow.cfg") as raised:
        load_settings(environ)
    assert "hunter2" not in str(raised.value)


def test_airflows_folders_are_taken_only_by_someone_who_has_no_others(environ, cfg, tmp_path, monkeypatch):
    for name in ("dags", "plugins"):
        (cfg.parent / name).mkdir()
    cfg.write_text(generated(3, cfg.parent))
    assert load_settings(environ).bundle_folders["dags"] == cfg.parent / "dags"
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_settings({"RAYFLOW_HOME": environ["RAYFLOW_HOME"]}).bundle_folders["dags"] == tmp_path / "dags"
    cfg.write_text(generated(3, cfg.parent, core__dags_folder=str(cfg.parent)))
    assert "would run Airflow's DAGs here too" in without_effect({"RAYFLOW_HOME": environ["RAYFLOW_HOME"]})[0]
    cfg.write_text(generated(3, cfg.parent))
    (tmp_path / "dags").mkdir()
    folders = load_settings(environ).bundle_folders
    assert (folders["dags"], folders["plugins"]) == (tmp_path / "dags", cfg.parent / "plugins")


def test_dag_code_gets_the_files_settings_and_none_of_its_credentials(environ, cfg):
    cfg.write_text("""
[core]
fernet_key = hunter2
sql_alchemy_conn_cmd = echo hunter2
[webserver]
secret_key = hunter2
[celery]
result_backend = db+postgresql://airflow:hunter2@db/airflow
[smtp]
smtp_password = for mail
[secrets]
backend = a.Backend
backend_kwargs = {"url": "here"}
[common.io]
xcom_objectstorage_threshold = 5
""")
    environ |= {"AIRFLOW_CONFIG": str(cfg), "AIRFLOW__CORE__FERNET_KEY_CMD": "echo hunter2"}
    here = without_credentials(environ)
    with patch.dict(os.environ, environ, clear=True):
        shared = shared_environment()
    with patch.dict(os.environ, RAYFLOW_HOME=environ["RAYFLOW_HOME"], AIRFLOW_CONFIG=os.devnull, clear=True):
        adopt_environment(shared)
        elsewhere = dict(os.environ)
    for variables in (here, elsewhere):
        assert "hunter2" not in str([variables, seen := raw_settings(variables)])
        assert seen["secrets"] == {"backend": "a.Backend", "backend_kwargs": '{"url": "here"}'}
        assert seen["common_io"] == {"xcom_objectstorage_threshold": "5"}
    assert ("smtp" in raw_settings(here), "smtp" in raw_settings(elsewhere)) == (True, False)


def test_no_snapshot_has_the_file_or_its_backup(environ, tmp_path):
    (tmp_path / "config").mkdir()
    for name in ("airflow.cfg", "airflow.cfg.bak", "team.cfg"):
        (tmp_path / "config" / name).touch()
    assert list(list_folders(load_settings(environ)).files) == ["config/team.cfg"]
