"""`conf`: the settings, read by section and key as DAG files and providers read Airflow's."""

import json
from collections.abc import Callable, Iterator, Mapping
from configparser import NoSectionError, RawConfigParser
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from enum import Enum
from typing import IO, Any, TypeVar

from rayflow.model.masking import MASK
from rayflow.sdk.context import setting_values
from rayflow.sdk.exceptions import AirflowConfigException
from rayflow.sdk.placeholders import NOTSET
from rayflow.sdk.providers import import_string
from rayflow.settings.airflow_defaults import Name, current_name, normalized
from rayflow.settings.credentials import is_credential

Choice = TypeVar("Choice", bound=Enum)

NO_DATABASE_URL = "rayflow_gives_dag_code_no_database://"
BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def _boolean(text: str) -> bool:
    return BOOLEANS[text.partition("#")[0].strip().lower()]


def _whole_number(text: str) -> int:
    with suppress(ValueError):
        return int(text)
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


def _best_typed(text: str) -> str | float:
    for convert in (int, float):
        with suppress(ValueError):
            return convert(text)
    return {"true": True, "t": True, "false": False, "f": False}.get(text.lower(), text)


class Configuration(RawConfigParser):
    """As a `ConfigParser`, it holds only what code has `set` or read into it. That counts for this process alone."""

    def _value(self, section: str, key: str) -> str | None:
        return setting_values.value_of(normalized(section, key), self._set_by_code())

    def _set_by_code(self) -> dict[Name, str]:
        own: Mapping[str, Mapping[str, Any]] = vars(self)["_sections"]
        return {
            current_name(normalized(section, key)): str(value)
            for section, keys in own.items()
            for key, value in keys.items()
            if value is not None
        }

    def _converted(self, section: str, key: str, fallback: Any, convert: Callable[[str], Any], kind: str) -> Any:
        text = self._value(section, key)
        if text is None and fallback is NOTSET:
            raise AirflowConfigException(_why_not_set(section, key))
        if text is None and not isinstance(fallback, str):
            return fallback
        try:
            return convert(fallback if text is None else text)
        except (ValueError, KeyError):
            raise AirflowConfigException(f"The setting [{section}] {key} must be {kind}") from None

    def get(self, section: str, key: str, fallback: Any = NOTSET, **kwargs: Any) -> Any:  # type: ignore[override]
        # Files read it as they load, and only a task that goes on to use it is to fail.
        if fallback is NOTSET and current_name(normalized(section, key)) == ("database", "sql_alchemy_conn"):
            return NO_DATABASE_URL
        return self._converted(section, key, fallback, str, "text")

    def getint(self, section: str, key: str, fallback: Any = NOTSET, **kwargs: Any) -> Any:  # type: ignore[override]
        return self._converted(section, key, fallback, _whole_number, "a whole number")

    def getfloat(self, section: str, key: str, fallback: Any = NOTSET, **kwargs: Any) -> Any:  # type: ignore[override]
        return self._converted(section, key, fallback, float, "a number")

    def getboolean(self, section: str, key: str, fallback: Any = NOTSET, **kwargs: Any) -> Any:  # type: ignore[override]
        return self._converted(section, key, fallback, _boolean, "true or false")

    def getlist(self, section: str, key: str, delimiter: str = ",", fallback: Any = NOTSET, **kwargs: Any) -> Any:
        def split(text: str) -> list[str]:
            return [item.strip() for item in text.split(delimiter) if item.strip()]

        return self._converted(section, key, fallback, split, "a list")

    def getjson(self, section: str, key: str, fallback: Any = None, **kwargs: Any) -> Any:
        return self._converted(section, key, None, json.loads, "JSON") if self._value(section, key) else fallback

    def gettimedelta(self, section: str, key: str, fallback: Any = None, **kwargs: Any) -> Any:
        return timedelta(seconds=self.getint(section, key)) if self._value(section, key) else fallback

    def getimport(self, section: str, key: str, fallback: Any = NOTSET, **kwargs: Any) -> Any:
        path = self.get(section, key, fallback)
        try:
            return import_string(path) if path and isinstance(path, str) else path or None
        except ImportError as error:
            raise AirflowConfigException(f"The setting [{section}] {key} names {path}: {error}") from error

    def getenum(self, section: str, key: str, enum_class: type[Choice], fallback: Any = NOTSET, **kwargs: Any) -> Any:
        members = enum_class.__members__
        if fallback in members and self._value(section, key) not in members:
            return members[fallback]
        return self._converted(section, key, fallback, members.__getitem__, f"one of {', '.join(members)}")

    def getenumlist(
        self, section: str, key: str, enum_class: type[Choice], delimiter: str = ",", **kwargs: Any
    ) -> list[Choice]:
        names = self.getlist(section, key, delimiter, **kwargs) or ()
        return [enum_class[name] for name in names if name in enum_class.__members__]

    def get_mandatory_value(self, section: str, key: str, fallback: Any = None, **kwargs: Any) -> Any:
        return self.get(section, key, NOTSET if fallback is None else fallback)

    def get_mandatory_list_value(self, section: str, key: str, fallback: Any = None, **kwargs: Any) -> Any:
        return self.getlist(section, key, fallback=NOTSET if fallback is None else fallback, **kwargs)

    def get_default_value(self, section: str, key: str, fallback: Any = None, **kwargs: Any) -> Any:
        default = setting_values.airflow_default(current_name(normalized(section, key)))
        return fallback if default is None else default

    def has_option(self, section: str, option: str, **kwargs: Any) -> bool:
        return self._value(section, option) is not None

    def is_sensitive_option(self, section: str, key: str) -> bool:
        return setting_values.is_secret(normalized(section, key))

    def sections(self) -> list[str]:
        return sorted({section for section, _ in setting_values.all_names(self._set_by_code())} | {*super().sections()})

    def has_section(self, section: str) -> bool:
        return super().has_section(section) or bool(self.get_options_including_defaults(section))

    def get_options_including_defaults(self, section: str) -> list[str]:
        wanted, _ = current_name(normalized(section, ""))
        return sorted(key for found, key in setting_values.all_names(self._set_by_code()) if found == wanted)

    get_sections_including_defaults = sections

    def options(self, section: str) -> list[str]:
        if not self.has_section(section):
            raise NoSectionError(section)
        return self.get_options_including_defaults(section)

    def items(self, section: Any = NOTSET, raw: bool = False, vars: Any = None) -> Any:
        if section is NOTSET:
            return [(name, self[name]) for name in self.sections()]
        return [(key, self.get(section, key)) for key in self.options(section)]

    def getsection(self, section: str, **kwargs: Any) -> dict[str, str | float] | None:
        return {key: _best_typed(text) for key, text in self.items(section)} if self.has_section(section) else None

    def as_dict(
        self, display_source: bool = False, display_sensitive: bool = False, **kwargs: Any
    ) -> dict[str, dict[str, Any]]:
        def shown(section: str, key: str) -> str | tuple[str, str]:
            is_hidden = not display_sensitive and self.is_sensitive_option(section, key)
            text = MASK if is_hidden else self.get(section, key)
            return (text, setting_values.source_of((section, key))) if display_source else text

        return {section: {key: shown(section, key) for key in self.options(section)} for section in self.sections()}

    def write(self, file: IO[str], *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        everything = RawConfigParser()
        everything.read_dict(self.as_dict())
        everything.write(file)

    def set(self, section: str, option: str, value: str | None = None) -> None:
        self._ensure_section(section)
        super().set(section, option, value)

    def _ensure_section(self, section: str) -> None:
        if section != self.default_section and not super().has_section(section):
            self.add_section(section)

    def remove_option(self, section: str, option: str, remove_default: bool = True) -> bool:
        return super().has_section(section) and super().remove_option(section, option)

    def __getitem__(self, section: str) -> Any:
        if self.has_section(section):
            self._ensure_section(section)
        return super().__getitem__(section)

    def __iter__(self) -> Iterator[str]:
        return iter(self.sections())

    def __len__(self) -> int:
        return len(self.sections())

    def __reduce__(self) -> str:
        return "conf"

    def suppress_future_warnings(self) -> AbstractContextManager["Configuration"]:
        """Renamed keys are read without a warning anyway."""
        return nullcontext(self)


def _why_not_set(section: str, key: str) -> str:
    name = normalized(section, key)
    if is_credential(name):
        return f"The setting [{section}] {key} is a credential of the installation, which DAG code cannot read"
    variable = "RAYFLOW__{}__{}".format(*name).upper()
    return f"The setting [{section}] {key} is not set. {variable} sets it"


conf = Configuration()
# Airflow 2 has these on the module too.
get, getboolean, getint, getfloat, has_option = conf.get, conf.getboolean, conf.getint, conf.getfloat, conf.has_option
getsection, as_dict, remove_option = conf.getsection, conf.as_dict, conf.remove_option
