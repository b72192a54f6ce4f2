"""The latest result of each file's parse, and saving those that the database does not have yet."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import takewhile
from textwrap import shorten

from rayflow.model.bundles import file_key
from rayflow.model.dag_spec import DagSpec
from rayflow.processor.parsing.parse import Change, Reads, Result
from rayflow.processor.recorder import Recorder
from rayflow.processor.sources.bundles import Revision
from rayflow.store.coordination import heartbeats
from rayflow.store.db.database import Database
from rayflow.store.definitions import commits, dag_files

log = logging.getLogger(__name__)

WHOLE_BUNDLE = "."
# So that a transaction holds its locks briefly, and other files are saved between the parts of a large one.
DAGS_AT_ONCE = 50


@dataclass(frozen=True)
class _Parsed:
    reads: Reads
    answers: bytes


@dataclass(frozen=True)
class _Saving:
    """A result on its way into the database."""

    result: Result
    # Whether it came from the same code and variables as the result before.
    same_inputs: bool
    left: Sequence[DagSpec]
    # The DAG ids so far that another file holds, each with that file.
    clashes: Mapping[str, str] = field(default_factory=dict)
    is_retry: bool = False
    # An old version runs with its file's snapshot, so it must not come back before that has been saved. None by then.
    to_revive: Sequence[DagSpec] | None = ()

    def again(self) -> "_Saving":
        left = [spec for spec in self.result.dags if spec.header.dag_id in self.clashes]
        return _Saving(self.result, True, left, is_retry=True, to_revive=None)


class ParseResults:
    def __init__(self, database: Database, bundle: str, *, paused_at_creation: bool, team: str | None = None) -> None:
        self._bundle, self._team = bundle, team
        # Why the bundle cannot be read. Its DAGs stay as they were.
        self.read_error: str | None = None
        self._saved_read_error: str | None = None
        # It may have no DAGs at all, since its team does not exist.
        self.is_refused = False
        self._database = database
        self._paused_at_creation = paused_at_creation
        self.revision: Revision | None = None
        self._saved_revision: Revision | None = None
        # Files whose last result holds for the current revision.
        self._settled: dict[str, _Parsed] = {}
        self._errors: dict[str, str] = {}
        self._unsaved: dict[str, _Saving] = {}
        # Results with a DAG id that another file holds. They are tried again whenever another has been saved.
        self._clashing: dict[str, _Saving] = {}

    @property
    def has_unsaved(self) -> bool:
        is_new = self.revision is not self._saved_revision or self.read_error != self._saved_read_error
        return bool(self._unsaved) or is_new

    def is_saving_in_parts(self, file: str) -> bool:
        return file in self._unsaved and len(self._unsaved[file].result.dags) > DAGS_AT_ONCE

    @property
    def is_behind(self) -> bool:
        """Whether more is waiting than one save takes."""
        return sum(len(saving.left) for saving in self._unsaved.values()) > DAGS_AT_ONCE

    def _keys(self, files: Iterable[str]) -> list[str]:
        return [file_key(self._bundle, file) for file in files]

    def advance(self, revision: Revision, change: Change) -> set[str]:
        """Move to a new revision. Return the files whose last result no longer holds, and those that are new."""
        before = self.revision.dag_files if self.revision else frozenset()
        outdated = {file for file, parsed in self._settled.items() if parsed.reads.affected_by(change)}
        for file in outdated | (before - revision.dag_files):
            for table in (self._settled, self._unsaved, self._clashing):
                table.pop(file, None)
        self._errors = {f: e for f, e in self._errors.items() if f in revision.dag_files or f in revision.problems}
        for file, problem in revision.problems.items():
            self._note_error(file, problem)
        self.revision = revision
        return outdated | (revision.dag_files - before)

    def add(self, file: str, result: Result, reads: Reads) -> None:
        previous = self._settled.get(file)
        same_inputs = previous is not None and previous.answers == result.answers
        if file in self._unsaved:
            same_inputs = same_inputs and self._unsaved[file].same_inputs
        self._settled[file] = _Parsed(reads, result.answers)
        self._unsaved[file] = _Saving(result, same_inputs, result.dags)
        self._clashing.pop(file, None)
        self._note_error(file, result.error)

    def save(self) -> None:
        """Write what is new, as far as fits one short transaction. If that fails, nothing is forgotten."""
        revision, now, read_error = self.revision, datetime.now(UTC), self.read_error
        whole = file_key(self._bundle, WHOLE_BUNDLE)
        with self._database.write() as conn:
            heartbeats.beat(conn, "dag_processor", now)
            if self.is_refused:
                dag_files.keep_only_files(conn, self._bundle, [whole])
            if read_error:
                dag_files.record_file(conn, whole, "", read_error, (), now)
            elif self._saved_read_error:
                dag_files.remove_files(conn, [whole])
            if not (revision and self.has_unsaved):
                self._saved_read_error = read_error
                return
            recorder = Recorder(
                conn, revision.snapshot.id, now, self._paused_at_creation, self._errors, self._bundle, team=self._team
            )
            unsaved, clashing = dict(self._unsaved), dict(self._clashing)
            if is_new := revision is not self._saved_revision:
                if revision.commit:
                    commits.record(conn, revision.snapshot.id, revision.commit, now)
                files = [*revision.dag_files, *revision.problems]
                if read_error:
                    files.append(WHOLE_BUNDLE)
                dag_files.keep_only_files(conn, self._bundle, self._keys(files))
                unsettled = self._keys((revision.dag_files - self._settled.keys()) | unsaved.keys())
                dag_files.move_to_snapshot(conn, self._bundle, revision.snapshot.id, but=unsettled)
                for file, problem in revision.problems.items():
                    recorder.record(file, Result([], problem), same_inputs=False)
            ended = _save_some(recorder, unsaved, clashing)
            # Any of those may have given up an id that another wanted.
            if is_new or not all(saving.is_retry for saving in ended):
                retries = {file: clashing.pop(file).again() for file in list(clashing)}
                _save_some(recorder, retries, clashing)
                unsaved |= retries
        self._saved_revision, self._unsaved, self._clashing = revision, unsaved, clashing
        self._saved_read_error = read_error

    def _note_error(self, file: str, error: str | None) -> None:
        previous = self._errors.pop(file, None)
        if error:
            self._errors[file] = error
            if error != previous:
                log.warning("Import error in %s: %s", file, _without_frames(error))


def _save_some(recorder: Recorder, unsaved: dict[str, _Saving], clashing: dict[str, _Saving]) -> list[_Saving]:
    """Small files go first. Return those that are now saved whole, which leave `unsaved`."""
    room, ended = DAGS_AT_ONCE, []
    for file in sorted(unsaved, key=lambda file: len(unsaved[file].left) > DAGS_AT_ONCE):
        saving = unsaved[file]
        if room <= 0:
            break
        specs, left = saving.left[:DAGS_AT_ONCE], saving.left[DAGS_AT_ONCE:]
        room -= max(len(specs), 1)
        if left and len(saving.left) == len(saving.result.dags):
            dag_files.begin_file(recorder.conn, file_key(recorder.bundle, file), recorder.snapshot_id, recorder.now)
        to_revive = list(saving.to_revive) if left and saving.to_revive is not None else None
        clashes = recorder.register(file, saving.result, specs, same_inputs=saving.same_inputs, to_revive=to_revive)
        saving = unsaved[file] = replace(
            saving, left=left, clashes={**saving.clashes, **clashes}, to_revive=to_revive or saving.to_revive
        )
        if left:
            continue
        recorder.conclude(file, saving.result, saving.clashes)
        if saving.to_revive:
            unsaved[file] = replace(saving, left=saving.to_revive, to_revive=None)
            continue
        ended.append(unsaved.pop(file))
        if saving.clashes:
            clashing[file] = saving
    return ended


def _without_frames(traceback: str) -> str:
    """The message and its notes, which may be several lines."""
    last_first = takewhile(lambda line: not line.startswith("  "), reversed(traceback.strip().splitlines()))
    return shorten(" ".join(reversed(list(last_first))) or traceback, 500)
