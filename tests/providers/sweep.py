"""Imports every module that DAG authors use of the given providers, and constructs and serializes their operators.

Run as `python sweep.py google cncf.kubernetes`. It prints what it found as JSON.
"""

import inspect
import json
import sys
import tempfile
import warnings
from collections import Counter
from importlib import import_module
from pathlib import Path

from rayflow import DAG, BaseOperator
from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.sdk.definitions.task_copies import copy_task
from rayflow.sdk.serialization import serialize_dag
from rayflow.sdk.tracebacks import summarize

KINDS = {"operators", "hooks", "sensors", "triggers", "transfers", "notifications", "decorators", "links"}
# By what a required argument's annotation starts with.
SAMPLES = {"str": "name", "int": 1, "float": 1.0, "bool": True, "dict": {"a": "b"}, "Mapping": {"a": "b"}}
SAMPLES |= dict.fromkeys(("list", "Sequence", "Iterable", "Collection"), ("name",)) | {"Callable": print}


def modules_of(provider):
    package = import_module(f"airflow.providers.{provider}")
    for file in sorted((root := Path(package.__path__[0])).rglob("[!_]*.py")):
        if KINDS.intersection(parts := file.relative_to(root).with_suffix("").parts):
            yield ".".join((package.__name__, *parts))


def sample_arguments(operator):
    arguments = {}
    for base in reversed(operator.__mro__[:-1]):
        for name, parameter in list(inspect.signature(base.__init__).parameters.items())[1:]:
            if parameter.default is not parameter.empty:
                arguments.pop(name, None)
            elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                starts = (sample for start, sample in SAMPLES.items() if str(parameter.annotation).startswith(start))
                arguments[name] = next(starts, {"a": "b"})
    return arguments | {"task_id": "task"}


def serialize(operator):
    with DAG("sweep") as dag:
        copy_task(operator(**sample_arguments(operator)))
    serialize_dag(dag, "sweep.py")


def is_providers_own(error):
    """Whether the provider's code raised it, as when it refuses made-up arguments."""
    trace = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    if isinstance(error, AttributeError | ImportError):
        return isinstance(error, AttributeError) and isinstance(error.obj, str | dict | tuple | None)
    is_ours = trace.tb_frame.f_globals["__name__"].startswith("rayflow.")
    return not is_ours or "__init__()" in str(error)


def sweep(provider):
    counts, failures = Counter(), {}
    for name in modules_of(provider):
        try:
            module = import_module(name)
        except Exception as error:
            failures[name] = summarize(error)
            continue
        counts["modules"] += 1
        for label, member in vars(module).items():
            is_operator = isinstance(member, type) and issubclass(member, BaseOperator) and member.__module__ == name
            if is_operator and not label.startswith("_") and not inspect.isabstract(member):
                try:
                    serialize(member)
                    counts["serialized"] += 1
                except Exception as error:
                    if is_providers_own(error):
                        counts["refused the arguments"] += 1
                    else:
                        failures[f"{name}.{label}"] = summarize(error)
    return {**counts, "failures": failures}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, CodeScope(Path(folder)):
        print(json.dumps({provider: sweep(provider) for provider in sys.argv[1:]}, indent=1))
