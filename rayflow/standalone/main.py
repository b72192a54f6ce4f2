"""`rayflow standalone`."""

import os
import shutil
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

from rayflow.operations.auth.accounts import ensure_admin
from rayflow.settings import Settings, raw_settings
from rayflow.standalone.supervisor import Supervisor

CHECK_SECONDS = 0.2


def main(settings: Settings) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    if not Path(settings.core.dags_folder).exists() and "dags_folder" not in raw_settings().get("core", {}):
        os.environ["RAYFLOW__CORE__DAGS_FOLDER"] = str(_copy_examples(settings))
    with suppress(KeyboardInterrupt), Supervisor(os.environ) as supervisor:
        password = ensure_admin(supervisor.database, supervisor.settings)
        is_announced = False
        while True:
            supervisor.keep_running()
            if not is_announced and (is_announced := _is_up(supervisor)):
                print(_announcement(supervisor, password), flush=True)
            time.sleep(CHECK_SECONDS)


def _copy_examples(settings: Settings) -> Path:
    """Copy the example DAGs into the home, so that a newcomer can edit them and add to them."""
    folder, package = settings.home / "dags", Path(__file__).parents[1]
    if not folder.exists():
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_checkout = not (package / "example_dags").exists()
        examples = package.parent / "dags" if is_checkout else package / "example_dags"
        shutil.copytree(examples, folder, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def _is_up(supervisor: Supervisor) -> bool:
    if supervisor.cluster and not supervisor.cluster.addresses_file.exists():
        return False
    with suppress(OSError), socket.create_connection((supervisor.settings.api.host, supervisor.settings.api.port), 1):
        return True
    return False


def _announcement(supervisor: Supervisor, password: str) -> str:
    settings, cluster = supervisor.settings, supervisor.cluster
    shown_password = "the password that you set" if settings.api.admin_password else password
    url = settings.public_url
    lines = {"Web UI": url, "Login": f"admin / {shown_password}", "API": f"{url}/api/v2"}
    if settings.api.origin:
        lines["Listening on"] = settings.api_url
    if cluster and (dashboard := cluster.addresses().dashboard):
        lines["Ray dashboard"] = f"{dashboard} (its token is in {cluster.token_file})"
    lines |= {
        "Executor": settings.core.executor,
        "DAG folder": str(Path(settings.core.dags_folder).absolute()),
        "Database": str(supervisor.database.engine.url),
    }
    return "\n".join(["Rayflow is running. Ctrl-C stops it.", *(f"  {k + ':':15}{v}" for k, v in lines.items())])
