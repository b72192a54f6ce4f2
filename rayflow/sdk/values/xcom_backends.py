"""The base of custom XCom backends, which keep tasks' values elsewhere and have Rayflow store a reference."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rayflow.model.dag_spec import RETURN_KEY
from rayflow.model.value_tags import TAG
from rayflow.sdk.exceptions import AirflowConfigException
from rayflow.sdk.parameters import parameters_of
from rayflow.sdk.providers import configured_class
from rayflow.sdk.runtime import running
from rayflow.sdk.values.encoding import decode, encode_whole
from rayflow.settings import settings

# Of a backend's methods, Rayflow calls only these.
CALLED = ("serialize_value", "deserialize_value")


@dataclass
class XComResult:
    """A stored value, as `deserialize_value` is given it."""

    key: str
    value: Any
    task_id: str | None = None
    dag_id: str | None = None
    run_id: str | None = None
    map_index: int | None = None


class BaseXCom:
    """Its methods change nothing, since Rayflow can store any value."""

    XCOM_RETURN_KEY = RETURN_KEY

    @staticmethod
    def serialize_value(
        value: Any,
        *,
        key: str | None = None,
        task_id: str | None = None,
        dag_id: str | None = None,
        run_id: str | None = None,
        map_index: int | None = None,
    ) -> Any:
        return value

    @staticmethod
    def deserialize_value(result: Any) -> Any:
        return result.value


class Airflow2BaseXCom(BaseXCom):
    """As `airflow.models.xcom` has it. In Airflow 2, what is stored is bytes, and they are JSON by default."""

    @staticmethod
    def serialize_value(value: Any, **where: Any) -> Any:
        return encode_whole(value).encode() if _is_airflow_2() else value

    @staticmethod
    def deserialize_value(result: Any) -> Any:
        is_json = _is_airflow_2() and isinstance(result.value, bytes)
        return XComDecoder().decode(result.value.decode()) if is_json else result.value


def _is_airflow_2() -> bool:
    return ((running and running[-1].dag.airflow_version) or settings().core.airflow_version) == 2


class XComEncoder(json.JSONEncoder):
    """Writes any value that a task can return."""

    def iterencode(self, o: Any, _one_shot: bool = False) -> Iterator[str]:
        return super().iterencode(json.loads(encode_whole(o)), _one_shot)


class XComDecoder(json.JSONDecoder):
    """Also reads what the backend stored while it ran in Airflow, which imported runs refer to."""

    def decode(self, s: str, *args: Any) -> Any:
        if '"__classname__"' not in s or f'"{TAG}"' in s:
            return decode(s)
        from rayflow.sdk.values.airflow_tags import untagged

        return decode(encode_whole(json.loads(s, object_hook=untagged)))


def resolve_xcom_backend() -> type[BaseXCom]:
    core = settings().core
    backend = configured_class("core", "xcom_backend", core.xcom_backend) if core.has_xcom_backend else BaseXCom
    if not issubclass(backend, BaseXCom):
        raise AirflowConfigException(f"[core] xcom_backend names {core.xcom_backend}, which is no BaseXCom")
    return backend


def to_reference(value: Any, **where: Any) -> Any:
    """Hand a value to the backend, and return what to store. It gets those of the keywords that it takes."""
    backend = resolve_xcom_backend()
    names, _, takes_all = parameters_of(backend.serialize_value)
    stored = backend.serialize_value(value, **{name: where[name] for name in where if takes_all or name in names})
    if isinstance(stored, bytes) and _speaks_bytes(backend):
        # So that people can read the reference.
        with suppress(ValueError):
            return decode(stored.decode())
    return stored


def from_reference(result: XComResult) -> Any:
    backend = resolve_xcom_backend()
    if _speaks_bytes(backend) and not isinstance(result.value, bytes):
        result.value = encode_whole(result.value).encode()
    return backend.deserialize_value(result)


def _speaks_bytes(backend: type[BaseXCom]) -> bool:
    return issubclass(backend, Airflow2BaseXCom) and _is_airflow_2()
