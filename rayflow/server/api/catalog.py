"""DAGs' versions, sources, tags and statistics, and the settings."""

from dataclasses import dataclass
from importlib.util import decode_source
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import PlainTextResponse

from rayflow.bundles.snapshots.manifests import read_content, read_manifest
from rayflow.model.access import Right
from rayflow.model.api import rest
from rayflow.model.api.selection import ANY
from rayflow.model.states import RunState
from rayflow.operations import serializers
from rayflow.operations.configuration import shown_settings
from rayflow.operations.lookups import find_dag, missing
from rayflow.operations.specs import SpecReader
from rayflow.server.api.inputs import MOST_VALUES, Listing, Number, Pattern
from rayflow.server.auth.permissions import needs
from rayflow.server.services import Context, Services
from rayflow.store.definitions import dags, versions
from rayflow.store.runs import dag_runs

router = APIRouter(tags=["DAG"])


class VersionListing(Listing):
    version_number: Number | None = None
    bundle_version: str | None = None


class TagListing(Listing):
    tag_name_pattern: Pattern | None = None


@dataclass
class DagVersions:
    dag_versions: list[rest.DagVersion]
    total_entries: int


@dataclass
class DagSource:
    dag_id: str
    dag_display_name: str
    version_number: int
    content: str


@dataclass
class Tags:
    tags: list[str]
    total_entries: int


@dataclass
class StateCount:
    state: RunState
    count: int


@dataclass
class DagStats:
    dag_id: str
    dag_display_name: str
    stats: list[StateCount]


@dataclass
class AllStats:
    dags: list[DagStats]
    total_entries: int


@router.get("/dags/{dag_id}/dagVersions")
def get_dag_versions(services: Context, dag_id: str, query: Annotated[VersionListing, Query()]) -> DagVersions:
    with services.database.read() as conn:
        if dag_id != ANY:
            find_dag(conn, dag_id)
        (rows, total), specs = versions.list_versions(conn, query.selection(services, dag_id=dag_id)), SpecReader(conn)
        return DagVersions([serializers.version(row, specs.dag_name(row.version_id)) for row in rows], total)


@router.get("/dags/{dag_id}/dagVersions/{version_number}")
def get_dag_version(services: Context, dag_id: str, version_number: Number) -> rest.DagVersion:
    found = get_dag_versions(services, dag_id, VersionListing(version_number=version_number)).dag_versions
    return found[0] if found else missing("version", version_number, f"DAG {dag_id!r}")


def snapshot_of(services: Services, dag_id: str, version_number: int | None) -> tuple[rest.DagVersion, str]:
    """With no number, the latest version and the snapshot that new runs get."""
    with services.database.read() as conn:
        dag = find_dag(conn, dag_id)
    version = get_dag_version(services, dag_id, dag.version_number if version_number is None else version_number)
    return version, dag.snapshot_id if version_number is None and not dag.is_stale else version.bundle_version


@router.get("/dagSources/{dag_id}", response_model=DagSource)
def get_dag_source(
    services: Context, dag_id: str, version_number: Number | None = None, accept: Annotated[str, Header()] = ""
) -> DagSource | Response:
    """The file as it was when that version was made or, with no number, as new runs get it."""
    version, snapshot_id = snapshot_of(services, dag_id, version_number)
    with services.database.read() as conn:
        file = versions.get_spec(conn, version.id.int).header.file
    files = read_manifest(services.storage, snapshot_id)
    content = decode_source(read_content(services.storage, (files.get(file) or missing("file", file)).digest))
    if accept.startswith("text/plain"):
        return PlainTextResponse(content)
    return DagSource(dag_id, version.dag_display_name, version.version_number, content)


@router.get("/dagTags")
def get_dag_tags(services: Context, query: Annotated[TagListing, Query()]) -> Tags:
    with services.database.read() as conn:
        rows, total = dags.list_tags(conn, query.selection(services))
    return Tags([row.name for row in rows], total)


@router.get("/dagStats")
def get_dag_stats(
    services: Context, dag_ids: Annotated[list[str] | None, Query(max_length=MOST_VALUES)] = None
) -> AllStats:
    with services.database.read() as conn:
        rows = dag_runs.count_by_state(conn, dag_ids or ())
    names = {dag_id: serializers.header_of(header).display_name or dag_id for dag_id, header, _, _ in rows}
    counts = {(dag_id, state): count for dag_id, _, state, count in rows}
    dags = [DagStats(id, name, [StateCount(s, counts.get((id, s), 0)) for s in RunState]) for id, name in names.items()]
    return AllStats(dags, len(dags))


@router.get("/config", tags=["Config"])
@needs(Right.ADMINISTER)
def get_config(services: Context, section: str | None = None) -> dict[str, Any]:
    """With secrets masked."""
    sections = shown_settings(services.settings)
    chosen = sections if section is None else {section: sections.get(section) or missing("section", section)}
    return {
        "sections": [
            {"name": name, "options": [{"key": key, "value": value} for key, value in options.items()]}
            for name, options in chosen.items()
        ]
    }


@router.get("/config/section/{section}/option/{option}", tags=["Config"])
@needs(Right.ADMINISTER)
def get_config_value(services: Context, section: str, option: str) -> dict[str, Any]:
    (found,) = get_config(services, section)["sections"]
    found["options"] = [one for one in found["options"] if one["key"] == option] or missing("option", option, section)
    return {"sections": [found]}
