"""Warnings about settings that have no effect."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from rayflow.settings.airflow_cfg import AIRFLOWS_OWN, named_file
from rayflow.settings.airflow_defaults import RELEASES, Name, current_name, defaults_of, is_default
from rayflow.settings.credentials import INDIRECT, MAY_BE_INDIRECT, NEVER_INHERITED, is_credential
from rayflow.settings.handing_down import as_text
from rayflow.settings.schema import known_names
from rayflow.settings.sources import (
    airflow_cfg,
    chosen_airflow_config,
    from_airflow_variables,
    from_toml,
    from_variables,
)

# Those of earlier releases, each with why it is gone.
REMOVED = {"ray.restart_after_hosts": "the scheduler no longer grows with the workers that have ended"}
# Rayflow or providers' operators read these through `conf`.
READ_BY_CODE = {
    *((section, key + ending) for section, key in MAY_BE_INDIRECT if section != "sentry" for ending in ("", *INDIRECT)),
    *(("email", key) for key in ("email_conn_id", "from_email")),
    *(("kerberos", key) for key in ("ccache", "kinit_path", "principal")),
}
# Rayflow does as these say, without being told.
ALREADY_SO = {("core", "load_examples"): "false", ("database", "load_default_connections"): "false"}
# By how they begin: the sections of providers' executors, log handlers and auth managers.
PLATFORM_SECTIONS = (
    *("aws_batch", "aws_ecs", "aws_lambda", "celery", "dask", "edge", "kubernetes_executor", "local_kubernetes"),
    *("azure_remote_logging", "elasticsearch", "opensearch", "fab", "keycloak"),
)
# Airflow generates these, so nobody has chosen them.
GENERATED = ("fernet_key", "secret_key", "jwt_secret")


def likely_typos() -> list[str]:
    """List warnings about settings that are nearly known or were removed. Any other key may be meant for DAG code."""
    known = {".".join(name) for name in (*known_names(), *READ_BY_CODE)} | {"webserver.base_url"}
    given = {".".join(name) for name in _own_settings(os.environ)}
    guesses = ((key, get_close_matches(key, known, 1, 0.9)) for key in sorted(given - known))
    typos = [f"There is no setting {key}. Did you mean {guess[0]}?" for key, guess in guesses if guess]
    return typos + [f"The setting {key} is gone, since {REMOVED[key]}. Remove it." for key in given & REMOVED.keys()]


def _own_settings(environ: Mapping[str, str]) -> dict[Name, str]:
    return {name: as_text(value) for name, value in from_toml(environ).items()} | from_variables(environ, "RAYFLOW__")


def without_effect(environ: Mapping[str, str] = os.environ) -> list[str]:
    """List warnings that name each of Airflow's settings that is set and not honoured. None quotes a value."""
    own = {name: value for name, value in _own_settings(environ).items() if name != ("webserver", "base_url")}
    theirs = from_airflow_variables(environ)
    warnings = [
        *_named("among the AIRFLOW__ variables", {name for name in theirs if _is_unused(name, theirs[name])}),
        *_named("in Rayflow's own settings", {name for name in own if _is_unused(name, own[name])}),
    ]
    kept_apart = {name for name in theirs if name in NEVER_INHERITED}
    if cfg := airflow_cfg(environ):
        chosen = {name: value for name, value in cfg.values.items() if not name[1].endswith(GENERATED)}
        warnings += _named(f"in {cfg.path}", {name for name in chosen if _is_unused(name, chosen[name])})
        for (section, key), problem in cfg.refused.items():
            if problem != AIRFLOWS_OWN:
                warnings.append(f"[{section}] {key} in {cfg.path} has no effect, since it {problem}.")
            elif key not in GENERATED:
                kept_apart.add((section, key))
    elif (file := named_file(environ, chosen_airflow_config(environ))) and not file.exists():
        warnings.append(f"There is no file {file}, so no airflow.cfg is read.")
    if kept_apart:
        warnings.append(f"These stay Airflow's own, and have no effect on Rayflow: {_listed(kept_apart)}.")
    return warnings


def _is_unused(name: Name, value: str) -> bool:
    section, _ = current = current_name(name)
    if name in known_names() or name in READ_BY_CODE or ALREADY_SO.get(current) == value.lower():
        return False
    is_airflows = any(section == one for release in RELEASES for one, _ in defaults_of(release))
    if not (is_airflows or section.startswith(PLATFORM_SECTIONS) or is_credential(name)):
        return False  # A provider's, or the team's own.
    return not (value == "" or any(is_default(current, value, release) for release in RELEASES))


def _named(where: str, names: set[Name]) -> Iterator[str]:
    if names:
        yield f"These settings {where} have no effect, unless DAG code reads them: {_listed(names)}."


def _listed(names: set[Name]) -> str:
    keys = defaultdict(list)
    for section, key in sorted(names):
        keys[section].append(key)
    return "; ".join(f"[{section}] {', '.join(keys[section])}" for section in keys)
