"""`rayflow.Client`: submitting and deploying DAGs from Python."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any

from rayflow.bundles.listing.git import git_state
from rayflow.bundles.loading.importer import module_name_of
from rayflow.bundles.projects import ProjectChoice
from rayflow.bundles.uploads import offer
from rayflow.client import rest, resuming
from rayflow.client.comparing import Comparing
from rayflow.client.credentials import log_in_to
from rayflow.client.pickled_dag import PickledDag, pickle_dag
from rayflow.client.runs import Run
from rayflow.client.shipment import Shipment
from rayflow.model.access import ADMIN
from rayflow.model.api.rest import Dag, Deployment, Submission
from rayflow.model.bundles import SnapshotReply
from rayflow.model.errors import InvalidError, RayflowError
from rayflow.sdk.definitions.dag import DAG
from rayflow.settings import settings

MOST_OFFERS = 3


class Client(Comparing):
    """Submits, deploys and triggers DAGs on a server.

    What is left out comes from RAYFLOW_URL, RAYFLOW_TOKEN, RAYFLOW_USERNAME, RAYFLOW_PASSWORD, `rayflow login` and the
    settings.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        username: str | None = None,
        password: str | None = None,
        token: str | None = None,
    ) -> None:
        url = url or os.environ.get("RAYFLOW_URL") or settings().api_url
        if password is None and token is None:
            super().__init__(url, **log_in_to(url, username))
        else:
            super().__init__(url, username=username or ADMIN, password=password, token=token)

    def submit(
        self,
        dag: DAG,
        conf: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        logical_date: datetime | None = None,
        project: ProjectChoice = None,
        include: Iterable[str | Path] = (),
        env: Mapping[str, str] | None = None,
        tags: Sequence[str] = (),
        priority: int = 0,
        resume: Run | str | None = None,
    ) -> Run:
        """Ship the DAG with its project and run it once, whatever its schedule.

        `include` names further files and folders to ship, and `env` the run's own environment variables.
        A higher `priority` puts the run ahead of its team's other work.
        `resume` is an ended run of the DAG, or its id. What succeeded in it and has not changed is taken over.
        """
        for name, value in (env or {}).items():
            if not isinstance(value, str):
                raise InvalidError(f"The variable {name} of env must be text, not {type(value).__name__}")
        pickled, code = self._ship(dag, project, include)
        body = rest.run_request(conf, run_id, logical_date, tags, priority) | code | {"env": dict(env or {})}
        if resume is not None:
            body["resume"] = resuming.id_to_resume(resume, dag.dag_id)
        reply = self.request(Submission, "POST", rest.path_of("submissions"), body)
        _warn([*pickled.warnings, *reply.warnings])
        module = ModuleType(module_name_of(pickled.file))
        vars(module).update(pickled.classes)
        return Run(self, reply.run, {module.__name__: module})

    def deploy(
        self, dag: DAG, *, project: ProjectChoice = None, include: Iterable[str | Path] = (), replace: bool = False
    ) -> Dag:
        """Ship the DAG with its project and put it on its schedule. Taking another user's place needs `replace`."""
        pickled, code = self._ship(dag, project, include)
        reply = self.request(Deployment, "POST", rest.path_of("deployments"), code | {"replace": replace})
        _warn([*pickled.warnings, *reply.warnings])
        return reply.dag

    def trigger(
        self,
        dag_id: str,
        conf: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        logical_date: datetime | None = None,
        tags: Sequence[str] = (),
        priority: int = 0,
    ) -> Run:
        """Run code that the server already has."""
        run = self.create_run(dag_id, conf=conf, run_id=run_id, logical_date=logical_date, tags=tags, priority=priority)
        if self.dag(dag_id).is_paused:
            _warn([f"The DAG is paused, so the run waits for: client.set_paused({dag_id!r}, False)"])
        return Run(self, run)

    def attach(self, dag_id: str, run_id: str) -> Run:
        """Follow a run that was started elsewhere."""
        return Run(self, self.run(dag_id, run_id))

    def latest(self, dag_id: str) -> Run:
        """Return the DAG's newest successful run."""
        return Run(self, resuming.newest_success(self, dag_id))

    def _ship(
        self, dag: DAG, project: ProjectChoice, include: Iterable[str | Path]
    ) -> tuple[PickledDag, dict[str, Any]]:
        """Pickle and upload a DAG. Return it with what the server needs in order to find it."""
        if not isinstance(dag, DAG):
            raise InvalidError(f"{dag!r} is not a DAG. A function under @dag has to be called.")
        shipment = Shipment(dag, project)
        with ThreadPoolExecutor(1) as background:
            git = shipment.root and background.submit(git_state, shipment.root)
            pickled = pickle_dag(dag, shipment, include, self.snapshot_limits())
            snapshot_id, receipt = self._upload(shipment)
            shipment.remember(snapshot_id)
        return pickled, {
            "snapshot_id": snapshot_id,
            "receipt": receipt,
            "file": pickled.file,
            "git": git and git.result(),
        }

    def _upload(self, shipment: Shipment) -> tuple[str, str | None]:
        sending = shipment.likely_new()
        query = {"base": shipment.index.snapshot_id} if shipment.index.snapshot_id else None
        for _ in range(MOST_OFFERS):
            reply = self.request(
                SnapshotReply, "POST", rest.path_of("snapshots"), offer(shipment.files, sending), query
            )
            if reply.snapshot_id:
                return reply.snapshot_id, reply.receipt
            sending = set(reply.lacking)
        raise RayflowError("The server's storage does not keep the files that it is sent")


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)
