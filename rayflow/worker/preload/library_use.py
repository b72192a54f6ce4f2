"""Whether the author's code has done something yet that a later import could depend on.

A library may be configured by a call or an assignment, and a template cannot repeat those before it imports the next.
"""

import sys
from collections.abc import Iterable, Mapping
from types import FrameType, ModuleType
from typing import Any

from rayflow.sdk import code_analysis
from rayflow.sdk.bytecode import Operation, operations
from rayflow.worker import libraries
from rayflow.worker.proof.bytecode import NAME_LOADS

# These load the same way whatever was called before.
INDIFFERENT = frozenset({"fsspec", "numpy", "pandas", "pyarrow", "rayflow", "s3fs", "scipy", "sklearn", "torch"})


def has_used_libraries(frame: FrameType | None, own_modules: Mapping[str, ModuleType]) -> bool:
    """Whether the author's code has used a library: in the frames that led here, or at a loaded module's top level."""
    loading = set()
    while frame:
        code, line = frame.f_code, frame.f_lineno
        if code_analysis.is_own_file(code.co_filename) and code.co_filename != "<string>":
            loading.add(code.co_filename if code.co_name == "<module>" else None)
            names = frame.f_globals | dict(frame.f_locals)
            found = [one for one in operations(code) if (one.line or 0) <= line]
            # What this line calls of the author's own is a frame that has been looked at.
            if _uses_libraries(found, names, calling_at=line):
                return True
        frame = frame.f_back
    for name, module in own_modules.items():
        if (file := libraries.file_of(name)) and file not in loading:
            top_level = module.__spec__.loader.get_code(name)  # type: ignore[union-attr]
            if _uses_libraries(operations(top_level), vars(module), calling_at=None):
                return True
    return False


def _uses_libraries(found: Iterable[Operation], names: Mapping[str, Any], calling_at: int | None) -> bool:
    previous = None
    for operation in found:
        if operation.name == "STORE_ATTR" and isinstance(previous, ModuleType):
            return True
        previous = value = names.get(operation.argument) if operation.name in NAME_LOADS else None
        if _is_of_library(value) or (operation.line != calling_at and _leads_to_library(value)):
            return True
    return False


def _leads_to_library(value: Any) -> bool:
    """Whether a function or module of the author's refers to a library. Nothing here can tell if it was called."""
    entries = vars(value).values() if isinstance(value, ModuleType) and code_analysis.is_own(value) else [value]
    return any(
        any(map(_is_of_library, (other for _, other in code_analysis.referents(function))))
        or any(_is_loaded_library(name) for name in code_analysis.imported_names(function))
        for function in code_analysis.reachable(*entries)
    )


def _is_of_library(value: Any) -> bool:
    return _is_loaded_library(code_analysis.module_of(value))


def _is_loaded_library(module: str) -> bool:
    package = libraries.package_of(module)
    return package in sys.modules and package not in ("pendulum", "rayflow") and libraries.is_library(package)
