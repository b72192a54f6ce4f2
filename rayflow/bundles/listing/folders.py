"""Which files of the DAG and plugins folders go into a snapshot, and where a change to them would show."""

import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rayflow.bundles.listing.ignore_rules import IgnoreRules
from rayflow.model.errors import InvalidError
from rayflow.settings import DagProcessor, Settings

IGNORE_FILE = ".rayflowignore"
MIB = 1 << 20
HOW_TO_IGNORE = f"List it in a {IGNORE_FILE} file to leave it out on purpose."
MOST_LINKS = 40
# Version control, caches, editors' scratch files, and the hidden originals of a Kubernetes ConfigMap.
_JUNK = re.compile(
    r"\.git|\.hg|\.svn|__pycache__|\.\w+_cache|\.ipynb_checkpoints|\.DS_Store|\.\..+|\.#.*|\._.*|\..*\.sw[a-p]|.*~"
)


@dataclass
class Listing:
    """The files that go into a snapshot, by their names there, such as dags/etl/orders.sql."""

    files: dict[str, tuple[str, os.stat_result]] = field(default_factory=dict)
    # What is missing from the snapshot although nobody asked for that, and why.
    left_out: dict[str, str] = field(default_factory=dict)
    # Real folders whose entries were read.
    folders: set[Path] = field(default_factory=set)
    # AssetKey paths elsewhere that matter too: links on the way, their targets, and what does not exist yet.
    points: set[Path] = field(default_factory=set)

    def require_complete(self) -> None:
        if self.left_out:
            raise InvalidError("\n".join(f"{name}: {why}" for name, why in self.left_out.items()))

    def report_unreadable(self, name: str, path: str, error: OSError) -> None:
        if os.path.lexists(path):  # Otherwise it has just been removed.
            self.left_out[name] = (
                f"This is not shipped to tasks, since it cannot be read: {error.strerror}. {HOW_TO_IGNORE}"
            )


def is_junk(name: str) -> bool:
    return _JUNK.fullmatch(name) is not None


def is_environment(folder: Path) -> bool:
    return folder.name == "node_modules" or any(
        os.access(f"{folder}/{mark}", os.F_OK) for mark in ("pyvenv.cfg", "conda-meta")
    )


def list_folders(settings: Settings, folders: Mapping[str, Path] | None = None) -> Listing:
    listing = (walker := Walker(settings)).listing
    for name, configured in (folders or settings.bundle_folders).items():
        listing.points.update(_steps_to(configured))
        # Resolved once, so that a link that flips meanwhile cannot mix two revisions.
        folder = Path(os.path.realpath(configured))
        if folder.is_dir():
            walker.visit(folder, f"{name}/", IgnoreRules())
        elif folder.exists() and name in ("dags", "plugins"):
            listing.left_out[name] = f"[core] {name}_folder must be a folder, and {configured} is not."
    for name in [name for name in listing.files if name.endswith(("/airflow.cfg", "/airflow.cfg.bak"))]:
        del listing.files[name]  # It holds Airflow's credentials, as does the copy from `airflow config update`.
    _apply_limits(listing, settings.dag_processor)
    return listing


