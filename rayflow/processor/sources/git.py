"""A git repository as a series of checkouts, fetched in the background."""

import os
import shutil
import subprocess
import threading
from base64 import b64encode
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rayflow.bundles.configured import Origin
from rayflow.model.errors import RayflowError
from rayflow.model.masking import Masker
from rayflow.operations.lookups import missing
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.settings import project_folders

GIT_SECONDS = 300
RETRY_SECONDS = 10


class GitMirror:
    def __init__(self, origin: Origin, place: Path, secrets_store: SecretsStore, on_change: Callable[[], None]) -> None:
        self._origin, self._place, self._secrets_store, self._on_change = origin, place, secrets_store, on_change
        self._checkouts: list[Path] = []
        self._closed = threading.Event()
        self._masker = Masker()
        self.read_error: str | None = None
        threading.Thread(target=self._run, name="git", daemon=True).start()

    def folders(self) -> dict[str, Path] | None:
        """Return the folders of the latest commit, once there is one."""
        return self._folders_in(self._checkouts[-1]) if self._checkouts else None

    def close(self) -> None:
        self._closed.set()

    def _folders_in(self, checkout: Path) -> dict[str, Path]:
        dags = checkout / (self._origin.subdir or ("dags" if (checkout / "dags").is_dir() else ""))
        return {"dags": dags} if dags == checkout else project_folders(dags)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._refresh()
                self.read_error = None
            except Exception as error:  # Whatever it is, people must see it, and the next try may work.
                self.read_error = self._masker.mask(f"Cannot fetch {self._origin.tracking_ref}: {error}")
            self._on_change()
            self._closed.wait(
                min(self._origin.refresh_interval, RETRY_SECONDS) if self.read_error else self._origin.refresh_interval
            )

    def _refresh(self) -> None:
        url, environment = self._remote()
        self._place.mkdir(parents=True, exist_ok=True)
        self._git("init", "--quiet", "--bare")
        self._git("fetch", "--quiet", "--depth=1", "--", url, self._origin.tracking_ref, **environment)
        checkout = self._place / self._git("rev-parse", "FETCH_HEAD^{commit}")
        if checkout in self._checkouts[-1:]:
            return
        shutil.rmtree(checkout, ignore_errors=True)
        checkout.mkdir()
        (self._place / "git" / "index").unlink(missing_ok=True)
        self._git(f"--work-tree={checkout}", "read-tree", "--reset", "-u", checkout.name)
        links = (path for path in checkout.rglob("*") if path.is_symlink())
        if stray := next((link for link in links if not Path(os.path.realpath(link)).is_relative_to(checkout)), None):
            raise RayflowError(f"the link {stray.relative_to(checkout)} leaves the repository")
        if not self._folders_in(checkout)["dags"].is_dir():
            raise RayflowError(f"it has no folder {self._origin.subdir}")
        # The one before stays, since a snapshot may be being taken of it.
        self._checkouts = [*self._checkouts[-1:], checkout]
        for old in set(self._place.iterdir()) - {*self._checkouts, self._place / "git"}:
            shutil.rmtree(old, ignore_errors=True)

    def _remote(self) -> tuple[str, dict[str, str]]:
        """Return the URL to fetch, and its credentials as variables, since anyone can read a command line."""
        url, login, password = self._origin.repo_url or "", None, None
        if conn_id := self._origin.git_conn_id:
            found = self._secrets_store.get_connection(conn_id) or missing("connection", conn_id)
            url, login, password = url or found.host or "", found.login, found.password
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.username:
            login, password = unquote(parts.username), unquote(parts.password or "")
            url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        if password is None:
            return url, {}
        self._masker.add(password)
        header = "Authorization: Basic " + b64encode(f"{login or 'git'}:{password}".encode()).decode()
        return url, {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "http.extraHeader", "GIT_CONFIG_VALUE_0": header}

    def _git(self, *arguments: str, **environment: str) -> str:
        done = subprocess.run(
            ["git", f"--git-dir={self._place / 'git'}", *arguments],
            env={**os.environ, "GIT_TERMINAL_PROMPT": "0", **environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=GIT_SECONDS,
        )
        if done.returncode:
            raise RayflowError(done.stderr.strip())
        return done.stdout.strip()
