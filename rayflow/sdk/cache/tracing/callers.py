"""Telling whose code reads a file or a variable: the author's, a library's, Python's or Rayflow's."""

import sys
import sysconfig
from enum import Enum, auto
from functools import cache
from types import FrameType

from rayflow.sdk import code_analysis
from rayflow.sdk.code_analysis import PACKAGE_FOLDER

STANDARD = f"{sysconfig.get_path('stdlib')}/"
# What these read has no bearing on a result: source lines for a warning, a place for temporary files, a proxy.
INCIDENTAL = ("linecache.py", "inspect.py", "traceback.py", "warnings.py", "tempfile.py", "urllib/request.py")
# These look for modules and packages.
IMPORTING = ("<frozen importlib", "<frozen zipimport", f"{STANDARD}importlib/metadata/", f"{PACKAGE_FOLDER}bundles/")
# They wrap what the task calls, and so say nothing of who called it.
WRAPPING = (f"{PACKAGE_FOLDER}sdk/cache/", f"{PACKAGE_FOLDER}worker/preload/import_log.py")
# These parts of Rayflow do the task's own work, as a library would.
WORKING = (
    "operators/",
    "compat/",
    "sdk/execution/task_runner.py",
    "sdk/files/object_storage.py",
)


class Caller(Enum):
    AUTHOR = auto()
    LIBRARY = auto()
    # A library as it loads, which a template might have done before the attempt began.
    LOADING_LIBRARY = auto()
    IMPORT_SYSTEM = auto()
    INCIDENTAL = auto()
    RAYFLOW = auto()


def find_caller() -> tuple[Caller, FrameType]:
    """Return who is behind the present call, and the innermost frame that is not Python's own."""
    frame = inner = sys._getframe(1)
    nearest: FrameType | None = None
    found: Caller | None = None
    while True:
        code = frame.f_code
        origin = origin_of(code.co_filename)
        if origin is Caller.AUTHOR:
            # Asking for a function's source is a read like any other.
            is_own_read = found is None or (nearest is None and inner.f_code.co_name.startswith("getsource"))
            return Caller.AUTHOR if is_own_read or found is None else found, nearest or frame
        if origin is Caller.RAYFLOW:
            # A worker looks at the author's code to learn which imports it can prepare.
            if code.co_filename.startswith(f"{PACKAGE_FOLDER}worker/process/"):
                return Caller.INCIDENTAL, frame
            return found if found in (Caller.INCIDENTAL, Caller.IMPORT_SYSTEM) else origin, frame
        if code.co_name == "<module>" and found in (None, Caller.LIBRARY) and origin is not Caller.IMPORT_SYSTEM:
            return Caller.LOADING_LIBRARY, frame
        found = found or origin
        # Whoever has set it off, and the stack within a library's imports is hundreds of frames deep.
        if found is Caller.IMPORT_SYSTEM:
            return found, frame
        if origin is Caller.LIBRARY:
            nearest = nearest or frame
        if frame.f_back is None or code.co_filename.endswith("rayflow/sdk/execution/task_runner.py"):
            return found or Caller.LIBRARY, nearest or frame
        inner, frame = frame, frame.f_back


@cache
def origin_of(file: str) -> Caller | None:
    """Return whose code a file is, or None if it only acts for its caller, as most of the standard library does."""
    if file.startswith(WRAPPING):
        return None
    if file.startswith(IMPORTING):
        return Caller.IMPORT_SYSTEM
    if file.startswith(PACKAGE_FOLDER):
        return Caller.LIBRARY if file.removeprefix(PACKAGE_FOLDER).startswith(WORKING) else Caller.RAYFLOW
    if file.startswith(("<frozen", STANDARD)) and "-packages/" not in file:
        return Caller.INCIDENTAL if file.removeprefix(STANDARD) in INCIDENTAL else None
    if file == "<string>":  # Generated code, which libraries have too.
        return None
    return Caller.AUTHOR if code_analysis.is_own_file(file) else Caller.LIBRARY
