"""What git knows about a project."""

import os
import subprocess
from pathlib import Path

from rayflow.model.bundles import GitState

TIMEOUT_SECONDS = 20


def git_state(root: Path) -> GitState | None:
    """Return the project's git state: None outside a repository, before its first commit, and without git."""
    lines = _ask(root, "status", "--porcelain=v2", "--branch", "--untracked-files=normal", "--", ".")
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid")), "(initial)")
    return None if commit == "(initial)" else GitState(commit, any(not line.startswith("#") for line in lines))


def exclude_files(top: Path) -> list[Path]:
    """Return the ignore files that are not in the tree: the user's, and then the repository's, which beats it."""
    default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", "ignore").expanduser()
    users = _ask(top, "config", "--path", "core.excludesFile") or [str(default)]
    # That of a worktree or a submodule is elsewhere.
    own = [".git/info/exclude"] if (top / ".git").is_dir() else _ask(top, "rev-parse", "--git-path", "info/exclude")
    return [top / name for name in (*users, *own)]


def _ask(folder: Path, *arguments: str) -> list[str]:
    # Without optional locks it does not write to the repository.
    command = ("git", "--no-optional-locks", *arguments)
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=TIMEOUT_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return os.fsdecode(done.stdout).splitlines()
