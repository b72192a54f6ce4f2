"""Checking GPUs: their driver, a small CUDA job on each node, and an NCCL job across them. Busy ones are left alone."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import pynvml

from rayflow.doctor.findings import Finding
from rayflow.model.cards import card_memory, label_problem
from rayflow.model.protocol.ports import LOOPBACK, LOOPBACK_INTERFACES, reserve_port
from rayflow.model.resources import describe_size
from rayflow.worker.reporting.cards import smallest_memory, visible_devices

JOB_SECONDS = 90
# Two show whether a node's cards reach one another.
RANKS_ON_A_NODE, MOST_RANKS = 2, 32
NCCL_ADVICE = "Open the ports between the nodes, or set NCCL_SOCKET_IFNAME on them. NCCL_DEBUG=INFO shows more."


class GpuNode(NamedTuple):
    name: str
    declared: int
    free: int
    # Call a function there, holding the free GPU of that number if one is given. It raises `OSError` if it cannot.
    run: Callable[[Callable[[], Any], int | None], Any]
    # What its label rayflow/gpu-memory says.
    memory_label: str | None = None


class Survey(NamedTuple):
    driver: str
    # Their UUIDs.
    cards: list[str]
    idle_cards: list[str]
    has_torch: bool
    # Of the smallest.
    memory: int | None = None


def check_this_machine(declared: int | None, memory_label: str | None = None) -> Iterator[Finding]:
    found = survey()
    if declared == 0 or not (declared or found.cards):
        return

    def run(function: Callable[..., Any], gpu: int | None) -> Any:
        return function() if gpu is None else function(CUDA_VISIBLE_DEVICES=found.idle_cards[gpu])

    yield from check([GpuNode("this machine", declared or len(found.cards), len(found.idle_cards), run, memory_label)])


def check(nodes: list[GpuNode], device: str = "cuda") -> Iterator[Finding]:
    with ThreadPoolExecutor(MOST_RANKS) as threads:
        found = list(threads.map(partial(_check_node, device), nodes))
    yield from found
    well = [node for node, finding in zip(nodes, found, strict=True) if finding.verdict == "ok"]
    if ranks := [(node, gpu) for node in well for gpu in range(min(node.free, RANKS_ON_A_NODE))][:MOST_RANKS]:
        yield check_all_reduce(ranks, device)


def _check_node(device: str, node: GpuNode) -> Finding:
    subject = f"{node.name}: GPUs"
    if problem := label_problem(node.memory_label):
        return Finding("problem", subject, problem)
    try:
        found: Survey = node.run(survey, None)
        if len(found.cards) < node.declared:
            advice = "Install NVIDIA's driver, or declare only the GPUs that it has."
            return Finding("problem", subject, f"It offers {node.declared}, and has {len(found.cards)}. {advice}")
        summary = f"It has {len(found.cards)}, with the driver {found.driver}"
        if memory := card_memory(found.memory, node.memory_label, None):
            summary += f" and {describe_size(memory)} each for gpu_memory"
        if not (found.has_torch and node.free):
            cause = "all are busy" if found.has_torch else "PyTorch is not installed there"
            return Finding("note", subject, f"{summary}. CUDA was not tried, since {cause}.")
        error = node.run(partial(run_job, device, {}), 0)
    except OSError as failure:
        error = str(failure)
    if error:
        return Finding("problem", subject, f"A small CUDA job failed: {error}. PyTorch has to suit the driver.")
    return Finding("ok", subject, f"{summary}, and a small CUDA job gave the right result.")


def check_all_reduce(ranks: list[tuple[GpuNode, int]], device: str) -> Finding:
    names = list(dict.fromkeys(node.name for node, _ in ranks))

    def run_rank(meeting: dict[str, str], rank: int) -> str | None:
        node, gpu = ranks[rank]
        try:
            error = node.run(partial(run_job, device, meeting | {"RANK": str(rank)}), gpu)
        except OSError as failure:
            error = str(failure)
        return error and f"{node.name}: {error}"

    try:
        address, port = ranks[0][0].run(partial(_meeting_point, is_alone=len(names) == 1), None)
    except OSError as failure:
        return Finding("problem", "NCCL", f"It could not be tried on {names[0]}: {failure}")
    meeting = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "WORLD_SIZE": str(len(ranks))}
    if address == LOOPBACK:
        meeting |= LOOPBACK_INTERFACES
    with ThreadPoolExecutor(len(ranks)) as threads:
        errors = [error for error in threads.map(partial(run_rank, meeting), range(len(ranks))) if error]
    where = f"Ranks: {len(ranks)}. Nodes: {len(names)}."
    if errors:
        return Finding("problem", "NCCL", f"An all-reduce failed on {errors[0]}. {where} {NCCL_ADVICE}")
    return Finding("ok", "NCCL", f"An all-reduce gave the right sum. {where}")


def _meeting_point(*, is_alone: bool) -> tuple[str, int]:
    with reserve_port() as reserved:
        port = reserved.getsockname()[1]
    if is_alone:
        return LOOPBACK, port
    import ray  # Only a cluster has several nodes.

    return ray.util.get_node_ip_address(), port


def survey() -> Survey:
    has_torch = find_spec("torch") is not None
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        cards = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
        is_busy = [bool(pynvml.nvmlDeviceGetComputeRunningProcesses(handle)) for handle in handles]
        driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        return Survey("", [], [], has_torch)
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    idle = [
        card
        for index, card in enumerate(cards)
        if not is_busy[index] and (given is None or {str(index), card} & set(given.split(",")))
    ]
    return Survey(driver, cards, idle, has_torch, smallest_memory(visible_devices() or None))


def run_job(device: str, meeting: dict[str, str], **variables: str) -> str | None:
    """Run the job in a process of its own, since it can hang or crash. Return what went wrong."""
    command = [sys.executable, "-P", "-m", "rayflow.doctor.gpu_job", device]
    environ = {name: value for name, value in os.environ.items() if name != "WORLD_SIZE"} | meeting | variables
    try:
        ended = subprocess.run(
            command, env=environ, capture_output=True, text=True, errors="replace", timeout=JOB_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return f"it did not end within {JOB_SECONDS} s"
    last_line = ended.stderr.strip().rpartition("\n")[2].rstrip(".")
    return (last_line or f"it ended with the status {ended.returncode}") if ended.returncode else None
