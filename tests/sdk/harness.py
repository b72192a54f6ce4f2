"""Real DAG files, loaded and run one attempt at a time against a runtime that keeps everything in memory."""

import hashlib
import itertools
import json
import os
import textwrap
from collections import defaultdict
from contextlib import nullcontext
from datetime import UTC, datetime

from msgspec.structs import replace

from rayflow import DagBag
from rayflow.bundles.loading.code_scope import CodeScope, parse_file
from rayflow.bundles.loading.extensions import apply_extensions
from rayflow.core.sequential import SequentialRun
from rayflow.model.dag_spec import instance_name
from rayflow.model.envelopes import DataKey
from rayflow.model.errors import ConflictError
from rayflow.model.masking import Masker
from rayflow.model.protocol.work import Order, RunInfo, RunSummary
from rayflow.model.records import Records
from rayflow.model.states import RunType, TaskState
from rayflow.sdk.cache.tracing.load_recording import recording_load
from rayflow.sdk.execution.task_runner import run_attempt
from rayflow.sdk.runtime import WorkingFolder, use_runtime
from rayflow.sdk.values.encoding import decode
from rayflow.storage.sealed_values import SealingStorage
from rayflow.storage.sealing import Keyring
from tests.core.harness import new_run

DATE = datetime(2024, 2, 28, 6, 30, tzinfo=UTC)
KEYRING = Keyring(lambda _: DataKey("0" * 16, bytes(32)))
IMPORTS = "from datetime import *\nfrom rayflow import *\n"


def run_summary(run_id, state, **dates):
    return RunSummary(2, "d", run_id, RunType.MANUAL, state, DATE, **dates)


class MemoryRuntime:
    def __init__(self, bundle):
        self.bundle, self.run_environment = bundle, {}
        self.values = defaultdict(dict)
        self.variables, self.connections, self.runs = {}, {}, {}
        self.hidden, self.origins = set(), {}
        self.requests, self.instances = [], []
        self.previous = None
        self.asked_for_previous = 0
        self.installation, self.records = "memory", Records()
        self.notice, self.was_signalled, self.has_checkpoint = None, False, False

    def preemption_notice(self):
        return self.notice

    def has_grace_ended(self):
        return self.was_signalled

    def end_grace(self):
        self.was_signalled = True

    def note_checkpoint(self, interval):
        self.has_checkpoint = True

    def working_folder(self):
        return WorkingFolder(self.bundle.root, self.bundle.root, self.bundle.root)

    def snapshot_files(self):
        root = self.bundle.root
        files = (path for path in (root / "dags").rglob("*") if path.is_file())
        return {str(path.relative_to(root)): hashlib.sha256(path.read_bytes()).hexdigest()[:32] for path in files}

    def scratch_folder(self):
        (scratch := self.bundle.root / "scratch").mkdir(exist_ok=True)
        return scratch

    def cache_folder(self):
        return self.bundle.root / "node-cache"

    def show_progress(self):
        """Nothing watches for it."""

    def report_records(self, new):
        self.records.update(new)

    def curve_end(self):
        """It keeps no metrics."""

    def continue_curves(self, attempt_id, end):
        """It keeps no metrics."""

    def get_variable(self, key):
        return self.variables.get(key)

    def get_variable_with_origin(self, key):
        return None if (value := self.get_variable(key)) is None else (value, self.origins.get(key))

    def set_variable(self, key, value, description, origin=None):
        self.variables[key], self.origins[key] = value, origin

    def delete_variable(self, key):
        del self.variables[key]

    def get_connection(self, conn_id):
        return self.connections.get(conn_id)

    def hide(self, secret):
        self.hidden.add(secret)

    def pull(self, dag_id, run_id, task_id, key, map_index):
        if task_id is None:
            task_id = next((task for (task, name), found in reversed(self.values.items()) if name == key and found), "")
        values = self.values[task_id, key]
        if map_index is None:
            return values
        return {map_index: values[map_index]} if map_index in values else {}

    def push(self, value):
        self.values[self.task_id, value.key][self.map_index] = value.data
        self.pushed.append(value)

    def report_inputs(self, inputs):
        self.inputs = inputs

    def report_rendered(self, fields, map_label):
        self.rendered, self.map_label = fields, map_label

    def trigger_run(self, request):
        if request.run_id in self.runs:
            raise ConflictError("The run exists")
        self.requests.append(request)
        return run_summary(request.run_id or "new", "queued")

    def get_run(self, dag_id, run_id):
        return run_summary(run_id, self.states.pop(0))

    def previous_run(self, dag_id, run_id, state):
        self.asked_for_previous += 1
        return self.previous

    def task_instances(self, dag_id, run_id):
        return self.instances


