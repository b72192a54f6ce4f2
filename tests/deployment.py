"""A real `rayflow standalone` for tests and benchmarks, and a client of its REST API."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import httpx
import psutil
import pytest

PASSWORD = "a password for tests"
MARKER = "RAYFLOW_HOME"
# Any user but root needs a user namespace in order to make other namespaces.
UNSHARE = ["unshare"] if os.geteuid() == 0 else ["unshare", "--map-root-user"]


def free_port():
    """Below the range from which Ray's processes are given theirs, or one of them could take it first."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 20_000 + secrets.randbelow(12_000))) as listener,
        ):
            return listener.getsockname()[1]


def eventually(condition, seconds=60):
    """Return the condition's first true result."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause := min(pause * 1.5, 0.2))
    return result


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def processes_with(variable, value, running):
    # The command is read here, since asking a process afterwards raises if it has ended meanwhile.
    everyone = psutil.process_iter(["environ", "cmdline"])
    own = (one for one in everyone if (one.info["environ"] or {}).get(variable) == value)
    return [one for one in own if running in " ".join(one.info["cmdline"] or ()) and is_alive(one.pid)]


def environment(folder, **settings):
    """Settings are given as section__key."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAYFLOW_", "AIRFLOW_"))}
    own = {f"RAYFLOW__{name.upper()}": str(value) for name, value in settings.items() if value is not None}
    return inherited | {"AIRFLOW_CONFIG": os.devnull} | own | {MARKER: str(folder / "home")}


