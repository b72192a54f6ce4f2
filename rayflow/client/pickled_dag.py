"""Pickling a DAG of this process into files that another machine can load."""

import hashlib
import io
import json
import linecache
import marshal
import pickle
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PosixPath, PurePosixPath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import msgspec

from rayflow.bundles.layout import LOADER
from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.bundles.loading.pickled_dag import Contents, PickleMetadata, named_classes
from rayflow.bundles.projects import LocalFile
from rayflow.client import imports
from rayflow.client.relocation import Relocation
from rayflow.client.shipment import Shipment
from rayflow.model.bundles import SnapshotLimits
from rayflow.model.errors import InvalidError, TooLargeError
from rayflow.model.resources import ResourceRequest
from rayflow.operators.virtualenv import _OtherPythonOperator
from rayflow.sdk import code_analysis
from rayflow.sdk.definitions.assets import Asset, AssetAlias, AssetRef
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.placeholders import ArgNotSet
from rayflow.sdk.serialization import serialize_dag
from rayflow.sdk.values.reductions import lossless_reduction
from rayflow.stable_names import stable_name, stable_reduction

LONGEST_STEM = 50
MOST_WARNINGS = 5
PYTHON = sys.version_info[:2]


@dataclass
class PickledDag:
    file: str
    # The classes that travel in the pickle, by the names that they get there.
    classes: dict[str, type]
    warnings: list[str]


