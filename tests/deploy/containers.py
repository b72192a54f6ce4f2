"""Tasks in images, under a real rootless Podman. Run inside namespaces of its own. It prints what it saw as JSON.

The images are nearly empty, since there is no registry: Podman's settings lend each container this Python.
"""

import json
import sys
import tarfile
from pathlib import Path

import yaml

from tests.deployment import Deployment
from tests.machines import shell

REPOSITORY = Path(__file__).parents[2]
DAG = """
import os, subprocess, time
from pathlib import Path
from rayflow import DAG, Variable, task

def look(data=b"", checkpoint=None):
    import only_in_the_image
    print("a line from the container")
    checkpoint.save("kept")
    return {
        "module": only_in_the_image.NAME,
        "data": len(data),
        "checkpoint": checkpoint.load(),
        "variable": Variable.get("word"),
        "key": Path(os.environ["GOOGLE_APPLICATION_CREDENTIALS"]).read_text(),
        "timezone": dag.timezone.name,
        "gpus": [os.environ["CUDA_VISIBLE_DEVICES"], os.getenv("GIVEN_BY_CDI")],
    }

def die():
    print("last words", flush=True)
    os._exit(3)

with DAG("d") as dag:
    large = task(lambda: bytes(3_000_000), task_id="large")()
    task(look, task_id="cpu", executor_config={"KubernetesExecutor": {"image": "localhost/one"}})(large)
    task(look, task_id="gpu", num_gpus=1, runtime_env={"image_uri": "localhost/two"})()
    task(die, runtime_env={"image_uri": "localhost/one"})()
    task(look, task_id="missing", runtime_env={"image_uri": "localhost/missing"}, retries=3)()
    task(look, task_id="old", runtime_env={"image_uri": "localhost/old"}, retries=3)()
"""
FILES = {
    "one": {"only_in_the_image.py": "NAME = 'one'"},
    "two": {"only_in_the_image.py": "NAME = 'two'"},
    "old": {"rayflow/__init__.py": "__version__ = '0.0.7'"},
}


def prepare_namespace(folder):
    """Give Podman what it expects of a machine, and a stand-in for NVIDIA's description of the GPUs."""
    (dev := folder / "dev").mkdir()
    shell(f"ip link set lo up; mount -t tmpfs none {dev}; cp -P /dev/fd /dev/std* {dev}; ln -s pts/ptmx {dev}/ptmx")
    for name in ("null", "zero", "full", "random", "urandom", "tty"):
        shell(f"touch {dev}/{name}; mount --bind /dev/{name} {dev}/{name}")
    shell(f"cd {dev}; mkdir pts shm mqueue; mount --bind /dev/pts pts; mount --bind /dev/shm shm; mount --rbind . /dev")
    shell("mount -t tmpfs none /run; mkdir /run/cdi")
    gpus = [{"name": "all", "containerEdits": {"env": ["GIVEN_BY_CDI=yes"]}}]
    Path("/run/cdi/gpu.yaml").write_text(yaml.dump({"cdiVersion": "0.3.0", "kind": "nvidia.com/gpu", "devices": gpus}))


def podman_environment(folder):
    lent = [f"{path}:{path}:ro" for path in {"/usr", sys.prefix, sys.base_prefix, str(REPOSITORY)}]
    (folder / "containers.conf").write_text(
        f'[containers]\nnetns = "host"\nvolumes = {json.dumps(sorted(lent))}\n'
        '[engine]\nevents_logger = "none"\ncgroup_manager = "cgroupfs"\nruntime = "runc"\n'
    )
    (folder / "storage.conf").write_text('[storage]\ndriver = "vfs"\n')
    settings = {"CONTAINERS_CONF": folder / "containers.conf", "CONTAINERS_STORAGE_CONF": folder / "storage.conf"}
    return {name: str(path) for name, path in (settings | {"HOME": folder, "XDG_RUNTIME_DIR": "/run"}).items()}


def make_image(folder, name, environ, as_user):
    root = folder / name
    for path, text in {**{f"opt/{file}": text for file, text in FILES[name].items()}, "etc/passwd": ""}.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    (root / "tmp").mkdir()
    for link in Path("/").iterdir():
        if link.is_symlink() and link.resolve().is_relative_to("/usr"):
            (root / link.name).symlink_to(link.resolve())
    with tarfile.open(archive := folder / f"{name}.tar", "w") as tar:
        tar.add(root, ".")
    variables = f"--change 'ENV PATH={sys.prefix}/bin:/usr/bin' --change 'ENV PYTHONPATH=/opt'"
    shell(f"podman import --quiet {variables} {archive} localhost/{name}", environ, as_user)


def main(folder):
    prepare_namespace(folder)
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
    rayflow = Deployment(folder, as_user, ray__num_gpus=1, ray__dashboard=False)
    (folder / "key.json").write_text("a key")
    rayflow.environ |= podman_environment(folder) | {"GOOGLE_APPLICATION_CREDENTIALS": str(folder / "key.json")}
    rayflow.home.mkdir(mode=0o700)
    (rayflow.home / "rayflow.toml").write_text('core.default_timezone = "Asia/Tokyo"')
    for name in FILES:
        make_image(folder, name, rayflow.environ, as_user)
    rayflow.write("d.py", DAG)
    with rayflow:
        rayflow.call("POST", "/variables", {"key": "word", "value": "abc"})
        rayflow.unpause("d")
        (run := rayflow.trigger("d")).wait()
        instances = {one["task_id"]: one for one in run.instances()}
        seen = {
            name: run.value(name) if one["state"] == "success" else one["error"] or one["reason"]
            for name, one in instances.items()
            if name != "large"
        }
        print(json.dumps(seen | {"logs": run.log("cpu") + run.log("die")}))


main(Path(sys.argv[1]))
