import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.deployment import Deployment, eventually
from tests.real_airflow.installation import LAST_DAY, NEW_KEY, OLD_KEY, Airflow, make_history

ENVIRONMENTS = Path(__file__).parents[2] / ".venv-airflow"
MOVES = [f"{one} on {kind}" for one in os.environ["AIRFLOWS"].split() for kind in ("Postgres", "SQLite")]
# Rayflow's files go on for so many days longer than Airflow's.
MORE_DAYS = 2


@pytest.fixture(scope="session", params=MOVES)
def move(request, tmp_path_factory, postgres):
    """A team's whole move, with what each command printed. On Postgres, Rayflow is running before the first import."""
    version, _, kind = request.param.split()
    folder, on_postgres = tmp_path_factory.mktemp("move"), kind == "Postgres"
    airflow = Airflow(
        ENVIRONMENTS / version,
        folder / "airflow",
        postgres.new_database() if on_postgres else None,
        core__compress_serialized_dags=on_postgres,
    )
    rayflow = Deployment(
        folder,
        core__executor="LocalExecutor",
        database__sql_alchemy_conn=postgres.new_database() if on_postgres else None,
    )
    shutil.copytree(
        airflow.home / "dags", rayflow.dags, dirs_exist_ok=True, ignore=shutil.ignore_patterns("retired.py")
    )
    rayflow.environ |= {"WRITTEN_FOR": version, "LAST_DAY": str(LAST_DAY + MORE_DAYS)}

    def command(*arguments, **environ):
        arguments = [sys.executable, "-m", "rayflow", *map(str, arguments)]
        done = subprocess.run(arguments, env=rayflow.environ | environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def run_import(*options, **environ):
        return command(
            "db", "import-airflow", airflow.url, *options, AIRFLOW__CORE__FERNET_KEY=f"{NEW_KEY},{OLD_KEY}", **environ
        )

    said = SimpleNamespace()
    with ExitStack() as stack:
        with airflow.user() as do:
            do("command", "db", "migrate")
            do("command", "dags", "reserialize")
            with airflow.running():
                if on_postgres:
                    command("db", "migrate")
                    stack.enter_context(rayflow.watched()).await_dag("daily")
                make_history(airflow, do)
                said.first = run_import("--yes")
                do("command", "dags", "pause", "daily")
                do("clear", "shapes", "by_hand", "total")
                eventually(
                    lambda: airflow.rows("SELECT 1 FROM task_instance WHERE try_number = 3 AND state = 'success'")
                )
                airflow.await_runs(shapes=1)
        said.dry_run = run_import("--dry-run")
        if not on_postgres:
            stack.enter_context(rayflow.watched())
        said.second = run_import("--yes", "--logs", airflow.logs)
        for dag_id in ("daily", "reader", "watcher", "shapes"):
            eventually(lambda dag_id=dag_id: not rayflow.get(f"/dags/{dag_id}")["is_stale"])
            rayflow.unpause(dag_id)
        yield SimpleNamespace(airflow=airflow, rayflow=rayflow, said=said, command=command, run_import=run_import)
    assert not rayflow.processes()
