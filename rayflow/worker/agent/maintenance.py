"""What a node agent does unasked. Each job has a thread, so that none holds up another, or an answer."""

import logging
import threading
import time
from collections.abc import Callable

from rayflow.model.protocol.cluster import NodeConfig
from rayflow.storage.files import Storage
from rayflow.worker.agent.log_shipping import SHIPPING_SECONDS, LogShipper
from rayflow.worker.agent.memory.guard import MemoryGuard
from rayflow.worker.agent.memory.limits import NodeMemory
from rayflow.worker.folders import NodeFolder
from rayflow.worker.reporting.output import trim_outputs
from rayflow.worker.trash import empty_trash_of

log = logging.getLogger(__name__)

RETRY_SECONDS = EMPTYING_SECONDS = 1
TRIMMING_SECONDS = 0.1


def start_maintenance(config: NodeConfig, node: NodeFolder) -> None:
    guard = MemoryGuard(node, NodeMemory())
    repeat("guard the node's memory", lambda: time.sleep(guard.tick()))
    repeat("ship logs", LogShipper(node, Storage(config.storage_url)).ship, SHIPPING_SECONDS)
    repeat("trim the output of attempts", lambda: trim_outputs(node), TRIMMING_SECONDS)
    repeat("remove the files of ended workers", lambda: empty_trash_of(node), EMPTYING_SECONDS)


def repeat(job: str, step: Callable[[], object], pause: float = 0) -> None:
    """Repeat a step on a thread of its own, which outlasts failures such as Ray's head being down for a while."""

    def keep_going() -> None:
        while True:
            try:
                step()
                time.sleep(pause)
            except Exception:
                log.exception("Cannot %s", job)
                time.sleep(RETRY_SECONDS)

    threading.Thread(target=keep_going, name=job, daemon=True).start()
