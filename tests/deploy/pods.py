"""The head and one worker of deploy/kuberay.yaml, as namespaces that run what KubeRay 1.7 has their containers run.

Run inside namespaces of its own. It prints what it saw as JSON. There is no Kubernetes, so the container of the
autoscaler is left out, and each image is this Python.
"""

import json
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx
import psutil
import yaml
from cryptography.fernet import Fernet

from tests.deployment import PASSWORD, Deployment, eventually
from tests.machines import OWN_PROCESSES, S3_KEYS, Machine, attempt, own_tmp, plain_environment, start_network

CLUSTER, SERVICE = yaml.safe_load_all((Path(__file__).parents[2] / "deploy/kuberay.yaml").read_text())
SPEC, HEAD_SERVICE, AGENT_PORT = CLUSTER["spec"], "rayflow-head-svc.default.svc.cluster.local", 52365
DAG = """
import os, time
from pathlib import Path
from rayflow import DAG, Variable, task

@task(executor_config={{"KubernetesExecutor": {{"image": "rayflow:latest"}}}})
def large():
    return Variable.get("word").encode() * 1_000_000

@task
def train(data, checkpoint):
    Path({folder!r}, "training").touch()
    while not checkpoint.is_draining:
        time.sleep(0.05)
    checkpoint.save("saved")
    return [len(data), checkpoint.load(), sorted(name for name in os.environ if "SQL_ALCHEMY" in name)]

with DAG("d"):
    train(large())
"""


class Pod:
    def __init__(self, number, group, folder, secret_values, kept):
        self.machine, self._spec, self._group = Machine(number), group["template"]["spec"], group
        self._folder, self._secrets, self._kept = folder, secret_values, kept
        self._volumes = {one["name"]: tempfile.mkdtemp(dir=folder) for one in self._spec.get("volumes", ())}
        self._ray = self._spec["containers"][0]
        token = {"secretKeyRef": {"name": SPEC["authOptions"]["secretName"], "key": "auth_token"}}
        self._token = [{"name": "RAY_AUTH_MODE", "value": "token"}, {"name": "RAY_AUTH_TOKEN", "valueFrom": token}]

    def start_head(self):
        for sidecar in self._spec["initContainers"]:
            self.run(sidecar, [*sidecar["command"], *sidecar["args"]])
        return self._start_ray({"head": "true", "no-monitor": "true", "dashboard-host": "0.0.0.0"}, "127.0.0.1")

    def start_worker(self):
        # KubeRay's init container has the `env` of Ray's, and not its `envFrom`.
        init = {"name": "wait-gcs-ready", "env": self._ray.get("env", []) + self._token}
        wait = f"until ray health-check --address {HEAD_SERVICE}:6379; do sleep 1; done"
        assert self.run(init, ["bash", "-c", wait]).wait(120) == 0
        return self._start_ray({"address": f"{HEAD_SERVICE}:6379"}, HEAD_SERVICE)

    def is_ready(self):
        probe = f"http://{self.machine.address}:{AGENT_PORT}/api/healthz"
        return attempt(lambda: httpx.get(probe, trust_env=False).is_success)

    def _start_ray(self, of_role, head):
        limits = self._ray["resources"]["limits"]
        options = {"num-cpus": limits["cpu"], "memory": str(int(limits["memory"].removesuffix("Gi")) << 30)}
        options |= {"metrics-export-port": "8080", "dashboard-agent-listen-port": str(AGENT_PORT), "block": "true"}
        if labels := self._group.get("labels"):
            options["labels"] = ",".join(map("=".join, labels.items()))
        options |= of_role | self._group["rayStartParams"]
        flags = " ".join(f"--{name}" if value == "true" else f"--{name}={value}" for name, value in options.items())
        added = {"RAY_ADDRESS": f"{head}:6379", "RAY_CLOUD_INSTANCE_ID": self.machine.link}
        added |= {"RAY_enable_autoscaler_v2": "true"} if "head" in of_role else {}
        env = self._ray.get("env", []) + self._token + [{"name": name, "value": added[name]} for name in added]
        return self.run(
            self._ray | {"env": env}, ["/bin/bash", "-c", "--", f"ulimit -n $(ulimit -Hn); ray start {flags}"]
        )

    def run(self, container, command, **options):
        """Each container has its own /tmp and home, and its own processes unless the pod shares them."""
        root = Path(tempfile.mkdtemp(dir=self._folder))
        (root / "dags").symlink_to(self._folder / "dags")
        environ = plain_environment(root) | {"KUBERNETES_SERVICE_HOST": "192.0.2.254"}
        environ["GRPC_DNS_RESOLVER"] = "native"  # Its own would wait for a DNS server.
        for source in container.get("envFrom", ()):
            environ |= self._secrets[source["secretRef"]["name"]]
        for variable in container.get("env", ()):
            secret = variable.get("valueFrom", {}).get("secretKeyRef")
            environ[variable["name"]] = self._secrets[secret["name"]][secret["key"]] if secret else variable["value"]
        mounts = [own_tmp(root / "tmp", self._kept)]
        mounts += [f"mount --bind {self._folder / name} /etc/{name}" for name in ("hosts", "resolv.conf")]
        for mount in container.get("volumeMounts", ()):
            path = mount["mountPath"]
            mounts.append(f"mkdir {path}; mount --bind {self._volumes[mount['name']]} {path}")
        apart = ["unshare", "--mount", *(() if self._spec.get("shareProcessNamespace") else OWN_PROCESSES)]
        script = f'{"; ".join(mounts)}; cd "$HOME"; exec "$@"'
        arguments = [*self.machine.inside, *apart, "bash", "-ec", script, container["name"], *command]
        return psutil.Popen(arguments, env=environ, **{"stdout": sys.stderr} | options)


