"""The private Ray cluster that Rayflow starts when it is given no address. This module does not import Ray."""

import hashlib
import os
import secrets
import shutil

import msgspec
from msgspec import Struct

from rayflow.executors.daemons import Daemon
from rayflow.settings import Settings
from rayflow.worker.folders import make_private, scratch_folder


class Addresses(Struct):
    gcs: str
    dashboard: str | None


def prepare_environment(settings: Settings) -> None:
    """Set the variables that Ray reads when it is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Otherwise, under `uv run`, Ray would upload the working folder and start every worker through uv.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    if settings.ray.address is None:
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.pop("RAY_AUTH_TOKEN", None)
        # Despite its name, this is what keeps every listener on loopback.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(PrivateCluster(settings).token_file)


class PrivateCluster:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.daemon = Daemon(settings, "ray")
        self.token_file = settings.home / "ray-token"
        self.addresses_file = settings.run_folder / "ray.json"
        self.folder = scratch_folder("ray-" + hashlib.sha256(bytes(settings.home)).hexdigest()[:8])

    def start(self) -> None:
        """Start it unless it is running, without waiting."""
        prepare_environment(self._settings)
        self.daemon.start("rayflow.executors.ray.head", prepare=self._prepare)

    def addresses(self) -> Addresses:
        """The cluster's addresses, once it is up."""
        self.daemon.wait_until(self.addresses_file.exists)
        return msgspec.json.decode(self.addresses_file.read_bytes(), type=Addresses)

    def stop(self) -> None:
        self.daemon.stop()
        self._clear()

    def _prepare(self) -> None:
        self.daemon.kill_descendants()
        self._clear()
        make_private(self.folder)
        if not self.token_file.exists():
            self.token_file.touch(mode=0o600)
            self.token_file.write_text(secrets.token_hex(32))

    def _clear(self) -> None:
        self.addresses_file.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
