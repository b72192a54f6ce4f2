"""Keeping PyTorch's rendezvous on loopback. By itself it listens on every interface, whatever MASTER_ADDR says."""

import sys
from contextlib import suppress
from typing import Any

from rayflow.model.protocol.ports import LOOPBACK, listen_on
from rayflow.worker.messages import Hook

HOOK = Hook("torch.distributed.rendezvous", f"{__name__}:keep_on_loopback", b"")


def keep_on_loopback(*_: object) -> None:
    rendezvous: Any = sys.modules[HOOK.library]
    make_store = rendezvous.TCPStore

    def make_private_store(*args: Any, **options: Any) -> Any:
        host, port = (*args, None, None)[:2]
        host, port = options.get("host_name", host), options.get("port", port)
        is_master = args[3] if len(args) > 3 else options.get("is_master")
        if is_master and port and host in (LOOPBACK, "localhost"):
            with suppress(OSError):  # An earlier store of this process has the port, and serves this one too.
                options["master_listen_fd"] = listen_on(LOOPBACK, port).detach()
        return make_store(*args, **options)

    rendezvous.TCPStore = make_private_store
