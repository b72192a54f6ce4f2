"""A DAG that was built in someone's Python process, as a DAG file that loads it again.

Beside the file lie its pickle and metadata that says what the pickle needs.
"""

import importlib.metadata
import json
import linecache
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec import Struct

from rayflow.bundles.layout import is_installed
from rayflow.bundles.loading.unshipped_paths import refuse_searches_in
from rayflow.model.bundles import PROJECT
from rayflow.model.errors import InvalidError
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.placeholders import NOTSET
from rayflow.stable_names import RENAMED_TASK_ATTRIBUTES, Unpickler, load

# Among the file's globals once it is loaded: the modules whose functions and classes its pickle names.
REFERENCES = "_references"
# There too: the globals of the functions in its pickle. Each of those says under `HOME` where it is listed.
NAMESPACES, HOME = "_namespaces", "__home__"


class PickleMetadata(Struct):
    python: tuple[int, int]
    # The packages that it imports, each with the sender's version if that is known.
    packages: dict[str, str | None]
    # The lines of the functions that travel in the pickle, by file and number, for tracebacks.
    sources: dict[str, dict[int, str]]
    # Where the script that defined it is in the snapshot, or would be.
    script: str | None = None
    # Of the packages: by task id, those that the task surely imports.
    task_packages: dict[str, list[str]] = {}
    # The paths in its project that it refers to, and that have files which did not go along.
    unshipped: list[str] = []


class Contents(Struct):
    """The second pickle of the stream: what the first one made that has no module to live in."""

    classes: list[type]
    namespaces: list[dict[str, Any]]


class _Unpickler(Unpickler):
    def __init__(self, stream: IO[bytes], project: Path) -> None:
        super().__init__(stream)
        self._project = str(project)
        self.modules: set[str] = set()

    def find_class(self, module: str, name: str) -> Any:
        self.modules.add(module)
        return super().find_class(module, name)

    def persistent_load(self, reference: str | bytes) -> Any:
        """Load one of Rayflow's sentinels by name, or a text in pieces that had the project's folder between them."""
        if isinstance(reference, bytes):
            return self._project.join(json.loads(reference))
        module, name = reference.split(":")
        # It is named by any one of the modules that had imported it.
        return NOTSET if name == "NOTSET" else load(module, name)


def read_metadata(file: Path) -> PickleMetadata:
    metadata = msgspec.json.decode(file.with_suffix(".json").read_bytes(), type=PickleMetadata)
    if metadata.python != sys.version_info[:2]:
        theirs, ours = ("{}.{}".format(*version) for version in (metadata.python, sys.version_info))
        raise InvalidError(
            f"The DAG comes from Python {theirs}, and the server has Python {ours}. Submit it from {ours}."
        )
    return metadata


def check(metadata: PickleMetadata) -> list[str]:
    """Raise if this environment cannot run it. Return what may go wrong all the same."""
    packages, warnings = metadata.packages, []
    if absent := [f"{name} {version or ''}".strip() for name, version in packages.items() if not is_installed(name)]:
        raise InvalidError(
            f"The server lacks packages that the DAG imports: {', '.join(absent)}. "
            "Install them there, or name them in the runtime_env of the tasks that import them."
        )
    for name, theirs in packages.items():
        with suppress(importlib.metadata.PackageNotFoundError):
            if theirs and (ours := importlib.metadata.version(name)).split(".")[:2] != theirs.split(".")[:2]:
                warnings.append(f"The DAG comes with {name} {theirs}, and the server has {ours}.")
    return warnings


def load_dag(module: dict[str, Any]) -> DAG:
    """Unpickle the DAG that lies beside the DAG file with these globals."""
    file = Path(module["__file__"])
    metadata, root = read_metadata(file), file.parents[1]
    script = str(root / metadata.script if metadata.script else file)
    for name, numbered in metadata.sources.items():
        lines = [numbered.get(number, "\n") for number in range(1, max(numbered, default=0) + 1)]
        linecache.cache[name] = (0, None, lines, name)
    with file.with_suffix(".pickle").open("rb") as stream:
        unpickler = _Unpickler(stream, root / PROJECT)
        dag: DAG = unpickler.load()
        contents: Contents = unpickler.load()
    _rename_attributes(dag)
    refuse_searches_in(root / PROJECT, metadata.unshipped)
    # As members of this module, classes are pickled by name.
    for name, cls in named_classes(contents.classes).items():
        cls.__module__, cls.__qualname__, module[name] = module["__name__"], name, cls
    for number, namespace in enumerate(contents.namespaces):
        namespace[HOME] = module["__name__"], number
        if not str(namespace.get("__file__")).startswith(f"{root}/"):
            namespace["__file__"] = script
    module[NAMESPACES], module[REFERENCES] = contents.namespaces, unpickler.modules
    assert definition_context.loading is not None
    dag.fileloc, dag.import_paths, dag._code = (
        script,
        definition_context.loading.import_paths,
        definition_context.loading.code,
    )
    return dag


def _rename_attributes(dag: DAG) -> None:
    for state in map(vars, dag.tasks):
        for old, new in RENAMED_TASK_ATTRIBUTES.items():
            if old in state:
                state[new] = state.pop(old)


def named_classes(classes: list[type]) -> dict[str, type]:
    named: dict[str, type] = {}
    for cls in classes:
        named[f"{cls.__name__}_{len(named)}" if cls.__name__ in named else cls.__name__] = cls
    return named
