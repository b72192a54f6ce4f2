"""`rayflow config`."""

import json
from typing import Any

from typer import Typer

from rayflow.cli.options import Format, Output, Url, client
from rayflow.model.errors import NotFoundError
from rayflow.settings import settings

app = Typer(help="Show the settings in force.", no_args_is_help=True)


@app.command("list")
def list_settings(section: str | None = None, output: Output = Format.TABLE, url: Url = None) -> None:
    """List the settings, with secrets masked."""
    sections = _sections(url, masked=True)
    if section and section not in sections:
        raise NotFoundError(f"There is no section {section!r}. Choose from {', '.join(sections)}.")
    sections = {section: sections[section]} if section else sections
    blocks = ("\n".join([f"[{name}]", *map(" = ".join, options.items())]) for name, options in sections.items())
    print(json.dumps(sections, indent=2) if output is Format.JSON else "\n\n".join(blocks))


@app.command()
def get_value(section: str, option: str, url: Url = None) -> None:
    """Print one setting. A server masks secrets, so they show only without --url."""
    if (value := _sections(url, masked=False).get(section, {}).get(option)) is None:
        raise NotFoundError(f"There is no setting [{section}] {option}")
    print(value)


def _sections(url: str | None, *, masked: bool) -> dict[str, dict[str, str]]:
    from rayflow.operations.configuration import shown_settings

    if not url:
        return shown_settings(settings(), masked=masked)
    sections = client(url).request(dict[str, Any], "GET", "/api/v2/config")["sections"]
    return {one["name"]: {option["key"]: option["value"] for option in one["options"]} for one in sections}
