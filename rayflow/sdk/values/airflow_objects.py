"""The objects in XComs that were imported from Airflow. The import builds none, and leaves that to who reads them."""

import dataclasses
import io
import re
import sys
from importlib import import_module
from typing import Any
from urllib.parse import unquote

# Airflow names a DAG file's module after a hash of its path, and the file's name.
DAG_FILE = re.compile(r"unusual_prefix_[0-9a-f]+_(?P<stem>.+)")
SCALAR = re.compile(r"uuid\.UUID|numpy\.(u?int|float|complex|bool_?)\d*")
ASSETS = "rayflow.sdk.definitions.assets"
# In place of a version, for an object that Airflow had pickled.
PICKLED = "pickled"


@dataclasses.dataclass(frozen=True, eq=False)
class AirflowObject:
    """An object as Airflow stored it."""

    class_name: str
    version: int | str
    data: Any = None


def build(class_name: str, version: int | str, data: Any) -> Any:
    if version == PICKLED:
        raise TypeError(
            f"This value has a {class_name} that Airflow had pickled, and the import unpickles nothing. "
            "Clear the task that pushed it, to have it made again."
        )
    kind = _find_class(class_name)
    if class_name in ("pandas.DataFrame", "pandas.core.frame.DataFrame"):
        return import_module("pandas").read_parquet(io.BytesIO(bytes.fromhex(data)))
    if SCALAR.fullmatch(class_name):
        return kind(data)
    if hasattr(kind, "deserialize"):
        return kind.deserialize(data, version)
    if hasattr(kind, "model_validate"):
        return kind.model_validate(data)
    # Assets are attrs classes in Airflow, and plain ones here.
    if dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__") or kind.__module__ == ASSETS:
        return kind(**data)
    raise TypeError(f"This value has a {class_name} from Airflow, which Rayflow does not know how to build")


def _find_class(class_name: str) -> Any:
    module, _, name = class_name.rpartition(".")
    if found := DAG_FILE.fullmatch(module):
        loaded = (one for key, one in list(sys.modules.items()) if _stem_of(key) == found["stem"])
        kind = next((getattr(one, name) for one in loaded if hasattr(one, name)), None)
    else:
        kind = getattr(import_module(module), name, None)
    if not isinstance(kind, type):
        raise ModuleNotFoundError(f"This value has a {class_name} from Airflow, and no such class is loaded")
    return kind


def _stem_of(module: str) -> str | None:
    """Return the name of a DAG file, given that of its module here."""
    return unquote(module.removeprefix("dagfile:")).rpartition("/")[2] if module.startswith("dagfile:") else None
