"""Records which modules and names Airflow has, in rayflow/compat/interface.txt.

Give it the Pythons of environments with Airflow 2.7, 2.11 and its Kubernetes provider, 3.0 and 3.3, oldest first:

    python tests/compat/record_interface.py PYTHON ...
"""

import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import types
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

TABLE = Path(__file__).parents[2] / "rayflow" / "compat" / "interface.txt"
HEADING = """\
# The modules under `airflow` in its releases 2.7, 2.11, 3.0 and 3.3, each with its public names.
# "MODULE > OTHER" has its names from a module that they have moved to, where "*" is any and "OLD=NEW" is renamed.
# tests/compat/record_interface.py writes this file.
"""
# Providers are installed, any name of the servers' own packages is taken on trust, and the rest is never imported.
LEFT_OUT = re.compile(
    r"airflow\.(providers\.(?!standard|common\.compat\.sdk)|(api_fastapi|api_connexion|api_internal|auth|cli|www|ui)\b)"
    r"|.*\.(migrations|example_dags|__main__|_vendor|sdk\.execution_time\.schema)\b"
)
NOISE = {"TYPE_CHECKING", "annotations", "log", "logger", "warnings"}


def modules_of_airflow():
    root = Path(importlib.import_module("airflow").__file__).parent
    for file in sorted(root.rglob("*.py")):
        name = ".".join(("airflow", *file.relative_to(root).with_suffix("").parts)).removesuffix(".__init__")
        if not LEFT_OUT.match(name):
            with suppress(Exception):
                importlib.import_module(name)
    found = {name: one for name, one in sys.modules.items() if name.partition(".")[0] == "airflow"}
    return {name: one for name, one in found.items() if not LEFT_OUT.match(name)}


def is_airflows(name, value):
    """Return whether Airflow made it or, as with a type alias, gave it a name of its own."""
    if inspect.ismodule(value) or not name.isidentifier() or getattr(types, name, None) is value is not None:
        return False
    home = getattr(value, "__module__", None) if callable(value) else None
    if not isinstance(home, str) or home.startswith("airflow"):
        return True
    return getattr(sys.modules.get(home), name, None) is not value and getattr(value, "__name__", None) != name


def lines_of(name, module):
    """Yield each name after the line that it belongs on."""
    yield name, ""
    members = dict(vars(module))
    for one in {*members, *members.get("__all__", ()), *members.get("__lazy_imports", ())} - NOISE:
        with suppress(Exception):
            if not one.startswith("_") and len(one) > 2 and is_airflows(one, getattr(module, one)):
                yield name, one
    for table in getattr(members.get("__getattr__"), "args", ())[:1]:
        for old, path in table.items():
            if old.startswith("_"):
                continue
            target, _, new = (path, ".", old) if old == "*" else path.rstrip(".").rpartition(".")
            target = target.replace("kubernetes.pre_7_4_0_compatibility", "providers.cncf.kubernetes")
            yield f"{name} > {target.removeprefix('airflow.')}", old if old == new else f"{old}={new}"


def main(*pythons):
    table = defaultdict(set)
    for python in pythons:
        with tempfile.TemporaryDirectory() as home:
            subprocess.run([python, __file__], env=os.environ | {"AIRFLOW_HOME": home}, check=True)
            for line, name in json.loads(Path(home, "names.json").read_text()):
                table[line.removeprefix("airflow").removeprefix(".")].add(name)
    lines = (f"{line}: {' '.join(sorted(names - {''}))}".rstrip() for line, names in sorted(table.items()))
    TABLE.write_text(HEADING + "\n".join(lines) + "\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:])
    else:
        warnings.simplefilter("ignore")
        found = [line for name, module in modules_of_airflow().items() for line in lines_of(name, module)]
        Path(os.environ["AIRFLOW_HOME"], "names.json").write_text(json.dumps(found))
