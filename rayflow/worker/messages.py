"""What a worker says to templates and runners, and what they answer."""

import math
from typing import Literal

from msgspec import Raw, Struct

from rayflow.model.protocol.cluster import NodeConfig
from rayflow.model.protocol.work import Assignment, Input, Outcome

# Changes to the environment, in order of name. None removes a variable.
Variables = tuple[tuple[str, str | None], ...]
# Begins the names of the variables that tell an attempt which task instance it is.
CONTEXT_PREFIX = "AIRFLOW_CTX_"


class Import(Struct, frozen=True, array_like=True):
    module: str
    # What the DAG file had set by then, since the library may read it.
    variables: Variables = ()


Imports = tuple[Import, ...]


class TemplateSpec(Struct, frozen=True):
    imports: Imports
    # Each attempt has its own values of these, so a library that reads one cannot be imported beforehand.
    varying: tuple[str, ...]
    # The pid of the process that the node cannot do without.
    anchor: int


def task_key(dag_id: str, task_id: str | None) -> str:
    """Name a task, or a DAG's callbacks, in a file's profile."""
    return f"{dag_id}/{task_id or ''}"


class WatchedLoad(Struct, frozen=True):
    """A load that serves many attempts only while the Variables that it read stay the same."""

    # The digest of each one's value, by key.
    variables: dict[str, str]
    # It may have changed Python or a library in ways that the proof of a task does not allow for.
    needs_forks: bool


class FileProfile(Struct):
    """What a node has learned about a DAG file of one snapshot, in one environment."""

    # Whether one load of it may serve many attempts.
    is_load_proved: bool = False
    # Set if that was proved by its effects, and not by its lines.
    watched: WatchedLoad | None = None
    load_imports: Imports = ()
    # How its loading changes the environment. None if that varies, or if it changes more that bears on imports.
    variables: Variables | None = None
    # For each task, by its key, the first one that has the same code.
    twins: dict[str, str] = {}
    # By that first task: the libraries that its attempts go on to import.
    task_imports: dict[str, Imports] = {}
    # When the file was studied, and when it is to be studied again.
    studied_at: float = 0
    expires_at: float = math.inf

    def imports_for(self, task: str) -> Imports:
        return self.load_imports + self.task_imports.get(self.twins.get(task, task), ())


class Hook(Struct, frozen=True):
    """A function, as `module:name`, to call with the argument once an attempt has imported the library."""

    library: str
    function: str
    argument: bytes


# study: load the file, and answer with its profile.
# share: load it for all attempts, and answer whether that worked.
# reload: let each attempt load it.
# replica: run every attempt in the one process.
RunnerMode = Literal["study", "share", "reload", "replica"]


class RunnerSpec(Struct, frozen=True):
    config: NodeConfig
    node_id: str
    worker_id: str
    mode: RunnerMode
    variables: dict[str, str]
    hooks: tuple[Hook, ...]
    # The run's `env=`, which the runner's template was started with.
    run_environment: dict[str, str] = {}
    # The worker's copy of the snapshot, and the DAG file within it.
    root: str = ""
    file: str = ""
    # Opens the Task Execution API for the loading.
    token: str = ""
    watched: WatchedLoad | None = None


class Loaded(Struct):
    # Whether the runner goes on, with the file loaded.
    is_shared: bool
    profile: FileProfile | None = None


class Work(Struct, array_like=True):
    assignment: Assignment
    # Large inputs, to be kept for later batches.
    fetched: list[Input]
    # Fork for it, whatever can be proved of its code.
    must_fork: bool
    # Its first attempt is in the journal already, and none of its task's code has run.
    is_restart: bool
    # What the template counts on the file's loading to set.
    variables: Variables | None


class Done(Struct, array_like=True):
    """The attempts that the runner has finished. The one after them may have been left for the worker to finish."""

    outcomes: list[Raw]
    has_unfinished_attempt: bool = False
    # Of the fork that ran that one, once all its descendants have ended too.
    exit_code: int | None = None
    # How much more memory than its runner that fork came to hold.
    peak_growth: int = 0
    # It has stopped short, since a Variable that its load read has changed.
    is_outdated: bool = False


class Result(Struct):
    """What an attempt's process puts in the journal for the worker, which adds the log."""

    # None if the file's loading did not set what the template counts on, so the task was not begun.
    outcome: Outcome | None
    # Libraries that later attempts of the task should find imported.
    imports: Imports = ()
    # It has run code that its proof did not cover.
    needs_fork: bool = False
