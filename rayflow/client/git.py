"""Which commit a project is at."""

import subprocess
from pathlib import Path

from rayflow.model.bundles import GitState

PATIENCE_SECONDS = 20
# Without optional locks it does not write to the repository.
STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=normal", "--", ".")


def git_state(root: Path) -> GitState | None:
    """None outside a repository, before its first commit, and without git."""
    try:
        done = subprocess.run(STATUS, cwd=root, capture_output=True, timeout=PATIENCE_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next(line.split()[-1] for line in lines if line.startswith("# branch.oid"))
    return None if commit == "(initial)" else GitState(commit, any(not line.startswith("#") for line in lines))
