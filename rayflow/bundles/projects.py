"""A project on its author's machine: where it is, and which of its files are shipped."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from rayflow.bundles.listing.credentials import holds_a_key, is_credentials, is_named_like_credentials
from rayflow.bundles.listing.folders import IGNORE_FILE, Walker, is_environment
from rayflow.bundles.listing.git import exclude_files
from rayflow.bundles.listing.ignore_rules import IgnoreRules, Syntax
from rayflow.bundles.listing.limits import check_sizes
from rayflow.bundles.project_index import ProjectIndex
from rayflow.bundles.snapshots.archives import whole_listing
from rayflow.bundles.snapshots.manifests import Entry, digest_of, entry_of, is_settled, stamp_of
from rayflow.model.bundles import PROJECT, SnapshotLimits
from rayflow.model.errors import InvalidError, NotFoundError
from rayflow.settings import Settings, settings

SRC = "src"
MARKS = ("pyproject.toml", ".git")

# A folder, None for the nearest project, or False for none.
ProjectChoice = str | os.PathLike[str] | Literal[False] | None


class LocalFile(NamedTuple):
    entry: Entry
    size: int
    # Its path, or else its content.
    source: str | bytes

    @classmethod
    def of(cls, source: Path | bytes) -> "LocalFile":
        if isinstance(source, bytes):
            return cls(entry_of(source), len(source), source)
        content, mode = source.read_bytes(), source.stat().st_mode
        return cls(entry_of(content, mode), len(content), str(source))

    def read(self) -> bytes:
        content = self.source if isinstance(self.source, bytes) else Path(self.source).read_bytes()
        if digest_of(content) != self.entry.digest:
            raise InvalidError(f"{self.source!s} was changed while it was being shipped. Try again.")
        return content


def find_project(start: Path, choice: ProjectChoice) -> Path | None:
    """Return the root of the chosen project, or of the nearest one.

    A home folder is never taken for one unasked, since many are git repositories for the sake of their dotfiles.
    """
    if choice is False:
        return None
    if choice is not None:
        if not (root := Path(choice).expanduser()).is_dir():
            raise NotFoundError(f"There is no folder {root} to ship as the project")
        return Path(os.path.abspath(root))  # noqa: PTH100 - With links kept, as the author's `__file__` has them.
    home = Path("~").expanduser().resolve()
    for folder in (start, *start.parents):
        if home.is_relative_to(folder.resolve()):
            break
        if any((folder / mark).exists() for mark in MARKS):
            return folder
    return None


def import_folders(root: Path, script_folder: Path, known: Sequence[Path]) -> list[Path]:
    """Return where the project's modules are. `known` are such folders that the author's interpreter has."""
    folders = [script_folder, *known, root / SRC, root]
    # Its modules belong to the package, and would hide others if they could be imported by their own names.
    folders = [one for one in folders if one in (*known, root) or not (one / "__init__.py").exists()]
    return [one for one in dict.fromkeys(folders) if one.is_relative_to(root) and one.is_dir()]


def own_import_folders(root: Path) -> list[Path]:
    """Return the project's folders on this interpreter's path: from its script, an editable install or PYTHONPATH."""
    folders = [folder for entry in sys.path if (folder := Path(entry).resolve()).is_relative_to(root)]
    return [folder for folder in folders if not in_environment(folder, root)]


def in_environment(path: Path, root: Path) -> bool:
    return any(is_environment(one) for one in (path, *path.parents) if one != root and one.is_relative_to(root))


def snapshot_name(path: Path, root: Path) -> str:
    return str(PROJECT / path.relative_to(root))


def files_at(name: str, path: Path) -> dict[str, Path]:
    """Return a folder's files but for credentials, or any one file, under the name that it is to have."""
    if not path.is_dir():
        return {name: path}
    found = whole_listing(settings(), {name: path})
    return {key: file for key, file in found.items() if not is_credentials(key.removeprefix(f"{name}/"), file)}


