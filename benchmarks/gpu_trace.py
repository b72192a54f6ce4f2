"""Reads Alibaba's 2023 GPU trace, which came with "Beware of Fragmentation" (Weng et al., USENIX ATC 2023)."""

import csv
from pathlib import Path
from typing import NamedTuple

from rayflow.model.protocol.cluster import ACCELERATOR_LABEL, NodeInfo
from rayflow.model.resources import ResourceRequest

MIB = 2**20
NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu", "model")
POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")


class Pod(NamedTuple):
    """A task of the trace. Times are in seconds, and what the file does not say is None."""

    name: str
    request: ResourceRequest
    qos: str | None = None
    created_at: float | None = None
    scheduled_at: float | None = None
    deleted_at: float | None = None


class TraceError(Exception):
    """A file is not a part of the trace."""


def read_nodes(path):
    return _read(path, NODE_COLUMNS, _node)


def read_pods(path):
    return _read(path, POD_COLUMNS, _pod)


def _read(path, columns, convert):
    try:
        with Path(path).open(newline="") as file:
            reader = csv.DictReader(file)
            if missing := [name for name in columns if name not in (reader.fieldnames or ())]:
                raise TraceError(f"{path} lacks the columns {', '.join(missing)}.")
            try:
                return [convert(row) for row in reader]
            except (ValueError, TypeError) as error:
                raise TraceError(f"Line {reader.line_num} of {path} cannot be read: {error}") from None
    except (OSError, UnicodeError) as error:
        raise TraceError(f"{path} cannot be read: {error}") from None


def _node(row):
    resources = {"CPU": int(row["cpu_milli"]) / 1000, "memory": int(row["memory_mib"]) * MIB, "GPU": int(row["gpu"])}
    return NodeInfo(row["sn"], resources, labels={ACCELERATOR_LABEL: row["model"]} if row["model"] else {})


def _pod(row):
    types = sorted(set(filter(None, (row.get("gpu_spec") or "").split("|"))))
    request = ResourceRequest(
        num_cpus=int(row["cpu_milli"]) / 1000,
        num_gpus=int(row["num_gpu"]) * int(row["gpu_milli"]) / 1000,
        memory=int(row["memory_mib"]) * MIB,
        accelerator_type=types[0] if len(types) == 1 else None,
        # The trace accepts these alike, where a list of accelerator types would put them in an order.
        label_selector=((ACCELERATOR_LABEL, f"in({','.join(types)})"),) if len(types) > 1 else (),
    )
    times = (row.get(name) for name in ("creation_time", "scheduled_time", "deletion_time"))
    return Pod(row["name"], request, row.get("qos") or None, *(float(text) if text else None for text in times))
