"""Code that people send: uploaded bundles, and what the Python client ships."""

import hmac
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import IO, Annotated, Any, Literal, cast

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from pydantic import Field

from rayflow.bundles import uploads
from rayflow.bundles.listing.limits import limits_of
from rayflow.bundles.snapshots import archives
from rayflow.model.access import Right, User
from rayflow.model.api import rest
from rayflow.model.bundles import Bundle, BundleOptions, GitState, Provenance, SnapshotLimits, SnapshotReply, Trial
from rayflow.operations import serializers
from rayflow.operations.auth import audit, ownership
from rayflow.operations.dags import run_code, shipping
from rayflow.operations.lookups import find_dag
from rayflow.operations.runs import history, resuming
from rayflow.operations.secrets import run_environments
from rayflow.server.api.runs.dag_runs import TriggerBody
from rayflow.server.auth.permissions import needs, only_reads
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.inputs import Body, Text
from rayflow.server.services import Services, ServicesDep
from rayflow.server.transport import exchange
from rayflow.server.transport.streaming import streamed

router = APIRouter(tags=["Bundle"])

SNAPSHOT_ID = r"^[0-9a-f]{32}$"
SnapshotId = Annotated[str, Path(pattern=SNAPSHOT_ID)]
ZIP_BODY: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}


async def _zip(services: ServicesDep, http: Request) -> AsyncIterator[IO[bytes]]:
    limits = services.settings.dag_processor
    most = (limits.max_snapshot_mib << 20) + limits.max_snapshot_files * uploads.MANIFEST_ROOM
    async with exchange.current.get().body(http, most, "[dag_processor] max_snapshot_mib", is_zip=True) as file:
        yield file


Zip = Annotated[IO[bytes], Depends(_zip)]


@dataclass
class Bundles:
    bundles: list[Bundle]


def _receipt(services: Services, user: User, snapshot_id: str) -> str:
    """Make the proof that a user has sent a snapshot's manifest, and so has its files."""
    return services.task_tokens.sign(f"snapshot {snapshot_id} {user.username}")


class GitBody(Body):
    commit: Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]
    is_dirty: bool


class CodeBody(Body):
    snapshot_id: Annotated[str, Field(pattern=SNAPSHOT_ID)]
    file: Text
    git: GitBody | None = None
    receipt: Annotated[str | None, Field(description="From the reply that gave the snapshot's id")] = None

    def try_out(self, services: Services, user: User, env: str | None) -> Trial:
        # Anyone can learn a snapshot's id, and two teams may well send the very same code.
        if not hmac.compare_digest((self.receipt or "").encode(), _receipt(services, user, self.snapshot_id).encode()):
            with services.database.read() as conn:
                ownership.require_snapshot(conn, user.reach, self.snapshot_id)
        database, secrets = services.database, services.secrets_store
        return shipping.try_out(database, services.storage, secrets, self.snapshot_id, self.file, env, user.team)

    def provenance(self, user: User, *, is_submission: bool) -> Provenance:
        git = GitState(self.git.commit, self.git.is_dirty) if self.git else None
        return Provenance(user.username, is_submission, git, user.team)


class SubmissionBody(CodeBody, TriggerBody):
    env: dict[str, str] = {}
    resume: Annotated[
        Text | None, Field(description="An ended run of the DAG, whose unchanged results to take over")
    ] = None


class DeploymentBody(CodeBody):
    replace: bool = False


@router.get("/bundles")
def get_bundles(services: ServicesDep) -> Bundles:
    with services.database.read() as conn:
        return Bundles(shipping.list_bundles(conn, services.settings))


@router.put("/bundles/{name}", openapi_extra=ZIP_BODY)
@needs(Right.SUBMIT)
@checks_team
def put_bundle(
    services: ServicesDep,
    http: Request,
    name: str,
    content: Zip,
    airflow_version: Annotated[int | None, Query(ge=2, le=3)] = None,
    replace: bool = False,
) -> Bundle:
    """Sets the bundle's code, which the processor then reads as it does a folder. Another user's needs `replace`."""
    shipping.check_upload_name(services.settings, name)
    options = BundleOptions(cast(Literal[2, 3] | None, airflow_version))
    snapshot = archives.store(services.settings, services.storage, content, options)
    with services.database.write() as conn:
        displaced = shipping.put_upload(conn, name, snapshot.id, http.auth, replace=replace)
        audit.note(snapshot_id=snapshot.id, replaced_user=displaced)
    return Bundle(name, "upload", http.auth.team)


