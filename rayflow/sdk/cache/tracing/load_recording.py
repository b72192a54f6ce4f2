"""Recording what a DAG file and the modules that it imports read as they load, and in which statements."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

from rayflow.sdk import code_analysis
from rayflow.sdk.cache.state.outside_files import OUTSIDE
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.cache.tracing.recording import Recording
from rayflow.sdk.read_notes import Kind
from rayflow.sdk.runtime import TaskRuntime

# A module's path from the snapshot's root, and a line at its top level. None for a library's, or in another thread.
Place = tuple[str, int] | None


class LoadRecording(Recording):
    def __init__(self, runtime: TaskRuntime) -> None:
        super().__init__(Project(runtime), runtime)
        self.runtime = runtime
        self._places: dict[tuple[Kind, str], set[Place]] = defaultdict(set)

    def add(self, kind: Kind, name: str, state: str | None = None) -> None:
        super().add(kind, name, state)
        self._places[kind, name].add(self._place(sys._getframe()))

    def pass_on(self, task: Recording, sources: set[str], lines: Mapping[str, set[int]] | None) -> None:
        """Add what was read by these lines of these files, or by any for None, apart from the modules' own source."""
        task.problem = task.problem or self.problem
        for (kind, name), state in self.reads.items():
            if (kind is Kind.FILE and name in sources) or (kind in OUTSIDE and self.files.was_written(name)):
                continue
            places = self._places[kind, name]
            if lines is None or any(place is None or place[1] in lines.get(place[0], ()) for place in places):
                task.add(kind, name, state)

    def _place(self, frame: FrameType | None) -> Place:
        while frame:
            code = frame.f_code
            # A script that a module runs is part of that module's statement.
            is_module = code.co_name == "<module>" and frame.f_globals.get("__spec__")
            if is_module and (file := self._project.name_of(code.co_filename)):
                return file, frame.f_lineno
            if is_module and not code_analysis.is_own_file(code.co_filename):
                return None
            frame = frame.f_back
        return None


_latest: LoadRecording | None = None
# Set in a process whose large file was loaded for many attempts, and so may have read files with no recording.
may_have_read_unseen = False


@contextmanager
def recording_load(runtime: TaskRuntime) -> Iterator[None]:
    """Record what a DAG file reads as it loads.

    A load that many attempts share needs none, since it is proved to read no file and to change no library.
    """
    global _latest
    _latest = LoadRecording(runtime)
    with _latest.watching_python():
        yield


def recorded_load(runtime: TaskRuntime) -> LoadRecording | None:
    return _latest if _latest and _latest.runtime is runtime else None
