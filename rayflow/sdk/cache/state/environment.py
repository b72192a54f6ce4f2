"""Which environment variables can bear on a result, and which only tell where and when an attempt runs."""

import os
import re
from collections.abc import Mapping
from functools import cache

import psutil

from rayflow.model.masking import is_sensitive

# Rayflow sets these from a task's request, and a probe, which holds no resources, has other values.
FROM_REQUEST = frozenset({"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "OMP_NUM_THREADS"})
# A gang's ranks have these too.
FROM_RANK = re.compile(r"(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(GLOO|NCCL)_SOCKET_IFNAME")
# These differ between workers, between starts of one installation, or between the images of CPU and GPU nodes.
INCIDENTAL = re.compile(
    r"""
    (AIRFLOW_CTX|RAY|RAYFLOW(?!_VAR_|_CONN_)|KUBERNETES|SLURM|SSH|XDG|SYSTEMD|DBUS|TERM|TMUX|VSCODE|PYTEST)_.*
    | .*_SERVICE_(HOST|PORT.*) | .*_PORT_\d+_(TCP|UDP).*
    | _ | PWD | OLDPWD | SHLVL | HOSTNAME | TERM | TMUX | STY | DISPLAY | WINDOWID | COLUMNS | LINES | TMPDIR
    | INVOCATION_ID | JOURNAL_STREAM | NOTIFY_SOCKET | SPT_NOENV | NVIDIA_.* | NV_.* | NVARCH
    | PATH | (LD_)?LIBRARY_PATH | CUDA_(HOME|PATH|VERSION) | NCCL_VERSION
    """,
    re.VERBOSE,
)
# Compiled code reads these, or a library as it loads, which a template may have done before the attempt began.
READ_UNSEEN = re.compile(
    r"(PYTHON|LD_|LC_|OMP_|MKL_|OPENBLAS_|NPY_|NUMBA_|ARROW_|POLARS_|CUDA_|CUBLAS_|CUDNN_|NVIDIA_|TORCH|PYTORCH_"
    r"|TF_|KERAS_|XLA_|JAX_|HF_|TRANSFORMERS_|SKLEARN_|SCIPY_|PANDAS_).*|TZ|LANG"
)
# In the paths that Ray gives a `runtime_env`.
RAY_SESSION = re.compile(r"/session_[\d_-]+/")


@cache
def started_with() -> Mapping[str, str]:
    """Return the variables that this process, or the one that it is a fork of, was given, but for incidental ones."""
    given = psutil.Process().environ()
    return {name: RAY_SESSION.sub("/", value) for name, value in given.items() if not INCIDENTAL.fullmatch(name)}


class Environment:
    """The variables as they are before the task runs."""

    def __init__(self, of_run: Mapping[str, str], *, is_gang: bool) -> None:
        self.found = dict(os.environ)
        self._of_run, self._is_gang = of_run, is_gang
        # Without what libraries have set, which depends on whether a template had imported them.
        given = started_with()
        self.given = {name: given[name] for name in given if not self.is_from_request(name)} | {**of_run}

    def is_from_request(self, name: str) -> bool:
        return name not in self._of_run and (name in FROM_REQUEST or bool(self._is_gang and FROM_RANK.fullmatch(name)))

    def is_incidental(self, name: str) -> bool:
        return self.is_from_request(name) or (name not in self._of_run and bool(INCIDENTAL.fullmatch(name)))

    def read_unseen(self) -> list[str]:
        """Return the variables that count even if the task is not seen to read them. Tokens change no result."""
        return sorted(name for name in self.given if READ_UNSEEN.fullmatch(name) and not is_sensitive(name))
