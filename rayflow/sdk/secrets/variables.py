"""Variables: named values from a secrets backend, the environment (`AIRFLOW_VAR_*`) or the store."""

import json
import logging
import os
from typing import Any

from rayflow.sdk import read_notes
from rayflow.sdk.exceptions import AirflowException, VariableNotFound
from rayflow.sdk.placeholders import NOTSET
from rayflow.sdk.runtime import Runtime, current_attempt, current_runtime
from rayflow.sdk.secrets import backend_lookup
from rayflow.sdk.secrets.masking import mask_secret

log = logging.getLogger("rayflow.task")


def from_environment(kind: str, name: str) -> str | None:
    return os.environ.get(f"RAYFLOW_{kind}_{name.upper()}", os.environ.get(f"AIRFLOW_{kind}_{name.upper()}"))


def look_up(key: str) -> Any:
    """Return a Variable's text, or None. A backend may also give data, as from a YAML file."""
    found = backend_lookup.look_up("get_variable", key, lambda: from_environment("VAR", key), lambda: _stored(key))
    read_notes.note(read_notes.Kind.VARIABLE, key, read_notes.state_of(found))
    return found


def _stored(key: str) -> str | None:
    if attempt := current_attempt():
        return attempt.variables.get_variable(key)
    return runtime.get_variable(key) if (runtime := current_runtime()) else None


def _store(key: str) -> Runtime:
    if runtime := current_runtime():
        return runtime
    raise AirflowException(f"Variable {key!r} cannot be changed here, since this process is not connected to Rayflow")


class Variable:
    @staticmethod
    def get(key: str, default: Any = NOTSET, deserialize_json: bool = False, *, default_var: Any = NOTSET) -> Any:
        """Return a Variable's value. `default_var` is Airflow 2's name for `default`."""
        if (text := look_up(key)) is not None:
            mask_secret(text, key)
            return json.loads(text) if deserialize_json and isinstance(text, str) else text
        if default is NOTSET and default_var is NOTSET:
            places = backend_lookup.places_searched()
            raise VariableNotFound(f"Variable {key!r} is not set, {places} or as AIRFLOW_VAR_{key.upper()}")
        return default_var if default is NOTSET else default

    @staticmethod
    def set(key: str, value: Any, description: str | None = None, serialize_json: bool = False) -> None:
        text = json.dumps(value, indent=2) if serialize_json else str(value)
        mask_secret(text, key)
        if from_environment("VAR", key) is not None:
            log.warning("Variable %r is set in the environment too, and reads will still give that value", key)
        for backend in backend_lookup.configured():
            if backend_lookup.ask(backend, "get_variable", key) is not None:
                log.warning(
                    "Variable %r is set in %s too, and reads will still give that value", key, backend.class_path
                )
        store = attempt.variables if (attempt := current_attempt()) else _store(key)
        store.set_variable(key, text, description)
        # A result stands in for its task only while what that set still holds.
        read_notes.note(read_notes.Kind.VARIABLE, key, read_notes.state_of(text))

    @classmethod
    def setdefault(cls, key: str, default: Any, description: str | None = None, deserialize_json: bool = False) -> Any:
        try:
            return cls.get(key, deserialize_json=deserialize_json)
        except VariableNotFound:
            cls.set(key, default, description, serialize_json=deserialize_json)
            return default

    @classmethod
    def update(cls, key: str, value: Any, serialize_json: bool = False) -> None:
        """Change a Variable that must exist already."""
        cls.get(key)
        cls.set(key, value, serialize_json=serialize_json)

    @staticmethod
    def delete(key: str) -> None:
        _store(key).delete_variable(key)
        read_notes.note(read_notes.Kind.VARIABLE, key, "")


class Accessor:
    """Lets a template look a name up as an attribute or an item."""

    def get(self, name: str, default: Any = NOTSET) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        # Libraries probe objects for such attributes, and each probe would be a request.
        if name.startswith("_") or name == "template_fields":
            raise AttributeError(name)
        return self.get(name)


class VariableAccessor(Accessor):
    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json

    def get(self, name: str, default: Any = NOTSET) -> Any:
        return Variable.get(name, default, self._as_json)
