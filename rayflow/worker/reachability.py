"""Making sure, when a node is first used, that it reaches what its tasks will need."""

import socket
from urllib.parse import urlsplit

from rayflow.model.protocol.cluster import NodeConfig
from rayflow.storage.files import Storage
from rayflow.worker.folders import NodeFolder

CONNECT_SECONDS = 5


def what_is_unreachable(config: NodeConfig, node: NodeFolder) -> str | None:
    if not config.is_remote or node.checked.exists():
        return None
    try:
        is_shared, reason = (
            Storage(config.storage_url).exists(config.storage_marker),
            "it is not the one that the scheduler sees",
        )
    except Exception as error:  # Each kind of storage has errors of its own.
        is_shared, reason = False, f"{type(error).__name__}: {error}"
    if not is_shared:
        return f"it cannot use the storage {config.storage_url} ({reason}). Every machine must reach [core] storage"
    api = urlsplit(config.api_url)
    try:
        socket.create_connection(
            (api.hostname, api.port or {"https": 443}.get(api.scheme, 80)), CONNECT_SECONDS
        ).close()
    except OSError as error:
        return (
            f"it cannot reach the API server at {config.api_url} ({error}). "
            "Set [api] host and [core] execution_api_server_url so that every machine does"
        )
    node.checked.touch()
    return None