class Walker:
    """Lists folders, following links. `visit` asks the other methods what to take."""

    def __init__(self, settings: Settings) -> None:
        self.listing = Listing()
        # Rayflow's own files hold its keys, and change with every snapshot.
        self._own = frozenset(Path(os.path.realpath(path)) for path in (settings.home, settings.storage_url))

    def visit(self, folder: Path, prefix: str, rules: IgnoreRules, above: frozenset[Path] = frozenset()) -> None:
        listing, closed = self.listing, above | self._own | {folder}
        entries = {f"{entry.name}/" if _is_folder(entry) else entry.name: entry for entry in os.scandir(folder)}
        listing.folders.add(folder)
        names = sorted(entries)
        rules = self.rules_in(folder, prefix, rules, names)
        ignored = self.ignored(prefix, rules, names)
        for entry in (entries[name] for name in names if name not in ignored):
            name, path = prefix + entry.name, entry.path
            try:
                name.encode()
                if entry.is_symlink() and not self.may_follow(name, Path(path := self._target_of(Path(path)))):
                    continue
                status = os.stat(path)  # noqa: PTH116
                if stat.S_ISREG(status.st_mode):
                    listing.files[name] = (path, status)
                elif stat.S_ISDIR(status.st_mode) and Path(path) not in closed and self.may_enter(name, Path(path)):
                    self.visit(Path(path), f"{name}/", rules, closed)
            except UnicodeEncodeError:
                listing.left_out[ascii(name)[1:-1]] = "This file is not shipped to tasks, since its name is not UTF-8."
            except OSError as error:
                listing.report_unreadable(name, entry.path, error)

    def rules_in(self, folder: Path, prefix: str, rules: IgnoreRules, names: Sequence[str]) -> IgnoreRules:
        try:
            return rules.with_file(folder / IGNORE_FILE, prefix)
        except (InvalidError, OSError) as error:
            self.listing.left_out[prefix + IGNORE_FILE] = str(error)
            return rules

    def ignored(self, prefix: str, rules: IgnoreRules, names: Sequence[str]) -> set[str]:
        """Return the names in a folder that are left out. Those of folders end in a slash."""
        return {name for name in names if is_junk(name.removesuffix("/")) or rules.ignores(prefix + name)}

    def may_follow(self, name: str, target: Path) -> bool:
        return True

    def may_enter(self, name: str, folder: Path) -> bool:
        if found := is_environment(folder):
            self.listing.left_out[name] = f"This folder of installed packages is not shipped to tasks. {HOW_TO_IGNORE}"
        return not found

    def _target_of(self, link: Path) -> str:
        self.listing.points.update(_steps_to(link))
        return os.path.realpath(link)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # Such as a link to itself, which is reported when it is read.
        return False


def _steps_to(path: Path, links_left: int = MOST_LINKS) -> Iterator[Path]:
    """Yield every link that is followed to reach a path, then its end or the first part of it that is missing."""
    current = Path(path.anchor)
    for index, part in enumerate(path.parts[1:], 2):
        current = current.parent if part == ".." else current / part
        if os.path.islink(current) and links_left:  # noqa: PTH114 - Unlike Path's, it survives a closed folder.
            yield current
            yield from _steps_to(current.parent.joinpath(current.readlink(), *path.parts[index:]), links_left - 1)
            return
        if not os.path.lexists(current):
            break
    yield current


def _apply_limits(listing: Listing, limits: DagProcessor) -> None:
    """Leave out what is past the limits. Code goes in first and then the smallest files, so it is data that goes."""
    room, crowded_out = limits.max_snapshot_mib * MIB, []
    sizes = {name: status.st_size for name, (_, status) in listing.files.items()}
    for position, name in enumerate(sorted(sizes, key=lambda name: (not name.endswith(".py"), sizes[name], name))):
        if sizes[name] > limits.max_file_mib * MIB:
            listing.left_out[name] = (
                f"This file of {sizes[name] / MIB:.1f} MiB is not shipped to tasks, since [dag_processor] "
                f"max_file_mib is {limits.max_file_mib}. {HOW_TO_IGNORE}"
            )
        elif sizes[name] > room or position >= limits.max_snapshot_files:
            crowded_out.append(name)
        else:
            room -= sizes[name]
            continue
        del listing.files[name]
    if crowded_out:
        listing.left_out[crowded_out[0]] = (
            f"This file and {len(crowded_out) - 1} more are not shipped to tasks, since [dag_processor] "
            f"max_snapshot_mib is {limits.max_snapshot_mib} and max_snapshot_files is {limits.max_snapshot_files}. "
            f"List what tasks do not need in a {IGNORE_FILE} file."
        )
