"""Params: values with a default and a JSON Schema, which a run's conf overrides."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from rayflow.model.errors import InvalidError
from rayflow.model.params import check_param
from rayflow.sdk.definitions.task_copies import own_copy
from rayflow.sdk.exceptions import ParamValidationError
from rayflow.sdk.placeholders import NOTSET, Resolvable, TemplateContext


class Param:
    """A default value, and JSON Schema keywords such as `type="integer"` or `enum=[...]`."""

    def __init__(self, default: Any = NOTSET, description: str | None = None, **schema: Any) -> None:
        self.value = default
        self.description = description
        self.schema: dict[str, Any] = schema.get("schema", schema)

    @property
    def has_value(self) -> bool:
        return self.value is not NOTSET

    def dump(self) -> dict[str, Any]:
        return {"value": self.value if self.has_value else None, "description": self.description, "schema": self.schema}

    def resolve(self, value: Any = NOTSET, suppress_exception: bool = False, name: str = "value") -> Any:
        if suppress_exception:
            with suppress(ParamValidationError):
                return self.resolve(value)
            return None
        if value is NOTSET:
            value = self.value
        if value is NOTSET:
            raise ParamValidationError(f"Param {name!r} has no default, so the run's conf must give it")
        try:
            check_param(name, self.schema, value)
        except InvalidError as error:
            raise ParamValidationError(str(error)) from None
        return value

    def foresees(self, value: Any) -> bool:
        """Return whether the author wrote this very value, as the default or as one of the choices."""
        return value in (self.value, *self.schema.get("enum", ()))


class ParamsDict(MutableMapping[str, Any]):
    """Reads as a dict of values, and keeps the `Param` behind each."""

    def __init__(self, dict_obj: Mapping[str, Any] | None = None) -> None:
        self.declared: dict[str, Param] = {}
        self.update(dict_obj.declared if isinstance(dict_obj, ParamsDict) else dict_obj or {})

    def __getitem__(self, name: str) -> Any:
        return self.declared[name].value if self.declared[name].has_value else None

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(value, Param):
            known = self.declared.get(name, Param())
            value = Param(value, known.description, schema=known.schema)
        self.declared[name] = value

    def __delitem__(self, name: str) -> None:
        del self.declared[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.declared)

    def __len__(self) -> int:
        return len(self.declared)

    def __repr__(self) -> str:
        return repr(self.dump())

    def get_param(self, key: str) -> Param:
        return self.declared[key]

    def dump(self) -> dict[str, Any]:
        return dict(self)

    def validate(self) -> dict[str, Any]:
        return {name: param.resolve(name=name) for name, param in self.declared.items()}

    def overridden_by(self, conf: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        return own_copy({**self, **dict(conf)})  # type: ignore[no-any-return]


class DagParam(Resolvable):
    """An argument of a `@dag` function, which stands for the param of its name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return f"{{{{ params[{self.name!r}] }}}}"

    def resolve(self, context: TemplateContext) -> Any:
        return context["params"][self.name]