class Bundle:
    def __init__(self, root):
        self.root = root
        self.runtime = MemoryRuntime(self)
        self.use_storage(str(root / "storage"))

    def use_storage(self, url, kind=SealingStorage):
        self.runtime.storage = kind(url, KEYRING, lambda: Masker(self.runtime.hidden))
        return self.runtime.storage

    def write(self, name, source):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(source).lstrip("\n"))

    def parse(self, source):
        self.write("dags/main.py", source)
        return parse_file(self.root, "dags/main.py")

    def define(self, body, arguments="", imports=IMPORTS):
        """A file with one DAG around the given body."""
        inside = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
        return self.parse(f"{imports}with DAG('d', {arguments}) as d:\n{inside}\n")

    def tasks(self, body, arguments="", **options):
        parsed = self.define(body, arguments, **options)
        assert parsed.error is None, parsed.error
        return {task.task_id: task for task in parsed.dags[0].tasks}

    def run(self, body, arguments="", imports=IMPORTS, **run):
        parsed = self.define(body, arguments, imports)
        assert parsed.error is None, parsed.error
        return self.run_dag(parsed.dags[0], **run)

    def test(self, body, arguments="", before="", imports=IMPORTS, **options):
        """Run it through `dag.test()`."""
        assert (error := self.define(body, arguments, f"{imports}{textwrap.dedent(before)}\n").error) is None, error
        return DagBag(self.root / "dags/main.py").get_dag("d").test(**{"logical_date": DATE} | options)

    def run_dag(self, spec, *, conf=None, try_number=1, only=None, callback=None, order=None, **fields):
        """Attempt once each task instance that the scheduler's steps release, or else run only the given callback."""
        defaults = {"run_id": "run_1", "run_type": RunType.MANUAL, "run_after": DATE, "logical_date": DATE}
        defaults["extensions"] = spec.header.extensions
        info = RunInfo(1, spec.header.dag_id, conf=json.dumps(conf or {}), **defaults | fields)
        environment, previous = dict(os.environ), use_runtime(self.runtime)
        try:
            with CodeScope(self.root) as scope:
                with recording_load(self.runtime) if any(task.policy.cache for task in spec.tasks) else nullcontext():
                    dag = scope.load(spec.header.file)[info.dag_id]
                apply_extensions(dag, info.extensions)
                if callback:
                    return run_attempt(dag, only, info, Order(1, -1, 1, 0, callback=callback), self.runtime)
                return self._attempt_all(dag, spec, info, {"attempt_id": 1, "try_number": try_number} | (order or {}))
        finally:
            use_runtime(previous)
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]

    def _attempt_all(self, dag, spec, info, order_fields):
        run, runtime = Run(self.runtime), self.runtime
        steps = SequentialRun(new_run(spec), itertools.count(1), DATE)
        while assignment := steps.start_next(DATE):
            task_id, (order,) = assignment.task_id, assignment.orders
            if order.callback or (name := instance_name(task_id, order.map_index)) in run.outcomes:
                continue
            runtime.task_id, runtime.map_index, runtime.pushed = task_id, order.map_index, []
            outcome = run.outcomes[name] = run_attempt(dag, task_id, info, replace(order, **order_fields), runtime)
            for value in outcome.values:
                runtime.push(value)
            steps.on_outcome(replace(outcome, attempt_id=order.attempt_id, values=tuple(runtime.pushed)), DATE)
        return run


class Run:
    def __init__(self, runtime):
        self.runtime = runtime
        self.outcomes = {}

    def __getitem__(self, task_id):
        """What the task returned, as a list if it is mapped."""
        for name, outcome in self.outcomes.items():
            assert name.partition("[")[0] != task_id or outcome.state == TaskState.SUCCESS, outcome.error
        texts, storage = self.runtime.values[task_id, "return_value"], self.runtime.storage
        values = {index: decode(storage.open_envelope(text).text, storage) for index, text in texts.items()}
        return values.get(-1) if task_id in self.outcomes else list(values.values())

    def error(self, task_id):
        assert self.outcomes[task_id].state == TaskState.FAILED
        return self.outcomes[task_id].error


def states(finished):
    return {instance_name(ti.task_id, ti.map_index): ti.state for ti in finished.get_task_instances()}


def value(finished, task_id, key="return_value"):
    return finished.get_task_instances()[0].xcom_pull(task_id, key=key)
