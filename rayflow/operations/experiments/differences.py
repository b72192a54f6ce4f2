"""What differs between two runs' code."""

import difflib
from collections.abc import Iterator
from importlib.util import decode_source
from itertools import islice
from typing import NamedTuple

from rayflow.bundles.snapshots.manifests import content_name, read_content, read_manifest
from rayflow.model.access import User
from rayflow.operations.checks import sandbox
from rayflow.operations.dags import run_code
from rayflow.storage.files import Storage
from rayflow.store.db.database import Database

MOST_FILES, MOST_LINES = 30, 2000
LARGEST_BYTES = 1 << 20
# Even the worst pair of this many lines is quick.
FEW_LINES, SECONDS = 200, 1


class ChangedFile(NamedTuple):
    path: str
    change: str
    # A unified diff without its header. None if the file is not text, or too large to compare.
    lines: list[str] | None


def of_code(
    database: Database, storage: Storage, dag_id: str, before: str, after: str, user: User
) -> Iterator[ChangedFile]:
    """Yield the files that differ between two snapshots, of those that the user may read. Python comes first."""
    if before == after:
        return
    readable = [run_code.list_files(database, storage, dag_id, one, user).files for one in (before, after)]
    manifests = [read_manifest(storage, one) for one in (before, after)]
    old, new = ({path: manifest[path] for path in paths} for manifest, paths in zip(manifests, readable, strict=True))
    paths = (path for path in old | new if path not in old or path not in new or old[path].digest != new[path].digest)
    for number, path in enumerate(sorted(paths, key=lambda path: (not path.endswith(".py"), path))):
        entries, lines = (old.get(path), new.get(path)), None
        if number < MOST_FILES and all(
            storage.size(content_name(one.digest)) <= LARGEST_BYTES for one in entries if one
        ):
            lines = _compared(*(read_content(storage, one.digest) if one else b"" for one in entries))
        yield ChangedFile(path, "changed" if all(entries) else "added" if entries[1] else "removed", lines)


def _compared(old: bytes, new: bytes) -> list[str] | None:
    if b"\0" in old or b"\0" in new:
        return None
    try:
        texts = [decode_source(content).splitlines() for content in (old, new)]
        return _diff(*texts) if max(map(len, texts)) <= FEW_LINES else sandbox.call("Comparing", SECONDS, _diff, *texts)
    except (SyntaxError, ValueError, sandbox.PastLimitError):
        return None


def _diff(old: list[str], new: list[str]) -> list[str]:
    lines = list(islice(difflib.unified_diff(old, new, lineterm=""), 2, MOST_LINES + 3))
    return lines if len(lines) <= MOST_LINES else [*lines[:MOST_LINES], "@@ The rest is left out @@"]
