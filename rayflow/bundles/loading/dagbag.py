"""`DagBag`: the DAGs of a folder, loaded into this process, as teams do in their tests."""

import os
from pathlib import Path

from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.bundles.loading.extensions import admit
from rayflow.bundles.loading.local_folders import FolderScope, dag_folder_of
from rayflow.model.bundles import BundleOptions
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.serialization import serialize_dag
from rayflow.settings import settings

Location = str | os.PathLike[str]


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
    ) -> None:
        if include_examples or read_dags_from_db:
            raise ValueError("A DagBag holds only the DAGs of its folder: neither examples nor the database's")
        self.dag_folder = str(dag_folder or settings().bundle_folders["dags"])
        self.dags: dict[str, DAG] = {}
        self.import_errors: dict[str, str] = {}
        # By folder, so that each is searched once for its Airflow release.
        self.readings: dict[Path, BundleOptions] = {}
        if collect_dags:
            self.collect_dags(safe_mode=safe_mode)

    def collect_dags(self, dag_folder: Location | None = None, *, safe_mode: bool | None = None) -> list[DAG]:
        """Load a folder or a file afresh, and return its DAGs."""
        folder = dag_folder_of(path := Path(dag_folder or self.dag_folder))
        scope = FolderScope(folder, self.readings.get(folder))
        found = scope.discover(path, safe_mode)
        self.import_errors |= {str(folder / file): problem for file, problem in found.problems.items()}
        loaded: list[DAG] = []
        with scope:
            for file in found.files:
                self.import_errors.pop(str(folder / file), None)
                try:
                    loaded += self._add(scope, f"{folder.name}/{file}")
                except (Exception, SystemExit) as error:
                    self.import_errors[str(folder / file)] = scope.describe(error)
        if any(dag.airflow_version for dag in loaded):
            self.readings[folder] = scope.reading()
        return loaded

    def process_file(self, filepath: Location, only_if_updated: bool = True) -> list[DAG]:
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

    def get_dag(self, dag_id: str) -> DAG | None:
        return self.dags.get(dag_id)

    def size(self) -> int:
        return len(self.dags)
