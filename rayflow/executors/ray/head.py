"""The process that holds the private Ray cluster, which lives as long as it does."""

import os
import signal
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import psutil
import ray
from ray._private import services

from rayflow.executors.daemons import keep_lock
from rayflow.executors.ray.cluster import Addresses, PrivateCluster
from rayflow.settings import load_settings

VITAL = ("gcs_server", "raylet")


def prevent_cloud_probe(home: Path) -> None:
    """Keep Ray's dashboard process from asking the cloud metadata addresses. Only a file in its HOME does that."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    start_dashboard = services.start_api_server

    def start_with_private_home(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.dict(os.environ, HOME=str(home)):
            return start_dashboard(*args, **kwargs)

    services.start_api_server = start_with_private_home


def main() -> None:
    keep_lock()
    settings = load_settings()
    cluster = PrivateCluster(settings)
    prevent_cloud_probe(cluster.folder)
    context = ray.init(
        address="local",
        num_cpus=settings.ray.num_cpus,
        num_gpus=settings.ray.num_gpus,
        resources=settings.ray.resources,
        labels=settings.ray.labels,
        include_dashboard=settings.ray.dashboard,
        dashboard_host="127.0.0.1",
        log_to_driver=False,
        _temp_dir=str(cluster.folder),
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    dashboard = f"http://{context.dashboard_url}" if context.dashboard_url else None
    draft = cluster.addresses_file.with_suffix(".new")
    draft.write_bytes(msgspec.json.encode(Addresses(ray.get_runtime_context().gcs_address, dashboard)))
    draft.replace(cluster.addresses_file)
    vital = [child.pid for child in psutil.Process().children() if child.name() in VITAL]
    while (pid := os.wait()[0]) not in vital:
        pass
    sys.exit(f"Ray's process {pid} has ended, so the cluster is of no more use.")


if __name__ == "__main__":
    main()
