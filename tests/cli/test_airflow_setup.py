"""What `dags check` and start-up say of settings, policies and plugins."""

import subprocess
import sys
import textwrap

from tests.deployment import environment

FILES = {
    "dags/one.py": "from airflow.sdk import DAG\ndag = DAG('one')",
    "config/airflow_local_settings.py": "import json\ndef get_dagbag_import_timeout(dag_file_path): return 5",
    "plugins/broken.py": "import flask_appbuilder_which_is_absent\nfrom airflow.plugins_manager import AirflowPlugin",
    "plugins/views.py": """
        from airflow.listeners import hookimpl
        from airflow.plugins_manager import AirflowPlugin

        print("Printed by the plugin")

        class Listener:
            @hookimpl
            def on_asset_created(self, asset): ...

        class Views(AirflowPlugin):
            name = "views"
            appbuilder_views, timetables, listeners = [1], [1], [Listener()]

        class Nameless(AirflowPlugin):
            macros = [print]
    """,
    "site/company-1.dist-info/METADATA": "Name: company\nVersion: 1",
    "site/company-1.dist-info/entry_points.txt": "[airflow.plugins]\na = company:Links\n[airflow.policy]\nb = company",
    "site/company.py": """
        from airflow.plugins_manager import AirflowPlugin
        from airflow.policies import hookimpl

        class Links(AirflowPlugin):
            name, global_operator_extra_links = "links", [1]

        @hookimpl
        def dag_policy(dag):
            dag.schedule = "@hourly"
    """,
}


def command(folder, *arguments, **variables):
    environ = environment(folder) | {"PYTHONPATH": str(folder / "site")} | variables
    return subprocess.run(
        [sys.executable, "-m", "rayflow", *arguments], cwd=folder, env=environ, capture_output=True, text=True
    )


def test_the_check_names_each_part_that_has_no_effect(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    variables = {"AIRFLOW__LOGGING__REMOTE_LOGGING": "True", "AIRFLOW__OPENLINEAGE__TRANSPORT": '{"type": "console"}'}
    done = command(tmp_path, "dags", "check", "dags", **variables)
    named = [
        *("[logging] remote_logging", "get_dagbag_import_timeout", "flask_appbuilder_which_is_absent", "Nameless"),
        *("appbuilder_views", "on_asset_created", "global_operator_extra_links", "OpenLineage"),
    ]
    assert done.returncode == 0 and [name for name in named if name not in done.stdout] == [], done.stdout
    assert done.stdout.count("warning:") == len(named) and "Printed" not in done.stdout
    assert "0 * * * *" in done.stdout


def test_a_class_that_does_not_exist_is_refused_by_the_check_and_at_the_start(tmp_path):
    (tmp_path / "dags").mkdir()
    for arguments in (("dags", "check", "dags"), ("standalone",)):
        done = command(tmp_path, *arguments, AIRFLOW__CORE__XCOM_BACKEND="no.such.Backend")
        assert done.returncode == 1 and "[core] xcom_backend names no.such.Backend" in done.stdout + done.stderr
