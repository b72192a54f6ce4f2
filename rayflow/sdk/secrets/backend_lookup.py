"""Asking the configured secrets backends, in their order among the environment and the store."""

import json
import logging
import os
from collections.abc import Callable
from functools import cache
from threading import get_ident
from typing import Any, NamedTuple

from rayflow.sdk.exceptions import AirflowConfigException
from rayflow.sdk.providers import configured_class, has_airflow_names
from rayflow.sdk.secrets.masking import mask_secret
from rayflow.sdk.tracebacks import describe
from rayflow.settings import raw_settings, settings
from rayflow.settings.handing_down import as_text
from rayflow.settings.values import existing_path, output_of

log = logging.getLogger("rayflow.task")

# An argument with such an ending may name a folder. Vault's `config_path`, for one, names none.
FOLDER_ENDINGS = ("dir", "directory", "folder", "root")
# Whether this process has run a backend's code, which may have done anything to it.
has_run = False
# The lookups that are under way. A backend may itself want a Connection, and must not be asked for that.
_asking: set[tuple[int, str, str]] = set()


class Backend(NamedTuple):
    section: str
    key: str
    class_path: str

    def instance(self) -> Any:
        """Raises `AirflowConfigException` if it cannot be made."""
        return _instance(self, configured_class(self.section, self.key, self.class_path), self._arguments())

    def _arguments(self) -> str:
        given, key = raw_settings().get(self.section, {}), f"{self.key}_kwargs"
        if not given.get(key) and (command := given.get(f"{key}_cmd")):
            return output_of((self.section, key), command)
        return as_text(given.get(key) or "{}")


def configured() -> list[Backend]:
    """Return the one that comes before the environment and then, if there are two, the one that comes after it."""
    found = settings()
    both = (
        Backend("workers", "secrets_backend", found.workers.secrets_backend),
        Backend("secrets", "backend", found.secrets.backend),
    )
    return [backend for backend in both if backend.class_path]


@cache
def _instance(backend: Backend, backend_class: type, arguments: str) -> Any:
    setting = f"[{backend.section}] {backend.key}"
    if not all(hasattr(backend_class, name) for name in ("get_variable", "get_connection")):
        raise AirflowConfigException(f"{setting} names {backend.class_path}, which is no BaseSecretsBackend")
    try:
        kwargs = json.loads(arguments)
    except ValueError as error:
        raise AirflowConfigException(f"{setting}_kwargs is not JSON: {error}") from None
    if not isinstance(kwargs, dict):
        raise AirflowConfigException(f"{setting}_kwargs must be a JSON object")
    mask_secret(kwargs)
    try:
        return backend_class(**{name: _located(name, value) for name, value in kwargs.items()})
    except Exception as error:
        raise AirflowConfigException(f"{backend.class_path} cannot be made from {setting}_kwargs: {error}") from error


# A client's connections are not to be shared with a child.
os.register_at_fork(after_in_child=_instance.cache_clear)


def _located(name: str, value: Any) -> Any:
    path = existing_path(value) if value and isinstance(value, str) else None
    return str(path) if path and (path.is_file() or name.endswith(FOLDER_ENDINGS)) else value


def look_up(method: str, name: str, in_environment: Callable[[], Any], in_store: Callable[[], Any]) -> Any:
    """Return what the first source has that has anything. `method` is the backends' own."""
    backends = configured()
    found = ask(backends[0], method, name) if backends else None
    if found is None:
        found = in_environment()
    if found is None and len(backends) > 1:
        found = ask(backends[1], method, name)
    return in_store() if found is None else found


def ask(backend: Backend, method: str, name: str) -> Any:
    """Return a backend's answer. As in Airflow, one that fails is logged, and counts as not having the secret."""
    global has_run
    if not has_airflow_names():
        log.warning("%s is not asked for %r, since this process runs no DAG file", backend.class_path, name)
        return None
    if (question := (get_ident(), method, name)) in _asking:
        return None
    has_run = True
    _asking.add(question)
    try:
        instance = backend.instance()
        try:
            return getattr(instance, method)(name)
        except Exception as error:
            log.error("The secrets backend %s failed to look up %r:\n%s", backend.class_path, name, describe(error))
            return None
    finally:
        _asking.discard(question)


def places_searched() -> str:
    return "".join(f"in {backend.class_path.rpartition('.')[2]}, " for backend in configured()) + "in the store"
