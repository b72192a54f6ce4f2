"""Starts Rayflow with its defaults in a network namespace, under strace, and prints what it saw as JSON.

The namespace has an address and a default route that lead nowhere, so Ray could choose them and nothing can leave.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from tests.conformance.suite import CASES, FOLDER, run_cases
from tests.deployment import Deployment, eventually

NETWORK = """
ip link set lo up
ip link add near type veth peer name far
ip address add 192.0.2.2/24 dev near
ip link set near up
ip link set far up
ip route add default via 192.0.2.1
"""


def main(folder):
    subprocess.run(["sh", "-ec", NETWORK], check=True)
    tracer = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto", "-o", folder / "trace"]
    rayflow = Deployment(folder, tracer, core__dags_folder=None)
    rayflow.dags.rmdir()
    with rayflow:
        rayflow.await_dag("digit_classifier")
        (example,) = eventually(lambda: rayflow.runs("digit_classifier"))
        seen = {"example": example.wait(), "executors": sorted({one["executor"] for one in example.instances()})}
        shutil.copy(FOLDER / "dags/basics.py", rayflow.home / "dags")
        seen["basics"] = run_cases(
            rayflow, [name for name, case in CASES["cases"].items() if case["file"] == "basics.py"]
        )
        seen["listening"] = sorted({one.laddr.ip for one in psutil.net_connections() if one.status == "LISTEN"})
        dashboard = json.loads((rayflow.home / "run/ray.json").read_text())["dashboard"]
        urls = (f"{rayflow.url}/api/v2/dags", f"{dashboard}/api/v0/actors")
        seen["without_token"] = [httpx.get(url, trust_env=False).status_code for url in urls]
        seen["output"] = rayflow.output()
    seen["left"] = [process.info["cmdline"] for process in rayflow.processes()]
    print(json.dumps(seen))


main(Path(sys.argv[1]))
