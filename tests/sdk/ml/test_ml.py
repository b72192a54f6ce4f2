import sys
from datetime import UTC, datetime
from types import SimpleNamespace

import fsspec
import pytest

from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.model.protocol.work import Order, Rank, RunInfo
from rayflow.model.resources import ResourceRequest
from rayflow.model.states import RunType
from rayflow.sdk.execution.task_runner import run_attempt
from rayflow.sdk.ml.checkpoints import Checkpoint
from rayflow.sdk.values.encoding import decode
from rayflow.storage.files import Storage
from rayflow.worker.reporting import usage
from tests.deployment import eventually
from tests.sdk.harness import DATE


@pytest.mark.parametrize(
    "options, message",
    [
        ("num_gpus=1.5", "num_gpus must be a whole number, or a fraction below 1, not 1.5"),
        ("memory='lots'", "memory must be a number of bytes or a size"),
        ("memory='2GiB', max_memory='1GiB'", "max_memory cannot be less than memory"),
        ("num_workers=0", "num_workers must be a whole number, 1 or more"),
        ("label_selector={'zone': 1}", "label_selector must be a dict of strings"),
        ("resources={'GPU': 1}", "use num_cpus, num_gpus and memory"),
        ("runtime_env={'pips': []}", "runtime_env must be a dict with keys from"),
        ("runtime_env={'working_dir': '.'}", "URLs"),
        ("placement_strategy='pack'", "one of 'PACK'"),
        ("queue_timeout=-1", "queue_timeout must be"),
        ("executor_config={'RayExecutor': {'gpus': 1}}", "executor_config['RayExecutor'] must be a dict of"),
    ],
)
def test_a_bad_request_fails_at_parse_time(bundle, options, message):
    assert message in bundle.define(f"EmptyOperator(task_id='t', {options})").error


@pytest.mark.parametrize(
    ("parameters", "use", "expected"),
    [
        ("lr, checkpoint", "fit(1)", True),
        ("lr, checkpoint=None", "fit.expand(lr=[1])", True),
        ("lr, checkpoint", "fit.expand_kwargs([{'lr': 1}])", True),
        ("lr", "fit.override(preemptible=True)(1)", True),
        ("lr, checkpoint", "fit.override(preemptible=False)(1)", False),
        ("lr, **context", "fit(1)", False),
        ("lr, checkpoint='bert'", "fit(1)", False),
        ("lr, checkpoint", "fit(1, 'bert')", False),
        ("lr, checkpoint", "fit.partial(checkpoint='bert').expand(lr=[1])", False),
        ("lr, checkpoint", "fit.partial(lr=1).expand(checkpoint=['bert'])", False),
        ("lr, checkpoint", "fit.expand_kwargs([{'lr': 1, 'checkpoint': 'bert'}])", False),
    ],
)
def test_a_task_is_preemptible_if_it_gets_rayflows_checkpoint_or_says_so(bundle, parameters, use, expected):
    (task,) = bundle.tasks(f"fit = task(lambda {parameters}: None, task_id='fit', num_gpus=1); {use}").values()
    assert bool(task.policy.preemptible) is expected


@pytest.mark.parametrize(("parameters", "expected"), [("self, checkpoint", True), ("self", False)])
def test_an_actors_methods_are_preemptible_all_or_none_so_that_they_share_replicas(bundle, parameters, expected):
    tasks = bundle.tasks(f"""
        @actor(num_gpus=1)
        class Model:
            def fit(self, lr, checkpoint): ...
            def score({parameters}): ...
            def _step(self): ...
        Model().fit.expand(lr=[1]) >> Model().fit(2) >> Model().score()
    """)
    assert [bool(task.policy.preemptible) for task in tasks.values()] == [expected] * 3


@pytest.mark.parametrize(
    ("parameters", "expected"), [("checkpoint", True), ("checkpoint='bert'", False), ("**c", False)]
)
def test_a_task_that_names_its_checkpoint_is_worth_a_grace_period_before_it_uses_it(bundle, parameters, expected):
    bundle.run(f"task(lambda {parameters}: None, task_id='t', num_gpus=1, preemptible=True)()")
    assert bundle.runtime.has_checkpoint is expected


