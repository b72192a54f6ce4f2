"""Making a node run out of memory without filling the machine."""

from rayflow.worker.agent.memory.limits import MARGIN, NodeMemory


def threshold_leaving(room):
    """The variable by which a node is full once `room` more bytes are in use than now."""
    level = NodeMemory().level()
    return {"RAY_memory_usage_threshold": str((level.used + room) / level.total + MARGIN)}
