"""DAGs' versions, sources, tags and statistics, and the settings."""

from dataclasses import dataclass
from itertools import starmap
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import PlainTextResponse

from rayflow.model.access import Right
from rayflow.model.api import rest
from rayflow.model.states import RunState
from rayflow.operations.configuration import shown_settings
from rayflow.operations.dags import catalog, run_code
from rayflow.operations.lookups import missing
from rayflow.server.auth.permissions import needs
from rayflow.server.inputs import MOST_VALUES, Listing, Number, Pattern
from rayflow.server.services import ServicesDep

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
def get_dag_versions(services: ServicesDep, dag_id: str, query: Annotated[VersionListing, Query()]) -> DagVersions:
    with services.database.read() as conn:
        return DagVersions(*catalog.list_versions(conn, dag_id, query.selection(services)))


@router.get("/dags/{dag_id}/dagVersions/{version_number}")
def get_dag_version(services: ServicesDep, dag_id: str, version_number: Number) -> rest.DagVersion:
    with services.database.read() as conn:
        return catalog.show_version(conn, dag_id, version_number)


@router.get("/dagSources/{dag_id}", response_model=DagSource)
def get_dag_source(
    services: ServicesDep, dag_id: str, version_number: Number | None = None, accept: Annotated[str, Header()] = ""
) -> DagSource | Response:
    """The file as it was when that version was made or, with no number, as new runs get it."""
    version, content = run_code.read_source(services.database, services.storage, dag_id, version_number)
    if accept.startswith("text/plain"):
        return PlainTextResponse(content)
    return DagSource(dag_id, version.dag_display_name, version.version_number, content)


@router.get("/dagTags")
def get_dag_tags(services: ServicesDep, query: Annotated[TagListing, Query()]) -> Tags:
    with services.database.read() as conn:
        return Tags(*catalog.list_tags(conn, query.selection(services)))


@router.get("/dagStats")
def get_dag_stats(
    services: ServicesDep, dag_ids: Annotated[list[str] | None, Query(max_length=MOST_VALUES)] = None
) -> AllStats:
    with services.database.read() as conn:
        found = catalog.count_runs(conn, dag_ids or ())
    stats = [DagStats(one.dag_id, one.display_name, list(starmap(StateCount, one.by_state.items()))) for one in found]
    return AllStats(stats, len(stats))


@router.get("/config", tags=["Config"])
@needs(Right.ADMINISTER)
def get_config(services: ServicesDep, section: str | None = None) -> dict[str, Any]:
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
def get_config_value(services: ServicesDep, section: str, option: str) -> dict[str, Any]:
    (found,) = get_config(services, section)["sections"]
    found["options"] = [one for one in found["options"] if one["key"] == option] or missing("option", option, section)
    return {"sections": [found]}