@router.delete("/bundles/{name}", status_code=204)
@needs(Right.SUBMIT)
@checks_team
def delete_bundle(services: ServicesDep, http: Request, name: str) -> None:
    with services.database.write() as conn:
        shipping.delete_upload(conn, name, http.auth.reach)


@router.get("/snapshots/limits")
@needs(Right.SUBMIT)
def get_snapshot_limits(services: ServicesDep) -> SnapshotLimits:
    return limits_of(services.settings)


@router.post("/snapshots", openapi_extra=ZIP_BODY)
@needs(Right.SUBMIT)
@only_reads
def offer_snapshot(
    services: ServicesDep, http: Request, content: Zip, base: Annotated[str | None, Query(pattern=SNAPSHOT_ID)] = None
) -> SnapshotReply:
    """Takes a manifest and some of its files, and says which it still lacks. Nothing uses it until it is submitted."""
    reply = uploads.accept(services.storage, content, base, limits_of(services.settings))
    reply.receipt = reply.snapshot_id and _receipt(services, http.auth, reply.snapshot_id)
    return reply


@router.get("/snapshots/{snapshot_id}", response_class=Response)
@needs(Right.SUBMIT)
def get_snapshot(services: ServicesDep, http: Request, snapshot_id: SnapshotId) -> Response:
    """A zip of every file, data included."""
    with services.database.read() as conn:
        ownership.require_snapshot(conn, http.auth.reach, snapshot_id)
    return streamed(archives.export(services.storage, snapshot_id), "application/zip")


@router.get("/dags/{dag_id}/snapshots/{snapshot_id}")
def get_code_files(services: ServicesDep, http: Request, dag_id: str, snapshot_id: SnapshotId) -> run_code.CodeFiles:
    """The files that an attempt with this `snapshot_id` ran. Only those who may submit code get more than the DAG's."""
    return run_code.list_files(services.database, services.storage, dag_id, snapshot_id, http.auth)


@router.get("/dags/{dag_id}/snapshots/{snapshot_id}/{path:path}", response_class=Response)
def get_code_file(services: ServicesDep, http: Request, dag_id: str, snapshot_id: SnapshotId, path: str) -> Response:
    content = run_code.read_file(services.storage, get_code_files(services, http, dag_id, snapshot_id), path, http.auth)
    return Response(content, media_type="application/octet-stream")


@router.post("/submissions", status_code=201)
@needs(Right.SUBMIT)
@checks_team
def submit_dag(services: ServicesDep, http: Request, body: SubmissionBody) -> rest.Submission:
    audit.note(env=sorted(body.env))
    env = run_environments.seal(services.secrets_store, body.env)
    trial = body.try_out(services, http.auth, env)
    (spec,), provenance = trial.dags, body.provenance(http.auth, is_submission=True)
    with services.database.write() as conn:
        request = body.request(conn, services, http.auth, spec.header)
        if body.resume is not None:
            has_conf = body.conf is not None
            request, warnings = resuming.prepare(
                conn,
                services.secrets_store,
                spec,
                request,
                body.resume,
                body.env,
                has_conf=has_conf,
                team=provenance.team,
            )
            trial.warnings.extend(warnings)
        run = shipping.submit(
            conn,
            spec,
            trial.snapshot_id or body.snapshot_id,
            provenance,
            request,
            env,
            services.secrets_store,
            date_by_default=body.is_undated,
            resumed_from=body.resume,
        )
        reply = history.show_run(conn, run.dag_id, run.run_id)
    return rest.Submission(run=reply, warnings=trial.warnings)


@router.post("/deployments", status_code=201)
@needs(Right.SUBMIT)
@checks_team
def deploy_dag(services: ServicesDep, http: Request, body: DeploymentBody) -> rest.Deployment:
    """Taking the place of another user's deployment needs `replace`."""
    trial, provenance = body.try_out(services, http.auth, None), body.provenance(http.auth, is_submission=False)
    with services.database.write() as conn:
        snapshot_id = trial.snapshot_id or body.snapshot_id
        displaced = shipping.deploy(conn, trial, snapshot_id, provenance, http.auth.reach, replace=body.replace)
        audit.note(dag_id=(dag_id := trial.dags[0].header.dag_id), replaced_user=displaced)
        return rest.Deployment(dag=serializers.dag(find_dag(conn, dag_id), services.settings), warnings=trial.warnings)
