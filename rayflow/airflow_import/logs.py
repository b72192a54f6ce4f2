"""Copying the logs of imported tries from Airflow's folder. It follows the import's commit, and can be repeated."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from rayflow.airflow_import.report import Finding, Progress, Report
from rayflow.model.errors import InvalidError
from rayflow.storage.files import Storage
from rayflow.storage.logs import write_whole
from rayflow.store import imports
from rayflow.store.db.database import Database
from rayflow.store.db.paging import Record
from rayflow.worker.reporting.output import LARGEST_INLINE

RUNS_AT_ONCE = 200
LONGEST_LINE = 1 << 20
# Airflow 3 repeats these on every line.
_UNSHOWN = {"dag_id", "task_id", "run_id", "map_index", "try_number", "ti_id", "logger", "filename", "lineno", "chan"}


def checked_folder(folder: Path) -> Path:
    try:
        os.scandir(folder).close()
    except OSError as error:
        raise InvalidError(f"Cannot read Airflow's logs in {folder}: {error.strerror}") from None
    return folder.resolve()


class LogCopier:
    def __init__(self, folder: Path, templates: Iterable[str], storage: Storage, report: Report) -> None:
        """`templates` are those by which Airflow has ever named its logs, the latest first."""
        self._folder, self._storage, self._report = folder, storage, report
        self._namers = [namer for template in templates if (namer := _namer(template))]

    def copy_all(self, database: Database, progress: Progress) -> None:
        taken, looked_for = self._report.taken, 0
        for attempts in imports.attempts_without_logs(database, RUNS_AT_ONCE):
            texts = self._storage.each(self._copy, attempts)
            logs = {attempt.id: text for attempt, text in zip(attempts, texts, strict=True) if text != ""}
            with database.write() as conn:
                imports.set_logs(conn, logs)
            taken["log"] += len(logs)
            looked_for += len(attempts)
            progress(f"Logs: found {taken['log']:,} of {looked_for:,}", False)
        progress(f"Logs: found {taken['log']:,} of {looked_for:,}", True)
        if missing := looked_for - taken["log"]:
            self._report.note(Finding.NO_LOGS, f"{missing:,} of {looked_for:,}, in {self._folder}")

    def _copy(self, attempt: Record) -> str | None:
        """Return a short log's text, which is empty if there is none. A long one goes to storage, and gives None."""
        files = self._files_of(attempt)
        try:
            if sum(file.stat().st_size for file in files) <= 4 * LARGEST_INLINE:
                text = b"".join(_lines(files))
                if len(text) <= LARGEST_INLINE:
                    return text.decode(errors="replace").replace("\0", "\\0")
            for file in files:
                file.open("rb").close()
        except OSError as error:
            self._report.note(Finding.UNREADABLE, f"the log {error.filename} ({error.strerror})")
            return ""
        write_whole(self._storage, attempt.id, lambda: _lines(files))
        return None

    def _files_of(self, attempt: Record) -> list[Path]:
        """Return a try's own log, and then those of the triggers that it deferred to."""
        for namer in self._namers:
            with suppress(TemplateError, LookupError, ValueError, TypeError, AttributeError, OSError):
                path = Path(os.path.normpath(self._folder / namer(_context(attempt))))
                if path.is_relative_to(self._folder) and path.is_file():
                    return [path, *sorted(one for one in path.parent.iterdir() if one.name.startswith(f"{path.name}."))]
        return []


def _namer(template: str) -> Callable[[dict[str, Any]], str] | None:
    if "{{" not in template:
        return lambda names: template.format(**names | dict.fromkeys(("execution_date", "logical_date"), names["ts"]))
    with suppress(TemplateError):
        return SandboxedEnvironment(undefined=StrictUndefined).from_string(template).render
    return None


def _context(attempt: Record) -> dict[str, Any]:
    date = attempt.logical_date or attempt.run_after
    own = {name: getattr(attempt, name) for name in ("dag_id", "task_id", "run_id", "map_index", "try_number")}
    own |= {"execution_date": date, "logical_date": date}
    texts = {
        "ts": date.isoformat(),
        "ds": f"{date:%F}",
        "ds_nodash": f"{date:%Y%m%d}",
        "ts_nodash": f"{date:%Y%m%dT%H%M%S}",
    }
    return own | texts | dict.fromkeys(("ti", "task_instance"), SimpleNamespace(**own))


def _lines(files: Iterable[Path]) -> Iterator[bytes]:
    for file in files:
        with file.open("rb") as stream:
            while line := stream.readline(LONGEST_LINE):
                yield _as_text(line) if line.startswith(b'{"') else line


def _as_text(line: bytes) -> bytes:
    """Turn a line of Airflow 3's JSON into the text that people read. Any other stays as it is."""
    try:
        record = json.loads(line)
        head = f"[{record.pop('timestamp')}] {record.pop('level', 'info').upper()} - {record.pop('event')}"
        traceback = [text for error in reversed(record.pop("error_detail", None) or ()) for text in _traceback(error)]
        details = (f"{name}={value}" for name, value in record.items() if name not in _UNSHOWN)
        return "\n".join([" ".join([head, *details]), *traceback, ""]).encode(errors="replace")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return line


def _traceback(error: dict[str, Any]) -> Iterator[str]:
    yield "Traceback (most recent call last):"
    yield from (f'  File "{one["filename"]}", line {one["lineno"]}, in {one["name"]}' for one in error["frames"])
    yield f"{error['exc_type']}: {error['exc_value']}"
