"""Tracebacks that show the author's code and leave out Rayflow's."""

import functools
import sys
from traceback import StackSummary, TracebackException

from rayflow.sdk.code_analysis import PACKAGE_FOLDER

LONGEST_SUMMARY = 1000
_HIDDEN = (PACKAGE_FOLDER, "<frozen importlib", functools.__file__)


def describe(error: BaseException) -> str:
    # The task may have set `sys.tracebacklimit`.
    described = TracebackException.from_exception(error, limit=sys.maxsize)
    pending = [described]
    while pending:
        one = pending.pop()
        one.stack = StackSummary.from_list([frame for frame in one.stack if not frame.filename.startswith(_HIDDEN)])
        pending += filter(None, (one.__cause__, one.__context__, *(one.exceptions or ())))
    text = "".join(described.format())
    return text.replace("rayflow.sdk.exceptions.", "").replace("rayflow.model.errors.", "").rstrip()


def summarize(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = ""
    if len(message) > LONGEST_SUMMARY:
        # Cut between words, since half a secret would escape masking.
        message = message[:LONGEST_SUMMARY].rpartition(" ")[0] + " ..."
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
