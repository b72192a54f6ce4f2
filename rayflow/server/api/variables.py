"""Variables."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BeforeValidator

from rayflow.model.access import Right
from rayflow.model.api import rest
from rayflow.model.errors import InvalidError
from rayflow.operations.lookups import missing
from rayflow.server.auth.permissions import needs
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.inputs import Listing, Pattern, SecretEdit, Text
from rayflow.server.services import Secrets, ServicesDep

router = APIRouter(prefix="/variables", tags=["Variable"])


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


class VariableListing(Listing):
    variable_key_pattern: Pattern | None = None


class VariableBody(SecretEdit):
    key: Text
    value: Annotated[str, BeforeValidator(_as_text, json_schema_input_type=Any)]
    description: Text | None = None


@dataclass
class Variables:
    variables: list[rest.Variable]
    total_entries: int


@router.get("")
@needs(Right.OPERATE)
def get_variables(services: ServicesDep, secrets: Secrets, query: Annotated[VariableListing, Query()]) -> Variables:
    return Variables(*secrets.list_variables(query.selection(services)))


@router.post("", status_code=201)
@needs(Right.CONFIGURE)
@checks_team
def post_variable(secrets: Secrets, body: VariableBody) -> rest.Variable:
    return secrets.add_variable(body.key, body.value, body.description, body.team_name)


@router.get("/{variable_key:path}")
@needs(Right.OPERATE)
def get_variable(secrets: Secrets, variable_key: str) -> rest.Variable:
    return secrets.show_variable(variable_key)


@router.patch("/{variable_key:path}")
@needs(Right.CONFIGURE)
@checks_team
def patch_variable(
    secrets: Secrets,
    variable_key: str,
    body: VariableBody,
    update_mask: Annotated[list[str] | None, Query()] = None,
) -> rest.Variable:
    if body.key != variable_key:
        raise InvalidError("The key in the body differs from the one in the URL. A variable cannot be renamed.")
    return secrets.edit_variable(variable_key, body.changes(update_mask, ["value", "description"]), body.version)


@router.delete("/{variable_key:path}", status_code=204)
@needs(Right.CONFIGURE)
@checks_team
def delete_variable(secrets: Secrets, variable_key: str) -> None:
    if not secrets.delete_variable(variable_key):
        missing("variable", variable_key)
