"""Three machines as network namespaces, started by the cluster launcher's own commands. One is cut off mid-task.

Run inside a namespace of its own, which is the head. It prints what it saw as JSON.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import yaml

from tests.deployment import PASSWORD, Deployment, eventually

HEAD, S3 = "192.0.2.1", "http://192.0.2.1:9000"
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


def shell(command, environ, inside=()):
    subprocess.run([*inside, "bash", "-ec", command], env=environ, check=True, stdout=sys.stderr)


def add_machine(number, environ):
    holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"], env=environ)
    eventually(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
    inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    shell(
        f"ip link add to{number} type veth peer name eth0 netns {holder.pid}; ip link set to{number} master lan up",
        environ,
    )
    shell(
        f"ip link set lo up; ip address add 192.0.2.{number}/24 dev eth0; ip link set eth0 up;"
        f"ip route add default via {HEAD}",
        environ,
        inside,
    )
    for command in LAUNCHER["worker_start_ray_commands"]:
        shell(command, environ | {"RAY_HEAD_IP": HEAD}, inside)
    return str(Path(f"/proc/{holder.pid}/ns/net").readlink())


def main(folder, database_url):
    rayflow = Deployment(folder)
    rayflow.write("d.py", DAG.format(folder=str(folder)))
    # With nothing to launch, no autoscaler is started. The file also keeps Ray from asking for cloud metadata.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    rayflow.home.mkdir()
    settings = f'database.sql_alchemy_conn = "{database_url}"\ncore.storage = "s3://rayflow"\n'
    (rayflow.home / "rayflow.toml").write_text(f'{settings}api.admin_password = "{PASSWORD}"\n')
    environ = {name: value for name, value in os.environ.items() if not name.startswith(("RAY", "AWS"))} | {
        "HOME": str(folder),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAYFLOW_HOME": str(rayflow.home),
        "RAY_TMPDIR": tempfile.mkdtemp(prefix="ray-"),
        "RAY_AUTH_MODE": LAUNCHER["auth_mode"],
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "1000",
        "RAY_health_check_timeout_ms": "3000",
        "RAY_health_check_failure_threshold": "3",
        "AWS_ENDPOINT_URL": S3,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    try:
        print(json.dumps(cut_off_a_node(rayflow, environ)))
    finally:
        for process in rayflow.processes():
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(environ["RAY_TMPDIR"], ignore_errors=True)


def cut_off_a_node(rayflow, environ):
    folder = rayflow.folder
    shell(
        f"ip link set lo up; ip link add lan type bridge; ip address add {HEAD}/24 dev lan; ip link set lan up", environ
    )
    # The default route leads nowhere. Ray finds its own address by it.
    shell("ip link add stub type veth peer name end; ip link set stub master lan up; ip link set end up", environ)
    shell("ip route add default via 192.0.2.254", environ)
    subprocess.Popen(
        ["moto_server", "-H", HEAD, "-p", "9000"], env=environ, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    )
    eventually(lambda: attempt(lambda: httpx.put(f"{S3}/rayflow", trust_env=False).is_success))
    for command in LAUNCHER["head_start_ray_commands"]:
        shell(command.replace("--autoscaling-config=~/ray_bootstrap_config.yaml", ""), environ)
    machines = {add_machine(number, environ): number for number in (2, 3)}
    rayflow.url = f"http://{HEAD}:8080"
    rayflow.http.base_url = f"{rayflow.url}/api/v2"
    eventually(lambda: attempt(rayflow.log_in), 120)
    rayflow.unpause("d")
    run = rayflow.trigger("d")
    eventually(
        lambda: "first attempt" in run.log("train") if run.instance("train")["state"] == "running" else False, 120
    )
    link = f"to{machines[eventually((folder / 'network').read_text)]}"
    shell(f"ip link set {link} down", environ)
    (folder / "go").touch()
    eventually((folder / "late").exists)
    eventually(lambda: len(run.attempts("train")) == 2, 180)
    shell(f"ip link set {link} up", environ)
    seen = {"state": run.wait(), "value": run.value("read"), "log": run.log("train")}
    return seen | {"attempts": [[one["try_number"], one["cause"]] for one in run.attempts("train")]}


def attempt(request):
    with suppress(httpx.TransportError):
        return request()


main(Path(sys.argv[1]), sys.argv[2])
