"""The checks, in the order in which one thing rests on another."""

import os
import subprocess
import sys
import uuid
from collections.abc import Generator, Iterator
from multiprocessing.connection import Pipe

from rayflow.doctor import gpus, machine
from rayflow.doctor.findings import Finding, clock_finding
from rayflow.executors.ray.cluster import prepare_environment
from rayflow.model.cards import GPU_MEMORY_LABEL
from rayflow.model.errors import RayflowError
from rayflow.model.protocol.cluster import NodeConfig
from rayflow.operations.monitoring.health import health_of
from rayflow.settings import Settings, shared_environment, without_credentials
from rayflow.storage.files import Storage
from rayflow.store.db import dialects
from rayflow.store.db.database import OUTAGES, existing_database

JOINING_SECONDS = 30
# Longer than any one check of a cluster gives itself.
CHECK_SECONDS = 300
JOINING_ADVICE = (
    "Run this on one of the cluster's nodes, as the scheduler is, with its [ray] address and its RAY_AUTH_MODE and "
    "token. In a pod, Ray's processes must be in sight (shareProcessNamespace)."
)


def examine(settings: Settings) -> Iterator[Finding]:
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    yield from _check_database(settings)
    # Its marker is this examination's own, so that no copy of the storage can pass for it.
    config = NodeConfig(
        f"doctor-{uuid.uuid4().hex}", settings.storage_url, settings.execution_api_url, shared_environment()
    )
    storage = Storage(config.storage_url)
    has_storage = yield from _mark_storage(storage, config)
    try:
        yield machine.api_finding("API server", config)
        if settings.ray.address and "RayExecutor" in settings.core.executors:
            prepare_environment(settings)
            yield from _check_cluster(settings.ray.address, config, has_storage)
        else:
            yield from gpus.check_this_machine(settings.ray.num_gpus, settings.ray.labels.get(GPU_MEMORY_LABEL))
    finally:
        if has_storage:
            storage.remove(config.storage_marker)


def _check_database(settings: Settings) -> Iterator[Finding]:
    try:
        if (database := existing_database(settings)) is None:
            yield Finding("problem", "database", "There is none yet. `rayflow standalone` makes one.")
            return
        yield Finding("ok", "database", f"{database.engine.url} has the current schema.")
        if dialects.is_postgres(database.engine):
            with database.read() as conn:
                yield clock_finding("database's clock", lambda: dialects.postgres_clock(conn))
    except (RayflowError, *OUTAGES) as error:
        yield Finding("problem", "database", str(error))
        return
    for component, health in health_of(database).items():
        if component == "metadatabase":
            continue
        name = component.replace("_", "-")
        if health["status"] == "healthy":
            yield Finding("ok", name, "It is running.")
        else:
            last = health[f"latest_{component}_heartbeat"]
            state = f"Its last heartbeat was at {last}" if last else "It has never run"
            text = f"{state}. Start `rayflow {name}` or `rayflow standalone`."
            # Only deferred tasks need a triggerer.
            yield Finding("note" if health["status"] is None else "problem", name, text)


def _mark_storage(storage: Storage, config: NodeConfig) -> Generator[Finding, None, bool]:
    try:
        storage.write(config.storage_marker, [b""])
    except Exception as error:  # Each kind of storage has errors of its own.
        yield Finding("problem", "storage", f"Cannot write to {storage.url}, which is [core] storage: {error}")
        return False
    yield Finding("ok", "storage", f"{storage.url} can be written.")
    return True


def _check_cluster(address: str, config: NodeConfig, has_storage: bool) -> Iterator[Finding]:
    """Have another process do it, since joining a cluster can hang or end the process."""
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-P", "-m", "rayflow.doctor.cluster", str(theirs.fileno())]
        process = subprocess.Popen(
            command, env=without_credentials(os.environ), pass_fds=[theirs.fileno()], stdout=subprocess.DEVNULL
        )
    has_joined = False
    try:
        ours.send((address, config, has_storage))
        while ours.poll(CHECK_SECONDS if has_joined else JOINING_SECONDS):
            if (finding := ours.recv()) is None:
                return
            has_joined = True
            yield finding
    except (EOFError, ConnectionError):
        pass
    finally:
        process.kill()
        process.wait()
    text = "Its checks broke off." if has_joined else f"Cannot join the cluster at {address}. {JOINING_ADVICE}"
    yield Finding("problem", "Ray", text)
