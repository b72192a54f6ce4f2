import os

import pytest

from rayflow.model.errors import InvalidError
from rayflow.settings import load_settings, raw_settings, shared_environment
from rayflow.settings.unused import likely_typos


@pytest.fixture(autouse=True)
def only_these(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("RAYFLOW", "AIRFLOW"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("RAYFLOW_HOME", str(tmp_path))


def test_workers_on_other_machines_get_settings_and_no_secrets(monkeypatch):
    for name in (
        "CORE__DEFAULT_TIMEZONE",
        "CORE__FERNET_KEY",
        "SMTP__SMTP_PASSWORD",
        "CELERY__BROKER_URL",
        "CORE__OTHER",
    ):
        monkeypatch.setenv(f"AIRFLOW__{name}", "x")
    assert raw_settings(shared_environment()) == {"core": {"default_timezone": "x", "other": "x"}}


def test_a_misspelt_key_is_pointed_out_and_a_foreign_one_is_not(monkeypatch):
    monkeypatch.setenv("RAYFLOW__CORE__DAG_FOLDER", "x")
    monkeypatch.setenv("RAYFLOW__TEAM__COLOUR", "x")
    assert likely_typos() == ["There is no setting core.dag_folder. Did you mean core.dags_folder?"]


@pytest.mark.parametrize(
    "name, given, public_url, prefix",
    [
        (
            "RAYFLOW__API__BASE_URL",
            "https://Example.com:8443/Team/flow/",
            "https://example.com:8443/Team/flow",
            "/Team/flow",
        ),
        ("RAYFLOW__WEBSERVER__BASE_URL", "http://[::1]/", "http://[::1]", ""),
        ("RAYFLOW__API__BASE_URL", "/flow", "http://127.0.0.1:8080/flow", "/flow"),
        ("AIRFLOW__WEBSERVER__BASE_URL", "https://example.com/airflow", "http://127.0.0.1:8080", ""),
    ],
)
def test_links_begin_with_the_base_url_on_every_machine(monkeypatch, name, given, public_url, prefix):
    monkeypatch.setenv(name, given)
    for found in (load_settings(), load_settings(shared_environment())):
        assert (found.public_url, found.api.prefix) == (public_url, prefix)


@pytest.mark.parametrize(
    "url", ["example.com/a", "//example.com", "https://a:b@c/", "https://c/a b", "/a/../b", "/a?b"]
)
def test_a_base_url_that_links_cannot_begin_with_is_refused(url):
    with pytest.raises(InvalidError, match="base_url must be like"):
        load_settings({"RAYFLOW__API__BASE_URL": url})


def test_a_home_that_is_a_file_is_named():
    with pytest.raises(InvalidError, match="must be a folder"):
        load_settings({"RAYFLOW_HOME": __file__})


def test_a_setting_that_is_gone_is_named_and_stops_nothing(tmp_path):
    (tmp_path / "rayflow.toml").write_text("[ray]\nrestart_after_hosts = 500")
    (message,) = likely_typos()
    assert "ray.restart_after_hosts is gone" in message and load_settings()
