"""Opening a TCP port on an address of either family."""

import errno
import os
import socket

from rayflow.model.errors import RayflowError

LOOPBACK = "127.0.0.1"
# For ranks that are all on one machine.
LOOPBACK_INTERFACES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def listen_on(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def reserve_port() -> socket.socket:
    """Keep a port free on every address, without listening on it."""
    reserved = socket.socket()
    reserved.bind(("", 0))
    return reserved


def listen_for_api(host: str, port: int) -> socket.socket:
    try:
        return listen_on(host, port)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        is_taken = error.errno in (errno.EADDRINUSE, errno.EACCES)
        advice = "RAYFLOW__API__PORT to a free port" if is_taken else "RAYFLOW__API__HOST to an address of this machine"
        raise RayflowError(f"Cannot listen on {host}:{port}: {reason}. Set {advice}.") from None
