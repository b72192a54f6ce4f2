"""Pools."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from rayflow.model.api import rest
from rayflow.model.errors import InvalidError
from rayflow.operations import pools
from rayflow.server.auth.team_guard import has_no_team
from rayflow.server.inputs import LARGEST_INT, Edit, Listing, Pattern, Text
from rayflow.server.services import ServicesDep

router = APIRouter(prefix="/pools", tags=["Pool"])

Slots = Annotated[int, Field(ge=pools.UNLIMITED, le=LARGEST_INT, description="-1 is unlimited")]


class PoolListing(Listing):
    pool_name_pattern: Pattern | None = None


class PoolOptions(Edit):
    description: Text | None = None
    include_deferred: bool | None = None
    counts_gpus: bool | None = None
    team_name: None = None


class PoolBody(PoolOptions):
    name: Text
    slots: Slots


class PoolPatch(PoolOptions):
    pool: Text | None = None
    slots: Slots | None = None


@dataclass
class Pools:
    pools: list[rest.Pool]
    total_entries: int


@router.get("")
def get_pools(services: ServicesDep, query: Annotated[PoolListing, Query()]) -> Pools:
    with services.database.read() as conn:
        return Pools(*pools.list_pools(conn, query.selection(services)))


@router.post("", status_code=201)
@has_no_team
def post_pool(services: ServicesDep, body: PoolBody) -> rest.Pool:
    with services.database.write() as conn:
        flags = {"include_deferred": bool(body.include_deferred), "counts_gpus": bool(body.counts_gpus)}
        pools.add_pool(conn, body.name, body.slots, body.description, **flags)
        return pools.show_pool(conn, body.name)


@router.get("/{pool_name:path}")
def get_pool(services: ServicesDep, pool_name: str) -> rest.Pool:
    with services.database.read() as conn:
        return pools.show_pool(conn, pool_name)


@router.patch("/{pool_name:path}")
@has_no_team
def patch_pool(
    services: ServicesDep, pool_name: str, body: PoolPatch, update_mask: Annotated[list[str] | None, Query()] = None
) -> rest.Pool:
    if body.pool not in (None, pool_name):
        raise InvalidError("The name in the body differs from the one in the URL. A pool cannot be renamed.")
    changes = body.changes(update_mask, ["slots", "description", "include_deferred", "counts_gpus"])
    with services.database.write() as conn:
        pools.edit_pool(conn, pool_name, changes, body.version)
        return pools.show_pool(conn, pool_name)


@router.delete("/{pool_name:path}", status_code=204)
@has_no_team
def delete_pool(services: ServicesDep, pool_name: str) -> None:
    with services.database.write() as conn:
        pools.delete_pool(conn, pool_name)
