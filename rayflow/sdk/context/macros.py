"""What templates reach as `macros`."""

import json as json
import time as time
import uuid as uuid
from datetime import datetime as datetime
from datetime import timedelta as timedelta
from importlib import import_module
from random import random as random
from typing import Any

import dateutil as dateutil
import pendulum

from rayflow.sdk.context.plugins import plugin_macros


def ds_add(ds: str, days: int) -> str:
    return (datetime.strptime(str(ds), "%Y-%m-%d") + timedelta(days)).strftime("%Y-%m-%d") if days else str(ds)


def ds_format(ds: str, input_format: str, output_format: str) -> str:
    return datetime.strptime(str(ds), input_format).strftime(output_format)


def datetime_diff_for_humans(dt: datetime, since: datetime | None = None) -> str:
    return pendulum.instance(dt).diff_for_humans(pendulum.instance(since) if since else None)


def __getattr__(name: str) -> Any:
    if name == "yaml":
        return import_module(name)
    if not name.startswith("_") and (found := plugin_macros(name)):
        return found
    raise AttributeError(f"There is no macro or plugin named {name!r}")
