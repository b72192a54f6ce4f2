"""The homes of the latest runs of `rayflow run`, which are kept so that those can be resumed."""

import hashlib
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from rayflow.executors.daemons import is_held, try_lock
from rayflow.model.errors import ConflictError, InvalidError, NotFoundError
from rayflow.settings import Settings
from rayflow.settings.sources import KEY_FILE
from rayflow.store.db.database import Database
from rayflow.store.runs import resume

KEPT_FOR_A_FILE, KEPT_IN_ALL = 3, 12
DATABASE, STORAGE = "rayflow.db", "storage"
# The first is locked while the run goes on. The second has its DAG's id and its own, once it exists.
LOCK, NAMES = "lock", "names"


class KeptRun(NamedTuple):
    home: Path
    dag_id: str
    run_id: str


class KeptRuns:
    """The kept runs of one DAG file."""

    def __init__(self, settings: Settings, file: Path) -> None:
        self._real_home, self._file = settings.home, file
        self._folder = settings.home / "local-runs"
        self._ending = f"-{hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:16]}"

    def find(self, run_id: str, dag_id: str | None) -> KeptRun:
        """Return the run to resume. An empty id stands for the newest."""
        runs = [KeptRun(home, *names) for home in self._homes(self._ending) if (names := _names_in(home))]
        if run_id:
            found = next((one for one in runs if one.run_id == run_id), None)
        else:
            found = next((one for one in runs if dag_id in (None, one.dag_id)), None)
        if found is None:
            wanted = f"run {run_id!r}" if run_id else f"run of the DAG {dag_id!r}" if dag_id else "run"
            others = f"The kept ones are {', '.join(one.run_id for one in runs)}" if runs else "Run it without --resume"
            raise NotFoundError(f"There is no {wanted} of {self._file.name} to resume. {others}.")
        if dag_id not in (None, found.dag_id):
            raise InvalidError(f"The run {run_id!r} is of the DAG {found.dag_id!r}, so {dag_id!r} cannot resume it")
        if is_held(found.home / LOCK):
            raise ConflictError(
                f"The run {found.run_id!r} is still running. Wait for it or stop it, and then resume it."
            )
        return found

    @contextmanager
    def new_home(self, earlier: KeptRun | None) -> Iterator[Path]:
        """Make the home of a run, with the history of the one that it resumes. At the end only its history is left."""
        self._real_home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        (home := self._folder / f"{time.time_ns():020}{self._ending}").mkdir()
        with (home / LOCK).open("a") as lock:
            try_lock(lock)
            try:
                with suppress(FileNotFoundError):
                    shutil.copy(self._real_home / "rayflow.toml", home)
                _copy_keys([self._real_home, *([earlier.home] if earlier else [])], home)
                if earlier:
                    _copy_history(earlier.home, home)
                yield home
            finally:
                _tidy(home)
                self._remove_old()

    def _homes(self, ending: str = "") -> list[Path]:
        """Return homes, the newest first."""
        return sorted(self._folder.glob(f"[0-9]*{ending}"), reverse=True)

    def _remove_old(self) -> None:
        for home in {*self._homes(self._ending)[KEPT_FOR_A_FILE:], *self._homes()[KEPT_IN_ALL:]}:
            if not is_held(home / LOCK):
                shutil.rmtree(home, ignore_errors=True)


def note_run(home: Path, dag_id: str, run_id: str) -> None:
    (home / NAMES).write_text(f"{dag_id}\n{run_id}")


def _names_in(home: Path) -> list[str]:
    try:
        return (home / NAMES).read_text().splitlines()
    except FileNotFoundError:
        return []


def _copy_keys(sources: list[Path], home: Path) -> None:
    """Give a home the Fernet keys of others. An earlier run may have generated one of its own."""
    files = (source / KEY_FILE for source in sources)
    if keys := dict.fromkeys(key.strip() for file in files if file.exists() for key in file.read_text().split(",")):
        (home / KEY_FILE).touch(mode=0o600)
        (home / KEY_FILE).write_text(",".join(keys))


def _copy_history(source: Path, home: Path) -> None:
    with closing(sqlite3.connect(source / DATABASE)) as old, closing(sqlite3.connect(home / DATABASE)) as new:
        old.backup(new)
    if (source / STORAGE).is_dir():
        shutil.copytree(source / STORAGE, home / STORAGE, copy_function=_link_or_copy)
    with closing(Database(f"sqlite:///{home / DATABASE}")) as database:
        database.migrate()
        with database.write() as conn:
            resume.make_copy_its_own(conn, datetime.now(UTC))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _tidy(home: Path) -> None:
    """Remove what only a running installation needs, and all of a home that never had a run."""
    if not _names_in(home):
        shutil.rmtree(home, ignore_errors=True)
        return
    for entry in home.iterdir():
        if entry.name.startswith(DATABASE) or entry.name in (STORAGE, KEY_FILE, LOCK, NAMES):
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            entry.unlink(missing_ok=True)