@pytest.mark.parametrize("result", ["'in part'", "1 / 0"])
def test_a_task_is_preempted_though_only_its_thread_has_left_at_a_save(bundle, result):
    bundle.runtime.notice = "It was preempted for other work."
    run = bundle.run(f"""
        from concurrent.futures import ThreadPoolExecutor
        @task(num_gpus=1)
        def fit(checkpoint):
            with ThreadPoolExecutor() as pool:
                pool.submit(checkpoint.save, 1)
            return {result}
        fit()
    """)
    assert run.error("fit") == bundle.runtime.notice


def test_a_kubernetes_image_and_its_requests_carry_over(bundle):
    config = {"KubernetesExecutor": {"image": "trainer:3", "request_cpu": "500m", "request_memory": "1Gi"}}
    (task,) = bundle.tasks(f"EmptyOperator(task_id='t', executor_config={config})").values()
    assert task.request == ResourceRequest(0.5, memory=2**30, runtime_env='{"image_uri": "trainer:3"}')


def test_a_pod_overrides_image_and_requests_carry_over(bundle):
    resources = "Part(requests={'cpu': '2', 'memory': '4Gi'}, limits={'cpu': '8', 'nvidia.com/gpu': 1})"
    pod = f"Part(spec=Part(containers=[Part(image='trainer:3', resources={resources})]))"
    operator = f"EmptyOperator(task_id='t', executor_config=dict(pod_override={pod}))"
    (task,) = bundle.tasks(f"from types import SimpleNamespace as Part; {operator}").values()
    assert task.request == ResourceRequest(2, 1, memory=4 << 30, runtime_env='{"image_uri": "trainer:3"}')


def test_num_workers_in_default_args_makes_no_gangs(bundle):
    (task,) = bundle.tasks("EmptyOperator(task_id='t')", "default_args={'num_workers': 8, 'num_cpus': 2}").values()
    assert task.request == ResourceRequest(2)


@pytest.mark.parametrize(
    "body, lent",
    [
        ("import ray; model.train(); ray.get_runtime_context()", "nothing"),
        ("import ray; ray.remote(len).remote([])", "cpus"),
        ("import ray; model.train(); ray.data.range(1)", "cpus"),
        ("helper()", "all"),
    ],
)
def test_a_task_lends_what_the_ray_work_in_its_code_needs(bundle, body, lent):
    source = f"def helper():\n    from ray import tune\n@task(num_gpus=1)\ndef t():\n    {body}\nt()"
    assert bundle.tasks(source)["t"].request.lend == lent


def test_a_checkpoint_argument_with_a_default_of_its_own_keeps_it(bundle):
    assert bundle.run("task(lambda checkpoint='bert-base': checkpoint, task_id='t')()")["t"] == "bert-base"


def checkpoint_of(bundle, order, keep):
    return Checkpoint(bundle.runtime, RunInfo(1, "d", "r", RunType.MANUAL, DATE), order, "t", keep, lambda: None)


@pytest.mark.parametrize("root", ["folder", "memory://checkpoints"])
def test_a_stale_attempt_cannot_displace_its_successors_checkpoint(bundle, root):
    bundle.runtime.storage = Storage(root.replace("folder", str(bundle.root)))
    stale, successor, third = (checkpoint_of(bundle, Order(number, -1, 1, 0), keep=2) for number in (1, 2, 3))
    stale.save("old")
    assert successor.load() == "old"
    successor.save("new")
    for _ in range(5):
        stale.save("late")
    with pytest.raises(TypeError):
        successor.save(one for one in ())
    assert third.load() == "new"
    fsspec.filesystem("memory").store.clear()


CACHED = """
import tools
from pathlib import Path
RATE, UNUSED = {rate}, {unused}
HERE = Path(__file__).parent

class Scaler:
    def scale(self, number):
        return number * {factor}

def helper(number):
    from late import tweak
    return Scaler().scale(number) + tools.used() + tweak() + RATE + len((HERE / "data.txt").read_text())
{padding}
@task(cache=True, cache_version={version})
def prepare(number, ds):
    {comment}
    return helper(number)

@task
def train(data):
    return {train}

train(prepare({argument}))
"""
USUAL = dict.fromkeys(["rate", "unused", "factor", "version", "train", "argument", "used", "other", "tweak", "data"], 1)
USUAL |= {"padding": "", "comment": "", "day": 1}


