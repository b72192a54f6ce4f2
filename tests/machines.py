"""Machines as namespaces, for scripts that `run_isolated` has given a network and processes of their own."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.deployment import UNSHARE, eventually

OWN_PROCESSES = ["--pid", "--fork", "--mount-proc", "--kill-child"]
GATEWAY = "192.0.2.1"
S3 = f"http://{GATEWAY}:9000"
S3_KEYS = {"AWS_ENDPOINT_URL": S3, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}


def run_isolated(module, *arguments):
    """Run a script, which takes all that it started with it as it ends. Return the JSON that it printed last."""
    command = [*UNSHARE, "--net", *OWN_PROCESSES, "bash", "-c", '"$@"; exit', "init", sys.executable, "-m", module]
    return json.loads(subprocess.check_output([*command, *arguments]).splitlines()[-1])


def plain_environment(home):
    """What a machine's user starts with."""
    # The file keeps Ray's dashboard from asking for a cloud's metadata.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {name: value for name, value in os.environ.items() if not name.startswith(("RAY", "AWS"))} | {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def shell(command, environ=None, inside=()):
    subprocess.run([*inside, "bash", "-ec", command], env=environ, check=True, stdout=sys.stderr)


def attempt(request):
    with suppress(httpx.TransportError):
        return request()


def start_network():
    """Make the network, with this namespace as its gateway and an S3 that has the bucket `rayflow`."""
    shell(f"ip link set lo up; ip link add lan type bridge; ip address add {GATEWAY}/24 dev lan; ip link set lan up")
    # The default route leads nowhere. Ray finds its own address by it.
    shell("ip link add stub type veth peer name end; ip link set stub master lan up; ip link set end up")
    shell("ip route add default via 192.0.2.254")
    moto = [sys.executable, "-m", "moto.server", "-H", GATEWAY, "-p", "9000"]
    subprocess.Popen(moto, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    eventually(lambda: attempt(lambda: httpx.put(f"{S3}/rayflow", trust_env=False).is_success))


class Machine:
    """It has an address, and processes that no other machine sees."""

    def __init__(self, number):
        self.address, self.link = f"192.0.2.{number}", f"to{number}"
        reaping = ["bash", "-c", "sleep infinity; exit"]
        holder = psutil.Popen(["unshare", "--net", *OWN_PROCESSES, *reaping])
        self.init = eventually(lambda: next((one for one in holder.children() if one.children()), None))
        self.network = str(Path(f"/proc/{self.init.pid}/ns/net").readlink())
        self.inside = ["nsenter", f"--target={self.init.pid}", "--net", "--pid", "--mount"]
        shell(f"ip link add {self.link} type veth peer name eth0 netns {self.init.pid}")
        shell(f"ip link set {self.link} master lan up")
        shell(f"ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up", inside=self.inside)
        shell(f"ip route add default via {GATEWAY}", inside=self.inside)


def own_tmp(empty, kept):
    """Shell commands that make the folder `empty` the /tmp of a mount namespace, in which these paths stay."""
    paths = map(Path, (*kept, __file__, sys.prefix, sys.base_prefix))
    names = {path.parts[2] for path in paths if path.is_relative_to("/tmp")}
    for name in names:
        (empty / name).mkdir(parents=True)
    binds = [("--bind", f"/tmp/{name}", str(empty / name)) for name in names] + [("--rbind", str(empty), "/tmp")]
    return "; ".join(shlex.join(["mount", *bind]) for bind in binds)
