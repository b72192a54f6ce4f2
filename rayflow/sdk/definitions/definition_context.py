"""The state of the file being executed: the `with` blocks that are open, and the DAGs that it has made."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, TypeVar

from rayflow.model.bundles import BundleOptions
from rayflow.sdk.code_analysis import PACKAGE_FOLDER

if TYPE_CHECKING:
    from rayflow.sdk.definitions.dag import DAG
    from rayflow.sdk.definitions.setup_teardown import SetupBlock
    from rayflow.sdk.definitions.task_group import TaskGroup

Error = TypeVar("Error", bound=BaseException)

# Set by the loader among the globals of a module that imports what only Airflow 3 has.
AIRFLOW_3_MARK = "__imports_airflow_3__"


@dataclass
class Loading:
    file: Path
    # Where the bundle's modules are imported from. The last is its root.
    import_paths: tuple[str, ...]
    # Entering it makes those modules and the `airflow` names importable.
    code: AbstractContextManager[object]
    # Gives the options that say which Airflow release the bundle is read as.
    reading: Callable[[], BundleOptions]
    # The DAG and the task that it is loaded for, if the load serves one attempt alone.
    wanted: tuple[str, str | None] | None = None
    made: list["DAG"] = field(default_factory=list)
    made_by_imports: list["DAG"] = field(default_factory=list)

    def register(self, dag: "DAG") -> None:
        top_levels = (frame.f_code.co_filename for frame in author_frames() if frame.f_code.co_name == "<module>")
        by_import = next((name for name in top_levels if not name.startswith("<")), None) != str(self.file)
        (self.made_by_imports if by_import else self.made).append(dag)


loading: Loading | None = None
# In a test suite or a script, it stands for the DAG folder, whose files are imported there like any module.
ambient: Loading | None = None
# `with DAG(...)` opens the DAG's root group.
groups: list["TaskGroup"] = []
setups: list["SetupBlock"] = []


@contextmanager
def fresh_context(now_loading: Loading | None) -> Iterator[None]:
    """Put the open blocks aside. A file may be loaded, or a DAG tested, from within another's."""
    global loading, groups, setups
    outer = loading, groups, setups
    loading, groups, setups = now_loading, [], []
    try:
        yield
    finally:
        loading, groups, setups = outer


def current_dag() -> "DAG | None":
    return groups[-1].dag if groups else None


def current_group(dag: "DAG") -> "TaskGroup":
    for group in reversed(groups):
        if group.dag is dag:
            return group
    return dag.task_group


def author_frames() -> Iterator[FrameType]:
    """Yield the callers that are not Rayflow's own, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            yield frame
        frame = frame.f_back


def author_location() -> tuple[str, int]:
    """Return the author's file and line, for errors that are found only after the file has run."""
    # A subclass's call of its base says less than the line that made the object.
    frame = next(frame for frame in author_frames() if frame.f_code.co_name != "__init__")
    return frame.f_code.co_filename, frame.f_lineno


def with_location(error: Error, place: tuple[str, int]) -> Error:
    error.add_note(f'It is defined in "{place[0]}", line {place[1]}')
    return error
