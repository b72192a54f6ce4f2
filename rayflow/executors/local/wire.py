"""What both ends of the Local executor agree on."""

from pathlib import Path

from rayflow.model.protocol.cluster import NodeConfig
from rayflow.worker.folders import scratch_folder

NODE = "local"
# Begins a request for a new worker. Any other request is for the node agent proper.
SPAWN = b"spawn"


def agent_socket(config: NodeConfig) -> Path:
    return scratch_folder(config.name) / "agent"
