"""A real Airflow, from an environment of its own, and the history that it makes from the DAGs beside this file."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from cryptography.fernet import Fernet
from sqlalchemy import create_engine, text

from tests.deployment import eventually, free_port

HERE = Path(__file__).parent
LAST_DAY = 2
OLD_KEY, NEW_KEY = (Fernet.generate_key().decode() for _ in range(2))
PASSWORD = "the-warehouse-password"


class Airflow:
    def __init__(self, environment, folder, url=None, **settings):
        """Settings are given as section__key."""
        self.programs, self.home, self.logs = Path(environment).absolute() / "bin", folder, folder / "logs"
        (metadata,) = Path(environment).glob("lib/*/site-packages/apache_airflow-*.dist-info")
        self.version = metadata.name.removeprefix("apache_airflow-").removesuffix(".dist-info")
        self.is_third = self.version.startswith("3")
        self.url = url.replace("postgresql:", "postgresql+psycopg2:") if url else f"sqlite:///{folder}/airflow.db"
        self.engine, self._port = create_engine(self.url), free_port()
        shutil.copytree(HERE / "dags", folder / "dags")
        settings = {
            "database__sql_alchemy_conn": self.url,
            "core__executor": "LocalExecutor",
            "core__parallelism": 2,
            "core__load_examples": False,
            "core__fernet_key": OLD_KEY,
            "core__allowed_deserialization_classes": ".*" if self.version.startswith(("2.7", "2.8")) else "*",
            "core__execution_api_server_url": f"http://127.0.0.1:{self._port}/execution/",
            "api_auth__jwt_secret": "s" * 64,
            "scheduler__scheduler_idle_sleep_time": 0.2,
            "scheduler__scheduler_heartbeat_sec": 1,
            "scheduler__schedule_after_task_execution": False,
            "usage_data_collection__enabled": False,
            **settings,
        }
        self.environ = {f"AIRFLOW__{name.upper()}": str(value) for name, value in settings.items()} | {
            "AIRFLOW_HOME": str(folder),
            "HOME": str(folder),
            "PATH": f"{self.programs}:{os.environ['PATH']}",
            "PYTHONPATH": str(folder / "dags"),
            "WRITTEN_FOR": self.version,
            "LAST_DAY": str(LAST_DAY),
            # Or Airflow 2 on SQLite would start a new Python for each task.
            "_AIRFLOW__SKIP_DATABASE_EXECUTOR_COMPATIBILITY_CHECK": "1",
        }

    @contextmanager
    def _process(self, name, *command, **pipes):
        with (self.home / f"{name}.log").open("a") as log:
            options = {"stdout": log, "stderr": log, "cwd": self.home, "text": True, "start_new_session": True} | pipes
            with subprocess.Popen(command, env=self.environ, **options) as process:
                try:
                    yield process
                finally:
                    # Airflow 2's DAG processor has a process group of its own.
                    with suppress(psutil.NoSuchProcess):
                        for child in psutil.Process(process.pid).children(recursive=True):
                            with suppress(psutil.NoSuchProcess):
                                child.kill()
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)

    @contextmanager
    def user(self):
        """Yield a function that does one of the things in user.py."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with self._process("user", self.programs / "python", "-P", HERE / "user.py", **pipes) as user:

            def do(*request):
                print(json.dumps(request), file=user.stdin, flush=True)
                error = json.loads(user.stdout.readline())
                assert error is None, error

            yield do

    def command(self, *arguments):
        """Run a command that forks, and so needs a process of its own."""
        with self._process("command", self.programs / "airflow", *arguments) as process:
            assert process.wait() == 0, f"See the logs in {self.home}"

    @contextmanager
    def running(self):
        commands = [["scheduler", "--skip-serve-logs"]]
        if self.is_third:
            address = ("--host", "127.0.0.1", "--port", str(self._port))
            commands.append(["api-server", "--apps", "execution", "--workers", "1", *address])
        with ExitStack() as stack:
            for command in commands:
                stack.enter_context(self._process(command[0], self.programs / "airflow", *command))
            yield
        # It has been killed. This spares the import the half minute that it would wait for another heartbeat.
        with self.engine.begin() as conn:
            conn.execute(text("UPDATE job SET latest_heartbeat = '2024-01-01 00:00:00.000000'"))

    def rows(self, query):
        with self.engine.connect() as conn:
            return conn.execute(text(query)).all()

    def await_runs(self, **counts):
        def have_succeeded():
            assert not self.rows("SELECT dag_id FROM dag_run WHERE state = 'failed'"), f"See the logs in {self.home}"
            succeeded = self.rows("SELECT dag_id, count(*) FROM dag_run WHERE state = 'success' GROUP BY dag_id")
            return counts.items() <= dict(succeeded).items()

        eventually(have_succeeded, 120)


def make_history(airflow, do):
    """Have Airflow run the DAGs. It must have its tables, and be running."""
    do("command", "variables", "set", "region", "the north")
    uri = f"postgres://ann:{PASSWORD}@db.example:5439/sales?sslmode=require"
    do("command", "connections", "add", "warehouse", "--conn-uri", uri)
    do("command", "pools", "set", "narrow", "3", "For the warehouse", "--include-deferred")
    for dag_id in ("daily", "every_ten_hours", "once", "lately", "retired", "shapes", "on_orders", "on_both"):
        do("command", "dags", "unpause", dag_id)
    conf = json.dumps({"size": 3, "nested": {"list": [1, None, "é"]}, "api_key": "hunter2-in-a-conf"})
    do("command", "dags", "trigger", "shapes", "--run-id", "by_hand", "--conf", conf)
    do("command", "dags", "trigger", "stuck", "--run-id", "never_started")
    if airflow.is_third:
        do("command", "dags", "unpause", "backfilled")
        dates = ("--from-date", "2024-01-02", "--to-date", "2024-01-03")
        do("command", "backfill", "create", "--dag-id", "backfilled", *dates)
    else:
        airflow.command("dags", "backfill", "backfilled", "--start-date", "2024-01-02", "--end-date", "2024-01-03")
    airflow.await_runs(daily=LAST_DAY + 1, shapes=1, on_orders=1, once=1, lately=1, retired=1, every_ten_hours=6)
    do("add_notes", "shapes", "by_hand", "total")