@pytest.mark.parametrize("change", USUAL)
def test_the_cache_key_covers_what_a_task_refers_to_and_nothing_else(bundle, change):
    def was_cached(name, **values):
        bundle.root = bundle.root.parent / name if name == "second" else bundle.root / name
        bundle.write("dags/tools.py", "def used(): return {used}\ndef other(): return {other}".format(**values))
        bundle.write("dags/late.py", "def tweak(): return {tweak}".format(**values))
        bundle.write("dags/data.txt", str(values["data"]))
        run = bundle.run(CACHED.format(**values), logical_date=datetime(2024, 1, values["day"], tzinfo=UTC))
        assert run["prepare"]
        return run.outcomes["prepare"].was_cached

    assert not was_cached("first", **USUAL)
    changed = {"padding": "\n\n", "comment": "# A note."}.get(change, 2)
    assert was_cached("second", **USUAL | {change: changed}) == (
        change in ("unused", "train", "other", "padding", "comment")
    )


def test_gpu_load_is_averaged_over_the_attempts_own_devices(monkeypatch):
    """A stand-in answers for NVML, so that there are several devices."""
    nvml = SimpleNamespace(
        NVMLError=RuntimeError,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetHandleByUUID=len,
        nvmlDeviceGetUtilizationRates=lambda device: SimpleNamespace(gpu=10 * device),
        nvmlMemory_v2=2,
        nvmlDeviceGetMemoryInfo=lambda device, version: SimpleNamespace(used=100 * device),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    meter = usage.GpuMeter(["1", "GPU-a"])
    eventually(lambda: meter.read()[0])
    assert meter.read() == (pytest.approx(0.3), 600)


ACTOR = """
def holding(offset):
    @actor
    class Model:
        def __init__(self, number):
            self.number = number

        def get(self):
            return self.number + offset

    return Model
"""


def test_an_actor_is_built_again_when_a_param_that_it_takes_changes(bundle):
    source = f"from rayflow import *\n{ACTOR}\n@dag\ndef d(number=1):\n    holding(0)(number).get()\nd()"
    (spec,) = bundle.parse(source).dags
    with CodeScope(bundle.root) as scope:
        dag = scope.load(spec.header.file)["d"]
        runs = (RunInfo(n, "d", "r", RunType.MANUAL, datetime.now(UTC), conf=f'{{"number": {n}}}') for n in (1, 2))
        outcomes = [run_attempt(dag, "get", run, Order(1, -1, 1, 0), bundle.runtime) for run in runs]
    assert [one.values[0].data for one in outcomes] == ["1", "2"]


@pytest.mark.parametrize("argument", ["number", "task(lambda x: x, task_id='same')(number)"])
def test_an_actor_in_a_mapped_group_gets_the_arguments_of_its_index(bundle, argument):
    source = f"{ACTOR}\n@task_group\ndef g(number):\n    holding(0)({argument}).get()\ng.expand(number=[1, 2, 3])"
    assert bundle.run(source)["g.get"] == [1, 2, 3]


def test_actor_classes_of_one_name_do_not_share_an_instance(bundle):
    run = bundle.run(f"{ACTOR}\nholding(10)(1).get()\nholding(20)(1).get()")
    assert (run["get"], run["get__1"]) == (11, 21)


def test_every_rank_starts_from_the_same_checkpoint_and_later_loads_the_newest(bundle):
    earlier, first, second = (
        checkpoint_of(bundle, Order(number, -1, 1, 0, rank=Rank(number - rank, rank, {})), keep=1)
        for number, rank in ((1, 0), (3, 0), (4, 1))
    )
    earlier.save("start")
    first.save("next")
    first.save("newest")
    assert (second.load(), second.load()) == ("start", "newest")


def test_each_part_of_multiple_outputs_is_stored_once(bundle):
    run = bundle.run("task(lambda: {'big': bytes(10**6), 'small': (1,)}, task_id='t', multiple_outputs=True)()")
    assert len(list(bundle.root.glob("storage/values/*/*"))) == 1
    whole = decode(run.outcomes["t"].values[-1].data, bundle.runtime.storage)
    assert whole == {"big": bytes(10**6), "small": (1,)}


def test_a_step_that_the_next_could_not_follow_is_refused(bundle):
    run = bundle.run("task(lambda: log_metric('loss', 1, step=2**63 - 1), task_id='t')()")
    assert "must be from 0 to 2**62" in run.error("t")