def main(folder, database_url):
    start_network()
    rayflow = Deployment(folder)
    rayflow.write("d.py", DAG.format(folder=str(folder)))
    settings = {
        "RAYFLOW__DATABASE__SQL_ALCHEMY_CONN": database_url,
        "RAYFLOW__CORE__STORAGE": "s3://rayflow",
        "RAYFLOW__CORE__FERNET_KEY": Fernet.generate_key().decode(),
        "RAYFLOW__API__ADMIN_PASSWORD": PASSWORD,
        "RAYFLOW__SPOT__METADATA_URL": "http://127.0.0.1:9",
    }
    values = {"ray-token": {"auth_token": secrets.token_hex(32)}, "rayflow": settings, "rayflow-storage": S3_KEYS}
    kept = [folder, *parse_qs(urlsplit(database_url).query)["host"]]
    head = Pod(2, SPEC["headGroupSpec"], folder, values, kept)
    worker = Pod(3, SPEC["workerGroupSpecs"][0], folder, values, kept)
    names = f"{HEAD_SERVICE} {SERVICE['metadata']['name']}"
    (folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n{head.machine.address} {names}\n")
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    head.start_head()
    ray_of_worker = worker.start_worker()
    eventually(lambda: head.is_ready() and worker.is_ready(), 120)

    [port] = SERVICE["spec"]["ports"]
    rayflow.url = f"http://{head.machine.address}:{port['port']}"
    rayflow.http.base_url = f"{rayflow.url}/api/v2"
    eventually(lambda: attempt(rayflow.log_in), 120)
    rayflow.call("POST", "/variables", {"key": "word", "value": "abc"})
    rayflow.unpause("d")
    run = rayflow.trigger("d")
    eventually((folder / "training").exists, 120)
    [sidecar] = SPEC["headGroupSpec"]["template"]["spec"]["initContainers"]
    findings, _ = head.run(sidecar, ["rayflow", "doctor", "--output=json"], stdout=subprocess.PIPE).communicate()
    # As Kubernetes does to the first process of each container when a pod is evicted.
    ray_of_worker.children()[0].terminate()
    print(json.dumps({"state": run.wait(), "value": run.value("train"), "findings": json.loads(findings)}))


main(Path(sys.argv[1]), sys.argv[2])
