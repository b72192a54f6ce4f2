"""Giving a new interpreter that an attempt has started what the attempt itself can import and ask for."""

import importlib
import sys
from functools import cache
from pathlib import Path

from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.bundles.loading.importer import FILE_PREFIX, file_of_module
from rayflow.client.execution_api import ExecutionApi
from rayflow.sdk.runtime import use_runtime
from rayflow.worker.folders import WorkerFolder
from rayflow.worker.reporting.output import record_secret


class ChildRuntime(ExecutionApi):
    """Gives a new interpreter the Variables and Connections that a DAG file reads as it loads."""

    def __init__(self, folder: WorkerFolder) -> None:
        api_url, token, *_ = folder.access.read_text().split("\n")
        super().__init__(api_url)
        self.token, self._folder = token, folder

    def hide(self, secret: str) -> None:
        record_secret(self._folder, secret)


@cache
def _enter(root: str, stubs: str) -> CodeScope:
    use_runtime(ChildRuntime(WorkerFolder(Path(stubs).parent)))
    scope = CodeScope(Path(root))
    scope.activate()
    return scope


def import_in_scope(name: str, root: str, stubs: str) -> None:
    """Import a module of the snapshot, in place of the stub of that name which calls this."""
    del sys.modules[name]
    scope = _enter(root, stubs)
    if name.startswith(FILE_PREFIX):
        scope.load(file_of_module(name))
    else:
        importlib.import_module(name)
