"""`conf`: the settings, read by section and key as DAG files and providers read Airflow's."""

import json
import sys
from collections.abc import Callable
from typing import Any

from rayflow.sdk.context.plugins import import_paths
from rayflow.sdk.exceptions import AirflowConfigException
from rayflow.sdk.placeholders import NOTSET
from rayflow.sdk.providers import default_setting, import_string
from rayflow.settings import raw_settings, settings

# Airflow's defaults for settings that files read and that mean nothing to Rayflow.
KUBERNETES = {"namespace": "default", "worker_container_repository": "", "worker_container_tag": ""}
EMAIL = {"email_conn_id": "smtp_default", "ssl_context": "default"}
DEFAULTS = {"kubernetes": KUBERNETES, "kubernetes_executor": KUBERNETES, "email": EMAIL}


def _lookup(section: str, key: str) -> Any:
    if (section, key) == ("core", "dags_folder") and (paths := import_paths()):
        # The copy that this code was loaded from, which is the only one that every machine has.
        return paths[0]
    if (section, key) in (("webserver", "base_url"), ("api", "base_url")):
        return settings().public_url
    default = getattr(getattr(settings(), section, None), key, DEFAULTS.get(section, {}).get(key))
    value = raw_settings().get(section, {}).get(key, default)
    # Only code that uses a provider pays for finding them all.
    return default_setting(section, key) if value is None and "airflow.providers" in sys.modules else value


def _boolean(text: str) -> bool:
    answers = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
    if text.lower() not in answers:
        raise ValueError(text)
    return answers[text.lower()]


def _getter(convert: Callable[[str], Any], *, empty_is_unset: bool = False) -> Any:
    def get(section: str, key: str, fallback: Any = NOTSET, **kwargs: Any) -> Any:
        value = _lookup(section.lower(), key.lower())
        if empty_is_unset and value == "":
            return None if fallback is NOTSET else fallback
        if value is None and fallback is NOTSET:
            variable = f"RAYFLOW__{section}__{key}".upper()
            raise AirflowConfigException(f"The setting [{section}] {key} is not set. {variable} sets it")
        try:
            return fallback if value is None else convert(str(value))
        except ValueError:
            raise AirflowConfigException(f"The setting [{section}] {key} has the wrong type") from None

    return staticmethod(get)


class Section:
    def __init__(self, name: str) -> None:
        self.name = name

    def __getitem__(self, key: str) -> Any:
        return conf.get(self.name, key)

    def get(self, key: str, fallback: Any = None) -> Any:
        return conf.get(self.name, key, fallback)


class Configuration:
    get = get_mandatory_value = _getter(str)
    getint = _getter(int)
    getfloat = _getter(float)
    getboolean = _getter(_boolean)
    getjson = _getter(json.loads, empty_is_unset=True)
    getimport = _getter(import_string, empty_is_unset=True)
    getlist = _getter(lambda text: [item.strip() for item in text.split(",")])

    def __getitem__(self, section: str) -> Section:
        return Section(section)

    def has_option(self, section: str, option: str) -> bool:
        return self.get(section, option, None) is not None

    def getsection(self, section: str) -> dict[str, Any] | None:
        return raw_settings().get(section.lower())


conf = Configuration()
# Airflow 2 has these on the module too.
get, getboolean, getint, getfloat, has_option = conf.get, conf.getboolean, conf.getint, conf.getfloat, conf.has_option
