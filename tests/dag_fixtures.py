"""Fixtures that put a DAG on whichever deployment the `rayflow` fixture gives."""

import inspect
import re
import textwrap

import pytest

IMPORTS = """
import ctypes, logging, os, signal, subprocess, sys, threading, time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from rayflow import *
"""


@pytest.fixture
def deploy(rayflow, request, tmp_path):
    """Deploy a DAG whose body is the given source, and return its id. SCRATCH is a folder that the test can see."""

    def deploy(body, options="", before="", suffix="", unpause=True):
        dag_id = re.sub(r"\W", "_", request.node.name.removesuffix("]"))[-150:] + suffix
        head = f"{IMPORTS}SCRATCH = Path({str(tmp_path)!r})\n{textwrap.dedent(before)}\n"
        body = textwrap.indent(inspect.cleandoc("\n" + body), "    ")
        rayflow.write(f"{dag_id}.py", f"{head}with DAG({dag_id!r}, {options}) as dag:\n{body}\n")
        if unpause:
            rayflow.unpause(dag_id)
        else:
            rayflow.await_dag(dag_id)
        deployed.add(dag_id)
        return dag_id

    deployed = set()
    yield deploy
    if not rayflow.is_answering():
        return
    # Or a test that failed would hold its workers and GPUs from those after it.
    for dag_id in deployed:
        for run in rayflow.get(f"/dags/{dag_id}/dagRuns", state="running")["dag_runs"]:
            rayflow.call("PATCH", f"/dags/{dag_id}/dagRuns/{run['dag_run_id']}", {"state": "failed"})


@pytest.fixture
def start(rayflow, deploy):
    """Deploy a DAG and trigger a run of it."""
    return lambda *arguments, **options: rayflow.trigger(deploy(*arguments, **options))
