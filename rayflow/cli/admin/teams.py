"""`rayflow teams`."""

import math
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, BadParameter, Option, Typer

from rayflow.cli.options import Format, Output, Url, client
from rayflow.cli.output import say, show
from rayflow.model.api.rest_teams import TypeQuota

app = Typer(help="Keep teams, which share the cluster's GPUs.", no_args_is_help=True)


def _finite(number: float | None) -> float | None:
    if number is not None and not math.isfinite(number):
        raise BadParameter(f"{number} is not a finite number")
    return number


def _number(number: float | None) -> str:
    return "" if number is None else f"{number:g}"


def _terms(quota: TypeQuota) -> str:
    limits = (("max", quota.max_gpus), ("weight", quota.weight))
    given = ", ".join(f"{name} {number:g}" for name, number in limits if number is not None)
    return f"{quota.accelerator_type}: {quota.gpus:g}" + (f" ({given})" if given else "")


Name = Annotated[str, Argument(metavar="NAME")]
COLUMNS: dict[str, Callable[[Any], object]] = {
    "name": lambda team: team.name,
    "gpus": lambda team: _number(team.gpus),
    "max_gpus": lambda team: _number(team.max_gpus),
    "weight": lambda team: _number(team.weight),
    "by_type": lambda team: list(map(_terms, team.by_type)),
    "members": lambda team: team.members,
}
USE_COLUMNS: dict[str, Callable[[Any], object]] = {
    "used": lambda team: _number(team.use.used_gpus),
    "borrowed": lambda team: _number(team.use.borrowed_gpus),
    "queued_tasks": lambda team: team.use.queued_tasks,
    "queued_gpus": lambda team: _number(team.use.queued_gpus),
}


@app.command("list")
def list_teams(output: Output = Format.TABLE, url: Url = None) -> None:
    """List the teams, with their quotas and members, and the GPUs that each uses, borrows and waits for."""
    teams = client(url).teams()
    has_use = all(team.use for team in teams)
    columns = COLUMNS | USE_COLUMNS if has_use else COLUMNS
    show(teams, output, columns, if_empty="No teams, so everyone shares the cluster as one.")
    if not has_use:
        say("No scheduler is answering, so what the teams use is not known.", output)


@app.command("set")
def set_team(
    name: Name,
    gpus: Annotated[float | None, Option(metavar="N", callback=_finite, help="Its guaranteed share.")] = None,
    max_gpus: Annotated[float | None, Option(metavar="N", callback=_finite, help="Its ceiling.")] = None,
    no_max_gpus: Annotated[bool, Option("--no-max-gpus", help="Lift the ceiling.")] = False,
    weight: Annotated[float | None, Option(metavar="W", callback=_finite, help="Its part of what is idle.")] = None,
    accelerator_type: Annotated[str | None, Option(metavar="TYPE", help="Set these for this type alone.")] = None,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Create or change a team. What is left out stays as it was."""
    if no_max_gpus and max_gpus is not None:
        raise BadParameter("Give --max-gpus or --no-max-gpus, not both")
    given = {"gpus": gpus, "max_gpus": max_gpus, "weight": weight}
    changes: dict[str, float | None] = {field: number for field, number in given.items() if number is not None}
    if no_max_gpus:
        changes["max_gpus"] = None
    team = client(url).set_team(name, accelerator_type, **changes)
    show([team], output, COLUMNS)


@app.command()
def delete(
    name: Name,
    accelerator_type: Annotated[str | None, Option(metavar="TYPE", help="Drop only its terms for this type.")] = None,
    url: Url = None,
) -> None:
    """Delete a team that has no users, DAGs, secrets or unfinished runs left."""
    client(url).delete_team(name, accelerator_type)