class _Verbatim:
    """Is unpickled as the text, with no path in it moved."""

    def __init__(self, text: str) -> None:
        self._pickled = pickle.dumps(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


def _verbatim(value: Any) -> Any:
    return _Verbatim(value) if type(value) is str else value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a DAG, and notes what goes by value and the modules that the rest comes from."""

    def __init__(self, stream: io.BytesIO, relocation: Relocation | None) -> None:
        super().__init__(stream, protocol=5)
        self._relocation = relocation
        self.classes: list[type] = []
        self.functions: list[FunctionType] = []
        self.modules: set[str] = set()
        self._sentinels = {
            id(value): ":".join(stable_name(name, key))
            for name, module in list(sys.modules.items())
            if name.startswith("rayflow.")
            for key, value in vars(module).items()
            if type(value) in (object, ArgNotSet)
        }

    def persistent_id(self, value: Any) -> str | bytes | None:
        if type(value) is str and self._relocation and self._relocation.concerns(value):
            return json.dumps(pieces).encode() if len(pieces := self._relocation.split(value)) > 1 else None
        return self._sentinels.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (PosixPath, PurePosixPath):  # Before Python 3.12 it would go in parts.
            return type(value), (str(value),)
        if isinstance(value, ResourceRequest):  # Its `runtime_env` is for Ray, which knows of no working folder.
            return ResourceRequest, tuple(map(_verbatim, msgspec.structs.astuple(value)))
        if isinstance(value, Asset | AssetRef | AssetAlias):  # Its name has to be the same everywhere.
            state = {key: _verbatim(one) for key, one in vars(value).items()}
            return object.__new__, (type(value),), state
        if isinstance(value, CodeScope):
            return nullcontext, ()
        if isinstance(value, CodeType):  # Cloudpickle would drop its file name, which tracebacks need.
            # The bytes show what else refers to the code's constants at the moment, and nothing refers to a copy's.
            return marshal.loads, (marshal.dumps(marshal.loads(marshal.dumps(value))),)
        reduced = lossless_reduction(value) or super().reducer_override(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and reduced is NotImplemented:
            self.modules.add(value.__module__)
        elif isinstance(value, FunctionType):
            self.functions.append(value)
        elif isinstance(value, type) and len(reduced) > 2:
            self.classes.append(value)
            # With its tracking id, every load in one worker would share one class, and so its state.
            return (reduced[0], (*reduced[1][:-2], None, reduced[1][-1]), *reduced[2:])
        return stable_reduction(value) if reduced is NotImplemented else reduced


def pickle_dag(dag: DAG, shipment: Shipment, include: Iterable[str | Path], limits: SnapshotLimits) -> PickledDag:
    """Add the DAG to the shipment, with all that goes with it."""
    # A dash keeps the file from hiding a module.
    is_long = len(dag.dag_id) > LONGEST_STEM
    stem = (
        f"dags/{dag.dag_id[:LONGEST_STEM]}-{hashlib.sha256(dag.dag_id.encode()).hexdigest()[:12] if is_long else 'dag'}"
    )
    # So that what is wrong with it is raised here, with the author's own lines.
    serialize_dag(dag, f"{stem}.py")
    dag.environments.clear()
    shipment.add_project(limits)
    shipment.add_included(include, limits)
    shipment.add_templates(limits)
    pickler = _Pickler(stream := io.BytesIO(), relocation := shipment.relocation())
    try:
        pickler.dump(dag)
        pickler.dump(Contents(list(pickler.classes), list(pickler.globals_ref.values())))
    except (TypeError, pickle.PicklingError, RecursionError) as error:
        raise InvalidError(
            f"The DAG {dag.dag_id!r} refers to something that cannot be shipped: {error}. Create it inside a task."
        ) from error
    if stream.tell() > limits.file_mib << 20:
        raise TooLargeError(
            f"The DAG refers to {stream.tell() / 2**20:,.0f} MiB of this process's variables, which travel with it, "
            f"and [dag_processor] max_file_mib is {limits.file_mib}. Load that data inside a task."
        )
    own, needs = list(filter(code_analysis.is_own, pickler.functions)), _needs_of_tasks(dag)
    needed = pickler.modules.union(*needs.values())
    shipment.add_modules(needed, {name for function in own for name in code_analysis.imported_names(function)}, limits)
    shipment.add_options()
    packages_of = cache(lambda modules: sorted(shipment.modules.packages(pickler.modules | modules)))
    metadata = PickleMetadata(
        PYTHON,
        {name: _version(name) for name in packages_of(frozenset(needed))},
        _sources(function.__code__ for function in own),
        shipment.script,
        {task_id: packages for task_id, modules in needs.items() if (packages := packages_of(modules))},
        relocation.names_left_behind() if relocation else [],
    )
    made = {".py": _dag_file(metadata).encode(), ".json": msgspec.json.encode(metadata), ".pickle": stream.getvalue()}
    shipment.files |= {stem + ending: LocalFile.of(content) for ending, content in made.items()}
    warnings = [
        f"The DAG refers to {path}, which is not shipped, so each attempt has an empty place of its own for it. "
        f"If it is data that tasks read, name it with {'Dir' if path.is_dir() else 'File'}, or in include."
        for path in sorted(relocation.left_behind if relocation else ())[:MOST_WARNINGS]
    ]
    return PickledDag(f"{stem}.py", named_classes(pickler.classes), warnings)


def _needs_of_tasks(dag: DAG) -> dict[str, frozenset[str]]:
    """Return, by id, what each task that has no environment of its own imports once it is running."""
    by_code: dict[tuple[int, ...], frozenset[str]] = {}
    codes = {task.task_id: task._own_code() for task in dag.tasks if not task._resource_request.runtime_env}
    for task_id, code in codes.items():
        if (key := tuple(map(id, code))) not in by_code:
            is_elsewhere = isinstance(dag.task_dict[task_id], _OtherPythonOperator)
            by_code[key] = frozenset(() if is_elsewhere else imports.needed_at_run_time(code))
    return {task_id: by_code[tuple(map(id, code))] for task_id, code in codes.items()}


def _version(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    return version if isinstance(version, str) else None


def _sources(codes: Iterable[CodeType]) -> dict[str, dict[int, str]]:
    """Return the functions' own lines, and no more: the rest of a script often has the password that submits it."""
    sources: dict[str, dict[int, str]] = defaultdict(dict)
    for code in codes:
        last = max((end for _, end, _, _ in code.co_positions() if end), default=0)
        lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
        sources[code.co_filename].update(enumerate(lines, code.co_firstlineno))
    return sources


def _dag_file(metadata: PickleMetadata) -> str:
    lines = (line for numbered in metadata.sources.values() for _, line in sorted(numbered.items()))
    shown = "".join(f"# {line}".rstrip() + "\n" for line in "".join(lines).splitlines())
    return f"{LOADER}\n# The Python client shipped this DAG, with these functions:\n#\n{shown}"
