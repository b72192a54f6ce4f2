"""A git repository as a series of checkouts, fetched in the background."""

import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rayflow.bundles.configured import Origin
from rayflow.model.errors import RayflowError
from rayflow.model.masking import Masker
from rayflow.operations.lookups import missing
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.processor.sources.git_command import GitError, run_git
from rayflow.processor.sources.git_remote import Remote, remote_for
from rayflow.settings import project_folders, without_credentials

GIT_SECONDS = 300
RETRY_SECONDS = 10
TRACKED = "refs/rayflow/tracked"
# Or its housekeeping would go on as a daemon, and hold locks that the next fetch needs.
IN_THE_FOREGROUND = ("-c", "gc.autoDetach=false", "-c", "maintenance.autoDetach=false")
TRUST_VARIABLES = {"SSL_CERT_FILE": "GIT_SSL_CAINFO", "SSL_CERT_DIR": "GIT_SSL_CAPATH"}


class GitMirror:
    def __init__(self, origin: Origin, place: Path, secrets_store: SecretsStore, on_change: Callable[[], None]) -> None:
        self._origin, self._place, self._secrets_store, self._on_change = origin, place, secrets_store, on_change
        self._git_dir = place / "git"
        self._checkouts: list[Path] = []
        self._closed = threading.Event()
        self._masker = Masker()
        self.read_error: str | None = None
        threading.Thread(target=self._run, name="git", daemon=True).start()

    def latest(self) -> tuple[str, dict[str, Path]] | None:
        """Return the latest commit and its folders, once there is one."""
        checkouts = self._checkouts
        return (checkouts[-1].name, self._folders_in(checkouts[-1])) if checkouts else None

    def close(self) -> None:
        self._closed.set()

    def _folders_in(self, checkout: Path) -> dict[str, Path]:
        dags = checkout / (self._origin.subdir or ("dags" if (checkout / "dags").is_dir() else ""))
        return {"dags": dags} if dags == checkout else project_folders(dags)

    def _run(self) -> None:
        # In a container, a killed processor's successor has the same pid and so the same folder.
        shutil.rmtree(self._place, ignore_errors=True)
        while not self._closed.is_set():
            try:
                self._refresh()
                self.read_error = None
            except Exception as error:  # Whatever it is, people must see it, and the next try may work.
                self.read_error = self._masker.mask(f"Cannot fetch {self._origin.tracking_ref}: {error}")
                if isinstance(error, GitError):
                    # It is only a cache, and to start afresh mends whatever git has left in it.
                    shutil.rmtree(self._git_dir, ignore_errors=True)
            self._on_change()
            self._closed.wait(
                min(self._origin.refresh_interval, RETRY_SECONDS) if self.read_error else self._origin.refresh_interval
            )

    def _refresh(self) -> None:
        self._fetch()
        checkout = self._place / self._git("rev-parse", f"{TRACKED}^{{commit}}")
        if checkout in self._checkouts[-1:]:
            return
        shutil.rmtree(checkout, ignore_errors=True)
        checkout.mkdir()
        (self._git_dir / "index").unlink(missing_ok=True)
        self._git(f"--work-tree={checkout}", "read-tree", "--reset", "-u", checkout.name)
        links = (path for path in checkout.rglob("*") if path.is_symlink())
        if stray := next((link for link in links if not Path(os.path.realpath(link)).is_relative_to(checkout)), None):
            raise RayflowError(f"the link {stray.relative_to(checkout)} leaves the repository")
        if not self._folders_in(checkout)["dags"].is_dir():
            raise RayflowError(f"it has no folder {self._origin.subdir}")
        # The one before stays, since a snapshot may be being taken of it.
        self._checkouts = [*self._checkouts[-1:], checkout]
        for old in set(self._place.iterdir()) - {*self._checkouts, self._git_dir}:
            shutil.rmtree(old, ignore_errors=True)

    def _fetch(self) -> None:
        remote = self._remote()
        self._place.mkdir(parents=True, exist_ok=True)
        self._git("init", "--quiet", "--bare")
        # By keeping a ref, it can tell the server what it has already.
        fetch = (
            "fetch",
            "--quiet",
            "--depth=1",
            "--no-tags",
            "--",
            remote.url,
            f"+{self._origin.tracking_ref}:{TRACKED}",
        )
        self._git(*IN_THE_FOREGROUND, *remote.options, *fetch, **remote.variables, **self._trust(remote.url))

    def _remote(self) -> Remote:
        url, login, password = self._origin.repo_url or "", None, None
        if conn_id := self._origin.git_conn_id:
            found = self._secrets_store.get_connection(conn_id) or missing("connection", conn_id)
            url, login, password = url or found.host or "", found.login, found.password
        remote = remote_for(url, login, password)
        self._masker.add(remote.secret)
        return remote

    def _trust(self, url: str) -> dict[str, str]:
        """Pass on OpenSSL's variables, which most builds of git ignore, unless git has been told otherwise."""
        given = {gits: os.environ[name] for name, gits in TRUST_VARIABLES.items() if os.environ.get(name)}
        if not (given and url.startswith("https://")) or any(map(os.environ.get, TRUST_VARIABLES.values())):
            return {}
        with suppress(GitError):  # It has no setting for this URL.
            if "http.sslca" in self._git("config", "--get-urlmatch", "http", url):
                return {}
        return given

    def _git(self, *arguments: str, **variables: str) -> str:
        environment = without_credentials(os.environ) | {"GIT_TERMINAL_PROMPT": "0"} | variables
        return run_git([f"--git-dir={self._git_dir}", *arguments], environment, GIT_SECONDS, self._closed)
