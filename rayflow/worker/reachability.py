"""Making sure, when a node is first used, that it has the scheduler's Rayflow and reaches what its tasks will need."""

import socket
from pathlib import Path
from urllib.parse import urlsplit

from rayflow.model.protocol.cluster import NodeConfig
from rayflow.storage.files import Storage
from rayflow.version import __version__

CONNECT_SECONDS = 5


def what_is_wrong(config: NodeConfig, checked: Path) -> str | None:
    """The file `checked` records that nothing was."""
    if (problem := version_problem(config)) or not config.is_remote or checked.exists():
        return problem
    if not (problem := storage_problem(config) or api_problem(config)):
        checked.touch()
    return problem


def version_problem(config: NodeConfig) -> str | None:
    if config.version == __version__:
        return None
    return f"it has Rayflow {__version__}, and the scheduler has {config.version}. Install the same on both"


def storage_problem(config: NodeConfig) -> str | None:
    try:
        if Storage(config.storage_url).exists(config.storage_marker):
            return None
        reason = "it is not the one that the scheduler sees"
    except Exception as error:  # Each kind of storage has errors of its own.
        reason = f"{type(error).__name__}: {error}"
    return f"it cannot use the storage {config.storage_url} ({reason}). Every machine must reach [core] storage"


def api_problem(config: NodeConfig) -> str | None:
    api = urlsplit(config.api_url)
    port = api.port or {"https": 443}.get(api.scheme, 80)
    try:
        socket.create_connection((api.hostname, port), CONNECT_SECONDS).close()
    except OSError as error:
        return (
            f"it cannot reach the API server at {config.api_url} ({error}). "
            "Set [api] host and [core] execution_api_server_url so that every machine does"
        )
    return None
