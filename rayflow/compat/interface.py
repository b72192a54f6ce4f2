"""The modules and names that Airflow has, as recorded from its releases 2.7, 2.11, 3.0 and 3.3."""

from collections import defaultdict
from functools import cache
from pathlib import Path

# The packages of Airflow's own servers, which plugins import from. Their modules and names are not recorded.
SERVERS = frozenset({"api_connexion", "api_fastapi", "api_internal", "auth", "cli", "www"})
ANY_NAME = "*"


@cache
def recorded() -> dict[str, dict[str, str | None]]:
    """Return each module's names, and the path of any that has moved. With `ANY_NAME`, it is the new module's."""
    table: dict[str, dict[str, str | None]] = defaultdict(dict)
    for line in Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("#"):
            continue
        modules, _, listed = line.partition(":")
        module, _, target = modules.partition(" > ")
        names = table[f"airflow.{module}".removesuffix(".")]
        for old, _, new in (name.partition("=") for name in listed.split()):
            if target:
                names[old] = f"airflow.{target}" if old == ANY_NAME else f"airflow.{target}.{new or old}"
            else:
                names.setdefault(old, None)
    for module in list(table):
        while module := module.rpartition(".")[0]:
            table.setdefault(module, {})
    return dict(table)


def is_of_a_server(module: str) -> bool:
    return f"{module}.".split(".")[1] in SERVERS


def has_module(module: str) -> bool:
    return module in recorded() or is_of_a_server(module)


def has_name(path: str) -> bool:
    """Return whether Airflow has a module, or a name of its own, at this path."""
    module, _, name = path.rpartition(".")
    return path in recorded() or name in recorded().get(module, ())
