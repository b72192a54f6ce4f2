"""What is stored names Rayflow's code in a way that does not depend on where that code is."""

import base64
import json
import pickle
import sys
from pathlib import Path

import pytest

from rayflow import Asset, AssetAlias, Metadata, Param, stable_names
from rayflow.sdk.context import macros
from rayflow.sdk.values.encoding import decode, encode_whole

PACKAGE = Path(stable_names.__file__).parent
# The stable names of the modules whose classes and functions a DAG or a value can refer to.
KNOWN = Path(__file__).with_name("stable_modules.txt")
NEVER_STORED = ("rayflow.sdk.cache.", "rayflow.sdk.children.", "rayflow.sdk.execution.")


def storable_modules():
    for package in ("compat", "operators", "sdk", "timetables"):
        for file in (PACKAGE / package).rglob("[!_]*.py"):
            module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
            if not module.startswith(NEVER_STORED):
                yield module


def test_no_module_has_moved_without_a_line_in_the_table():
    """A module that has moved goes into `MOVED_MODULES`. Only a new one is added to the file."""
    stable = sorted(stable_names.stable_name(module, "")[0] for module in storable_modules())
    assert stable == KNOWN.read_text().split()


def test_every_line_of_the_tables_leads_to_code():
    for module in stable_names.MOVED_MODULES:
        assert Path(stable_names.load_module(f"rayflow.{module}").__file__).stem != "__init__"
    for member in stable_names.MOVED_MEMBERS:
        stable_names.load(*f"rayflow.{member}".split(":"))


@pytest.mark.parametrize("value", [Asset("a"), Param(), macros, macros.ds_add], ids=lambda value: type(value).__name__)
def test_a_pickled_value_has_no_present_path(value):
    text = encode_whole(value)
    pickled = base64.b64decode(json.loads(text)["value"])
    assert not [module for module in stable_names.MOVED_MODULES.values() if module.encode() in pickled]
    assert b"placeholders" not in pickled and type(decode(text)) is type(value)


def test_a_missing_default_is_still_missing_in_a_copy():
    assert not decode(encode_whole(Param())).has_value and not pickle.loads(pickle.dumps(Param())).has_value


def test_a_dataclass_is_tagged_with_its_stable_name():
    text = encode_whole(Metadata("a"))
    assert json.loads(text)["value"][:2] == ["rayflow.sdk.asset_events", "Metadata"]  # stored name
    assert decode(text) == Metadata("a")


def test_a_cached_result_outlasts_a_move_of_a_class_that_it_uses(bundle, monkeypatch):
    source = "task(lambda: AssetAlias.__name__, task_id='t', cache=True)()"
    assert not bundle.run(source).outcomes["t"].was_cached
    stable = stable_names.stable_name(AssetAlias.__module__, "")[0]
    monkeypatch.setitem(sys.modules, "rayflow.elsewhere", sys.modules[AssetAlias.__module__])
    monkeypatch.setattr(AssetAlias, "__module__", "rayflow.elsewhere")
    monkeypatch.setitem(stable_names._STABLE_MODULES, "rayflow.elsewhere", stable)
    assert bundle.run(source, run_id="run_2").outcomes["t"].was_cached
