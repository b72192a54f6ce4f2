"""The API server's process."""

import ctypes
import fcntl
import gc
import logging
import resource
import signal
import sys
from contextlib import suppress

import uvicorn
from fastapi import Depends, FastAPI

from rayflow.executors.daemons import API_SERVERS
from rayflow.model.access import ADMIN
from rayflow.model.protocol.ports import listen_for_api
from rayflow.operations.auth.accounts import ensure_admin
from rayflow.operations.transactions import open_database
from rayflow.server.api import ROUTE_MODULES, prometheus
from rayflow.server.app import create_app
from rayflow.server.auth import login
from rayflow.server.auth.permissions import authorize
from rayflow.server.execution_api import routes as execution_api
from rayflow.server.middleware import READ_SECONDS
from rayflow.server.proxy import ProxyMiddleware, check_prefix
from rayflow.server.services import Services
from rayflow.server.transport.flow_control import MOST_OPEN
from rayflow.server.transport.http_protocol import BoundedProtocol
from rayflow.server.ui.pages_app import add_pages
from rayflow.settings import Settings

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75
# Requests that wait for a run would otherwise hold up a stop for as long as the run takes.
SHUTDOWN_SECONDS = 1
# A light request waits this long for each busy thread, after each of its many waits for the database.
SWITCH_SECONDS = 0.0005
M_MMAP_THRESHOLD = -3


def main(settings: Settings) -> None:
    # Uvicorn raises the signal again once it has shut down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    check_prefix(settings.api.prefix)
    database = open_database(settings)
    database.limit_reads(READ_SECONDS)
    listener = listen_for_api(settings.api.host, settings.api.port)
    ensure_admin(database, settings)
    config = uvicorn.Config(
        whole_app(Services(settings, database)),
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        http=BoundedProtocol,
        ws="none",
        backlog=MOST_OPEN,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    source = "[api] admin_password" if settings.api.admin_password else settings.admin_password_file
    log.info("Serving %s. The password of %s is in %s", settings.api_url, ADMIN, source)
    if settings.api.host in ("0.0.0.0", "::") and not settings.api.origin:
        log.warning("Links in alerts lead to %s. Set [api] base_url to where people reach it.", settings.public_url)
    gc.freeze()
    _return_large_blocks()
    sys.setswitchinterval(SWITCH_SECONDS)
    # Each open request is a file, and the usual limit is below the number that the server admits.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    settings.run_folder.mkdir(exist_ok=True)
    with (settings.run_folder / API_SERVERS).open("a") as mark:
        fcntl.flock(mark, fcntl.LOCK_SH)
        uvicorn.Server(config).run([listener])


def _return_large_blocks() -> None:
    """Have glibc return large freed blocks at once. By itself, it keeps blocks of up to 32 MiB for each thread."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 1 << 20)


def whole_app(services: Services) -> FastAPI:
    app = create_app(services, ROUTE_MODULES, execution_api.router)
    app.include_router(prometheus.router, dependencies=[Depends(authorize)])
    app.include_router(login.router)
    prefix = services.settings.api.prefix
    app.add_middleware(ProxyMiddleware, prefix=prefix)
    if prefix:
        app.servers = [{"url": prefix}]
    return add_pages(app)