class Deployment:
    dialect = "rayflow"
    # How often the route that waits for a run is to look. Rayflow's answers at once when the run ends.
    wait_interval = 60

    def __init__(self, folder, wrapper=(), **settings):
        self.folder, self.home, self.dags = folder, folder / "home", folder / "dags"
        self.dags.mkdir(parents=True, exist_ok=True)
        port = free_port()
        defaults = {"api__port": port, "api__admin_password": PASSWORD, "core__dags_folder": self.dags}
        self.environ = environment(folder, **defaults | settings)
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=f"{self.url}/api/v2", trust_env=False, timeout=120)
        self._wrapper = wrapper
        self._others = []
        # How much of the log has been searched for tracebacks. None unless the deployment is `watched`.
        self._checked_size = None

    def __enter__(self):
        self.process = self.spawn("standalone", self._wrapper)
        try:
            eventually(lambda: "Rayflow is running" in self.output() or self.process.poll() is not None, 120)
            assert self.process.poll() is None, self.output()
            self.log_in()
        except BaseException:
            self.__exit__()
            raise
        return self

    def log_in(self):
        login = self.http.post(f"{self.url}/auth/token", json={"username": "admin", "password": PASSWORD})
        self.http.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
        return True

    def __exit__(self, *_):
        for process in self._others:
            if process is not self.process:
                process.kill()
        if self.process.poll() is None:
            os.kill(self.pid("standalone"), signal.SIGINT)
        for process in self._others:
            process.wait(60)
        self._others.clear()

    def spawn(self, command, wrapper=()):
        with (self.folder / f"{command}.log").open("ab") as log:
            log.truncate(0)
            arguments = [*wrapper, sys.executable, "-P", "-m", "rayflow", command]
            self._others.append(subprocess.Popen(arguments, env=self.environ, cwd=self.folder, stdout=log, stderr=log))
        return self._others[-1]

    def output(self, command="standalone"):
        return (self.folder / f"{command}.log").read_text()

    @contextlib.contextmanager
    def watched(self):
        """Run the deployment for many tests. A traceback in its log fails the test during which it was written."""
        self._checked_size = 0
        with self:
            self.check_log("as it started")
            yield self
        self.check_log("after its last test")

    def check_log(self, when):
        if self._checked_size is not None and "Traceback" in (new := self._take_new_output()):
            pytest.fail(f"Rayflow logged a traceback {when}:\n{new[-10_000:]}", pytrace=False)

    def forgive(self, expected):
        """Skip the log so far, which a test has made to hold a traceback on purpose."""
        assert expected in self._take_new_output()

    def _take_new_output(self):
        new = self.output()[self._checked_size :]
        self._checked_size += len(new)
        return new

    def pid(self, component):
        return int(eventually((self.home / "run" / f"{component}.pid").read_text))

    def processes(self, running=""):
        """Everything that was started with this home and is still alive, or those with a text in their command."""
        return processes_with(MARKER, str(self.home), running)

    def is_answering(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/version").is_success

    def is_busy(self, dag_id):
        """Whether the DAG has a run that has not ended. In an outage, it may have."""
        with contextlib.suppress(httpx.TransportError):
            reply = self.http.get(f"/dags/{dag_id}/dagRuns", params={"state": ["queued", "running"], "limit": 1})
            return not reply.is_success or reply.json()["total_entries"] > 0
        return True

    def call(self, method, path, body=None, **query):
        response = self.http.request(method, path, json=body, params=query)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def get(self, path, **query):
        return self.call("GET", path, **query)

    def write(self, name, source):
        draft = self.folder / "draft"
        draft.write_text(textwrap.dedent(source))
        Path(self.dags / name).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(self.dags / name)

    def await_dag(self, dag_id):
        def is_parsed():
            errors = [e for e in self.get("/importErrors")["import_errors"] if dag_id in e["filename"]]
            assert not errors, errors[0]["stack_trace"]
            return self.http.get(f"/dags/{dag_id}").is_success

        eventually(is_parsed)

    def unpause(self, dag_id):
        self.await_dag(dag_id)
        self.call("PATCH", f"/dags/{dag_id}", {"is_paused": False})

    def trigger(self, dag_id, **body):
        created = self.call("POST", f"/dags/{dag_id}/dagRuns", {"logical_date": None} | body)
        return RunView(self, dag_id, created["dag_run_id"])

    def runs(self, dag_id):
        found = self.get(f"/dags/{dag_id}/dagRuns", order_by="id", limit=1000)["dag_runs"]
        return [RunView(self, dag_id, run["dag_run_id"]) for run in found]


class RunView:
    def __init__(self, deployment, dag_id, run_id):
        self._deployment = deployment
        self.dag_id, self.run_id = dag_id, run_id
        self.path = f"/dags/{dag_id}/dagRuns/{run_id}"

    def get(self, path="", **query):
        return self._deployment.get(self.path + path, **query)

    def wait(self):
        """Return the run's final state."""
        try:
            self._deployment.http.get(
                f"{self.path}/wait", params={"interval": self._deployment.wait_interval}
            ).raise_for_status()
        except pytest.fail.Exception as timeout:
            stuck = [one for one in self.instances() if one["state"] not in ("success", "skipped")][:5]
            reasons = [self.get(f"/taskInstances/{i['task_id']}/{i['map_index']}/dependencies") for i in stuck]
            timeout.add_note(str([(i["task_id"], i["state"], why) for i, why in zip(stuck, reasons, strict=True)]))
            raise
        return self.get()["state"]

    def instances(self):
        found = []
        while page := self.get("/taskInstances", limit=1000, offset=len(found))["task_instances"]:
            found += page
        return found

    def states(self):
        return {
            i["task_id"] + (f"[{i['map_index']}]" if i["map_index"] >= 0 else ""): i["state"] for i in self.instances()
        }

    def instance(self, task_id):
        return self.get(f"/taskInstances/{task_id}")

    def wait_for(self, task_id, state):
        eventually(lambda: self.instance(task_id)["state"] == state)

    def tries(self, task_id):
        return self.get(f"/taskInstances/{task_id}/tries")["task_instances"]

    def attempts(self, task_id, map_index=-1):
        return self.get(f"/taskInstances/{task_id}/attempts", map_index=map_index)["attempts"]

    def value(self, task_id, key="return_value", map_index=-1):
        return self.get(f"/taskInstances/{task_id}/xcomEntries/{key}", map_index=map_index)["value"]

    def log(self, task_id, try_number=1, **query):
        return "\n".join(
            line["event"] for line in self.get(f"/taskInstances/{task_id}/logs/{try_number}", **query)["content"]
        )
