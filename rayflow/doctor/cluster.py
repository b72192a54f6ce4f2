"""The process that joins a Ray cluster, and checks each of its nodes and its autoscaler."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from rayflow.doctor import gpus, machine
from rayflow.doctor.findings import Finding, clock_finding
from rayflow.executors.ray import autoscaler, nodes
from rayflow.executors.ray.start_probes import on_node
from rayflow.model.cards import GPU_MEMORY_LABEL
from rayflow.model.protocol.cluster import NodeConfig, NodeInfo

NODE_SECONDS = 60
NODES_AT_ONCE = 64
# It has a round every 5 s.
AUTOSCALER_SECONDS = 15


def check(address: str, config: NodeConfig, has_storage: bool) -> Iterator[Finding]:
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    # Ray starts nothing on a node that is draining.
    live = [node for node in nodes.live_nodes(is_private=False) if not node.is_draining]
    yield Finding("ok", "Ray", f"The cluster at {address} has Ray {ray.__version__}. Nodes: {len(live)}.")
    with_gpus = []
    with ThreadPoolExecutor(NODES_AT_ONCE) as threads:
        for node, found in zip(live, threads.map(partial(_check_node, config, has_storage), live), strict=True):
            yield from found
            if node.gpus and found[0].verdict == "ok":
                free = int((node.resources if node.available is None else node.available).get("GPU", 0))
                label = node.labels.get(GPU_MEMORY_LABEL)
                with_gpus.append(gpus.GpuNode(node.name, node.gpus, free, partial(_run_for_gpus, node), label))
    yield from gpus.check(with_gpus)
    yield from _check_autoscaler(live)


def _run(node: NodeInfo, function: Callable[..., Any], *arguments: object, seconds: float, **options: Any) -> Any:
    result = on_node(function, node.id, **options).remote(*arguments)
    try:
        return ray.get(result, timeout=seconds)
    except GetTimeoutError:
        ray.cancel(result, force=True)
        raise TimeoutError(f"it gave no answer within {seconds:g} s") from None


def _run_for_gpus(node: NodeInfo, function: Callable[[], Any], gpu: int | None) -> Any:
    try:
        return _run(node, function, seconds=gpus.JOB_SECONDS + NODE_SECONDS, num_gpus=int(gpu is not None))
    except RayError as error:
        raise OSError(str(error).strip().splitlines()[-1]) from None


def _check_node(config: NodeConfig, has_storage: bool, node: NodeInfo) -> list[Finding]:
    def version() -> str | None:  # Sent by value, since the node may have any Rayflow or none.
        try:
            from rayflow.version import __version__
        except ImportError:
            return None
        return __version__

    run, subject = partial(_run, node, seconds=NODE_SECONDS), f"{node.name}: Rayflow"
    try:
        if (found := run(version)) != config.version:
            has = f"It has {found}" if found else "It has none"
            return [Finding("problem", subject, f"{has}. Install Rayflow {config.version} there, as here.")]
        return [
            Finding("ok", subject, f"It has {found}, as here."),
            clock_finding(f"{node.name}: clock", lambda: run(lambda: time.time())),
            *run(machine.check_node, node.name, config, has_storage),
        ]
    except (RayError, TimeoutError) as error:
        cause = str(error).strip().splitlines()[-1]
        return [Finding("problem", node.name, f"It could not be checked: {cause}. See its raylet.err.")]


def _check_autoscaler(live: list[NodeInfo]) -> Iterator[Finding]:
    can_work = any(node.cpus or node.gpus for node in live)
    if (first := autoscaler.last_report()) is None:
        text = "The cluster has none, or the older one, which does not say whether a node is coming."
        yield Finding("note", "autoscaler", text if can_work else f"{text} No node has a CPU or a GPU for tasks.")
        return
    deadline = time.monotonic() + AUTOSCALER_SECONDS
    while autoscaler.round_of(report := autoscaler.last_report()) == autoscaler.round_of(first):
        if time.monotonic() > deadline:
            yield Finding("problem", "autoscaler", autoscaler.SILENT.text)
            return
        time.sleep(0.2)
    yield Finding("ok", "autoscaler", "It is running.")
    if refused := autoscaler.refused_types(first) | autoscaler.refused_types(report):
        yield Finding("problem", "autoscaler", autoscaler.describe_refusal(refused))


if __name__ == "__main__":
    doctor = Connection(int(sys.argv[1]))
    for finding in check(*doctor.recv()):
        doctor.send(finding)
    doctor.send(None)
    os._exit(0)
