"""Three machines as namespaces, started by the cluster launcher's own commands. One is cut off mid-task.

Run inside namespaces of its own, which are the head. It prints what it saw as JSON.
"""

import json
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

import yaml

from tests.deployment import PASSWORD, Deployment, eventually, is_alive
from tests.machines import GATEWAY, S3_KEYS, Machine, attempt, own_tmp, plain_environment, shell, start_network

LAUNCHER = yaml.safe_load((Path(__file__).parents[2] / "deploy/ray-cluster.yaml").read_text())
DAG = """
import os, time
from pathlib import Path
from rayflow import DAG, task

@task
def train(checkpoint, ti):
    if checkpoint.load():
        return [b"successor" * 100_000, checkpoint.load()]
    checkpoint.save("first")
    print("the first attempt's log")
    Path({folder!r}, "network").write_text(os.readlink("/proc/self/ns/net"))
    while not Path({folder!r}, "go").exists():
        time.sleep(0.05)
    Path({folder!r}, "late").touch()
    return [b"late", None]

with DAG("d"):
    task(lambda result: [result[0][:9].decode(), result[1]], task_id="read")(train())
"""


def add_worker(number, folder, environ):
    machine = Machine(number)
    (empty := folder / f"tmp{number}" / "ray").mkdir(parents=True)
    shell(own_tmp(empty.parent, [folder]), inside=machine.inside)
    for command in LAUNCHER["worker_start_ray_commands"]:
        shell(command, environ | {"RAY_HEAD_IP": GATEWAY}, machine.inside)
    return machine


def start_head(rayflow, environ):
    for command in LAUNCHER["head_start_ray_commands"]:
        # With nothing to launch, no autoscaler is started.
        shell(command.replace("--autoscaling-config=~/ray_bootstrap_config.yaml", ""), environ)
    eventually(lambda: attempt(rayflow.log_in), 120)
    return rayflow.pid("standalone")


def main(folder, database_url):
    rayflow = Deployment(folder)
    rayflow.url = f"http://{GATEWAY}:8080"
    rayflow.http.base_url = f"{rayflow.url}/api/v2"
    rayflow.write("d.py", DAG.format(folder=str(folder)))
    rayflow.home.mkdir()
    (rayflow.home / "rayflow.toml").write_text(
        f'database.sql_alchemy_conn = "{database_url}"\ncore.storage = "s3://rayflow"\n'
        f'api.admin_password = "{PASSWORD}"\nspot.metadata_url = "http://127.0.0.1:9"\n'
    )
    environ = plain_environment(folder) | {
        **S3_KEYS,
        "RAYFLOW_HOME": str(rayflow.home),
        "RAY_TMPDIR": tempfile.mkdtemp(prefix="ray-"),
        "RAY_AUTH_MODE": LAUNCHER["auth_mode"],
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "1000",
        "RAY_health_check_timeout_ms": "3000",
        "RAY_health_check_failure_threshold": "3",
    }
    try:
        print(json.dumps(cut_off_a_node(rayflow, environ)))
    finally:
        shutil.rmtree(environ["RAY_TMPDIR"], ignore_errors=True)


def cut_off_a_node(rayflow, environ):
    folder = rayflow.folder
    start_network()
    # The second time is `ray up --restart-only`.
    first, second = start_head(rayflow, environ), start_head(rayflow, environ)
    machines = [add_worker(number, folder, environ) for number in (2, 3)]
    rayflow.unpause("d")
    run = rayflow.trigger("d")
    eventually(
        lambda: "first attempt" in run.log("train") if run.instance("train")["state"] == "running" else False, 120
    )
    [link] = (machine.link for machine in machines if machine.network == eventually((folder / "network").read_text))
    shell(f"ip link set {link} down")
    (folder / "go").touch()
    eventually((folder / "late").exists)
    eventually(lambda: len(run.attempts("train")) == 2, 180)
    shell(f"ip link set {link} up")
    return {
        "state": run.wait(),
        "value": run.value("read"),
        "log": run.log("train"),
        "attempts": [[one["try_number"], one["cause"]] for one in run.attempts("train")],
        "alive": [is_alive(first), is_alive(second)],
    }


main(Path(sys.argv[1]), sys.argv[2])
