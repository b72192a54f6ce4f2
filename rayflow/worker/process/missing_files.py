"""Telling whoever looks for a file in a working folder why it is not there."""

import re

from rayflow.worker.folders import scratch_folder

_MISSING = re.compile(r"FileNotFoundError|No such file|[Nn]ot a local folder|(?:[Ff]ile|[Pp]ath)\b.* does not exist")
_ABSOLUTE = re.compile(r"(?<![\w./-])/[\w.][^\s'\"]*|\w+://")
_SHELLS = ("/bin/", "/usr/bin/")
ADVICE = (
    "Each attempt has a working folder of its own, with only the files that were shipped. "
    "If an earlier task wrote this one, return its Path from that task and take it as an argument. "
    "If it is data that was not shipped, name it with File or Dir."
)


def is_about_a_working_folder(error: str) -> bool:
    """Whether an error is about a file missing from a working folder. Each library has its own, so it goes by text."""
    paths = [path for path in _ABSOLUTE.findall(error) if not path.startswith(_SHELLS)]
    is_ours = [path.startswith(str(scratch_folder(""))) for path in paths]
    return bool(_MISSING.search(error)) and (any(is_ours) or not paths)