def list_project(settings: Settings, root: Path, limits: SnapshotLimits, index: ProjectIndex) -> dict[str, LocalFile]:
    """List a project's files by their names in a snapshot. `root` has its links resolved."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    # Rules go by paths from the repository's top.
    prefix = "".join(f"{part}/" for part in root.relative_to(top).parts)
    walker = _ProjectWalker(settings, index, 2 * limits.files)
    walker.visit(root, prefix, _rules_above(top, root))
    walker.listing.require_complete()
    found = {name[len(prefix) :]: file for name, file in walker.listing.files.items()}
    check_sizes(f"The project {root}", {name: status.st_size for name, (_, status) in found.items()}, limits)
    return _with_digests(found, index)


def _rules_above(top: Path, root: Path) -> IgnoreRules:
    rules, prefix = IgnoreRules(), ""
    if (top / ".git").exists():
        for file in exclude_files(top):
            rules = _with_rules_in(file, "", "git", rules)
    for part in root.relative_to(top).parts:
        rules = _with_rules_of(top / prefix, prefix, rules)
        if rules.ignores(prefix := f"{prefix}{part}/"):
            return IgnoreRules()  # The project is no part of that repository.
    return rules


def _with_rules_of(folder: Path, prefix: str, rules: IgnoreRules) -> IgnoreRules:
    rules = _with_rules_in(folder / ".gitignore", prefix, "git", rules)
    return _with_rules_in(folder / IGNORE_FILE, prefix, "glob", rules)


def _with_rules_in(file: Path, prefix: str, syntax: Syntax, rules: IgnoreRules) -> IgnoreRules:
    try:
        return rules.with_file(file, prefix, syntax)
    except (InvalidError, OSError) as error:
        raise InvalidError(f"{file}: {error}") from None


def _with_digests(found: Mapping[str, tuple[str, os.stat_result]], index: ProjectIndex) -> dict[str, LocalFile]:
    files, before, now = {}, index.files, time.time_ns()
    index.files = {}
    for name, (path, status) in found.items():
        stamp = stamp_of(status)
        was, entry = before.get(name, ((), None))
        if was != stamp:
            try:
                content = Path(path).read_bytes()
            except OSError as error:
                raise InvalidError(f"{path} cannot be read: {error.strerror}. List it in {IGNORE_FILE}.") from None
            is_key = holds_a_key(name, content)
            entry = None if is_key else entry_of(content, status.st_mode)
        index.files[name] = stamp if is_settled(status, now) else (), entry
        if entry:
            files[f"{PROJECT}/{name}"] = LocalFile(entry, status.st_size, path)
    return files


class _ProjectWalker(Walker):
    def __init__(self, settings: Settings, index: ProjectIndex, most_files: int) -> None:
        """Past `most_files` it enters no more folders, so that a dataset is refused quickly."""
        super().__init__(settings)
        self._ignored_before, self._index, self._most_files = index.ignored, index, most_files
        index.ignored = {}

    def rules_in(self, folder: Path, prefix: str, rules: IgnoreRules, names: Sequence[str]) -> IgnoreRules:
        return _with_rules_of(folder, prefix, rules) if ".gitignore" in names or IGNORE_FILE in names else rules

    def ignored(self, prefix: str, rules: IgnoreRules, names: Sequence[str]) -> set[str]:
        """Return the names in a folder that are left out.

        Matching takes most of the time, so it is done again only for a folder whose names or rules have changed.
        """
        key = digest_of(os.fsencode("\0".join((rules.digest, *names))))
        was, ignored = self._ignored_before.get(prefix, ("", set()))
        if was != key:
            ignored = super().ignored(prefix, rules, names).union(filter(is_named_like_credentials, names))
        self._index.ignored[prefix] = key, ignored
        return ignored

    def may_follow(self, name: str, target: Path) -> bool:
        return target.exists() and not any(map(is_named_like_credentials, (target.name, f"{target.parent.name}/")))

    def may_enter(self, name: str, folder: Path) -> bool:
        return len(self.listing.files) <= self._most_files and not is_environment(folder)
