"""`DagBag`: the DAGs of a folder, loaded into this process, as teams do in their tests."""

import os
import time
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.bundles.loading.extensions import admit
from rayflow.bundles.loading.local_folders import FolderScope, dag_folder_of
from rayflow.model.bundles import BundleOptions
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.serialization import serialize_dag
from rayflow.settings import settings

Location = str | os.PathLike[str]


class FileLoadStat(NamedTuple):
    file: str
    duration: timedelta
    dag_num: int
    task_num: int
    dags: str


class DagBag:
    """Loads the DAGs of a folder into this process.

    `dags` has the DAGs by id, and `import_errors` what is wrong with each file that has none there.
    """

    def __init__(
        self,
        dag_folder: Location | None = None,
        include_examples: bool = False,
        safe_mode: bool | None = None,
        read_dags_from_db: bool = False,
        collect_dags: bool = True,
        *,
        load_op_links: bool = True,
        bundle_path: Location | None = None,
        bundle_name: str | None = None,
    ) -> None:
        """The last three are Airflow's, and change nothing: a file's links and its folder's modules always load."""
        if include_examples or read_dags_from_db:
            raise ValueError("A DagBag holds only the DAGs of its folder: neither examples nor the database's")
        self.dag_folder = str(dag_folder or settings().bundle_folders["dags"])
        self.dags: dict[str, DAG] = {}
        self.import_errors: dict[str, str] = {}
        self.dagbag_stats: list[FileLoadStat] = []
        # By folder, so that each is searched once for its Airflow release.
        self.readings: dict[Path, BundleOptions] = {}
        if collect_dags:
            self.collect_dags(safe_mode=safe_mode)

    def collect_dags(
        self, dag_folder: Location | None = None, only_if_updated: bool = True, *, safe_mode: bool | None = None
    ) -> list[DAG]:
        """Load a folder or a file afresh, and return its DAGs."""
        folder = dag_folder_of(path := Path(dag_folder or self.dag_folder), self.readings)
        scope = FolderScope(folder, self.readings.get(folder))
        found = scope.discover(path, safe_mode)
        self.import_errors |= {str(folder / file): problem for file, problem in found.problems.items()}
        loaded: list[DAG] = []
        if definition_context.ambient:
            scope.activate()  # For good, so that a test imports and patches the very modules that the DAGs use.
        with scope:
            for file in found.files:
                self.import_errors.pop(str(folder / file), None)
                started, dags = time.monotonic(), []
                try:
                    dags = self._add(scope, f"{folder.name}/{file}")
                except (Exception, SystemExit) as error:
                    self.import_errors[str(folder / file)] = scope.describe(error)
                took, ids = timedelta(seconds=time.monotonic() - started), str([dag.dag_id for dag in dags])
                self.dagbag_stats.append(
                    FileLoadStat(f"/{file}", took, len(dags), sum(len(d.tasks) for d in dags), ids)
                )
                loaded += dags
        if any(dag.airflow_version for dag in loaded):
            self.readings[folder] = scope.reading()
        return loaded

    def process_file(self, filepath: Location, only_if_updated: bool = True, safe_mode: bool = True) -> list[DAG]:
        return self.collect_dags(filepath)

    def _add(self, scope: CodeScope, file: str) -> list[DAG]:
        admitted = admit(scope, file, scope.load(file))
        if admitted.violations:
            self.import_errors[str(scope.root / file)] = "\n".join(admitted.violations)
        dags = admitted.dags
        for dag_id, dag in dags.items():
            serialize_dag(dag, file)
            if (first := self.dags.get(dag_id, dag).fileloc) != dag.fileloc:
                raise ValueError(f"The DAG id {dag_id!r} is also used in {first}")
        self.dags |= dags
        return list(dags.values())

    @property
    def dag_ids(self) -> list[str]:
        return list(self.dags)

    def get_dag(self, dag_id: str, session: object = None) -> DAG | None:
        return self.dags.get(dag_id)

    def size(self) -> int:
        return len(self.dags)
