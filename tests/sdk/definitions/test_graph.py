import cProfile
import pstats

import pytest

from rayflow.model.dag_spec import CombinedLength, EdgeLabel, FixedLength, ValueLength, ValueRef
from rayflow.model.resources import ResourceRequest
from tests.sdk.harness import IMPORTS

HELPERS = (
    IMPORTS + "e = lambda name, **options: EmptyOperator(task_id=name, **options)\n@task\ndef f(x=None, y=None): pass\n"
)


@pytest.fixture
def tasks(bundle):
    return lambda body, arguments="": bundle.tasks(body, arguments, imports=HELPERS)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("e('a') >> [e('b'), e('c')] >> e('d')", "a>b a>c b>d c>d"),
        ("[e('b'), e('c')] << e('a') << e('z')", "a>b a>c z>a"),
        ("chain(e('a'), [e('b'), e('c')], [e('d'), e('e')])", "a>b a>c b>d c>e"),
        ("chain_linear([e('a'), e('b')], [], [e('c'), e('d')])", "a>c a>d b>c b>d"),
        ("cross_downstream([e('a'), e('b')], [e('c')])", "a>c b>c"),
        ("f({'deep': [f()]}, y=e('a').output['key'])", "a>f__1 f>f__1"),
        ("b = BashOperator(task_id='b', bash_command='x')\nb.bash_command = f()", "f>b"),
        ("with TaskGroup('g') as g: e('x') >> e('y')\ne('a') >> g >> e('z')", "a>g.x g.x>g.y g.y>z"),
        ("e('a') >> TaskGroup('empty') >> e('z')", "a>z"),
        ("with TaskGroup('g') as g: e('w') >> e('t').as_teardown()\ng >> e('z')", "g.w>g.t g.w>z"),
        ("with e('s').as_setup() >> e('t').as_teardown(): e('a') >> e('b')", "a>b b>t s>a s>t"),
        (
            "with e('s').as_setup() >> e('t').as_teardown():\n  with e('S').as_setup() >> e('T').as_teardown(): e('w')",
            "S>T S>w T>t s>S s>t w>T",
        ),
    ],
)
def test_each_way_of_writing_dependencies_gives_its_edges(tasks, body, expected):
    edges = [f"{before}>{task.task_id}" for task in tasks(body).values() for before in task.upstream]
    assert sorted(edges) == expected.split()


def test_a_label_names_the_edges_through_it(bundle):
    parsed = bundle.define("e('a') >> Label('yes') >> [e('b'), e('c')]", imports=HELPERS)
    assert parsed.dags[0].edge_labels == (EdgeLabel("a", "b", "yes"), EdgeLabel("a", "c", "yes"))


def test_repeated_tasks_and_groups_are_numbered(tasks):
    found = tasks("@task_group\ndef g(): f(); f()\ng(); g(); f.override(task_id='f__7')(); f(); f()")
    assert list(found) == ["g.f", "g.f__1", "g__1.f", "g__1.f__1", "f__7", "f", "f__8"]


def test_an_operator_without_a_dag_joins_that_of_its_neighbour(bundle):
    parsed = bundle.parse(HELPERS + "d = DAG('d')\ne('a', dag=d) >> e('b')\n@d.task\ndef c(): pass\nc()")
    assert [task.task_id for task in parsed.dags[0].tasks] == ["a", "c", "b"]


def test_only_work_between_a_setup_and_its_teardown_is_in_its_scope(tasks):
    found = tasks("s, w = e('s'), e('w')\ns >> w >> e('far') >> e('t').as_teardown(setups=s)\nw >> e('beyond')")
    assert {name: task.setups for name, task in found.items() if task.setups} == {"far": ("s",), "t": ("s",)}
    assert found["t"].trigger_rule == "all_done_setup_success"


def test_an_expansion_says_how_its_length_is_found(tasks):
    found = tasks("a, b = e('a').output, e('b').output\nf.expand(x=[1, 2], y=a.zip(b.map(str.upper)))")
    lengths = (ValueLength(ValueRef("a")), ValueLength(ValueRef("b")))
    assert found["f"].expansion == CombinedLength("product", (FixedLength(2), CombinedLength("min", lengths)))
    assert found["f"].inputs == (ValueRef("a"), ValueRef("b"))


def test_every_task_of_a_mapped_group_has_its_expansion(tasks):
    found = tasks("@task_group\ndef g(x): f(x); e('other')\ng.expand(x=e('source').output)")
    for name in ("g.f", "g.other"):
        assert (found[name].mapped_group, found[name].upstream) == ("g", ("source",))
        assert found[name].expansion == ValueLength(ValueRef("source"))


def test_the_nearest_default_args_win_and_unknown_ones_are_ignored(tasks):
    found = tasks(
        "e('a'); e('b', retries=3)\nwith TaskGroup('g', default_args={'retries': 2}): e('c')",
        "default_args={'retries': 1, 'depend_on_past': True, 'catchup': False}",
    )
    assert [task.retries for task in found.values()] == [1, 3, 2]


def test_an_empty_operator_needs_a_worker_only_for_its_callbacks(tasks):
    found = tasks("e('plain', on_failure_callback=print); e('telling', on_success_callback=print)")
    assert [task.is_empty for task in found.values()] == [True, False]


@pytest.mark.parametrize(
    ("options", "defaults", "expected"),
    [
        ("num_cpus=2, memory='4GiB'", {}, ResourceRequest(2, 0, 4 * 2**30)),
        ("gpu_memory='2GiB', accelerator_type=['T4']", {}, ResourceRequest(gpu_memory=2**31, accelerator_type="T4")),
        ("accelerator_type=['T4', 'L4', 'T4']", {}, ResourceRequest(accelerator_type=("T4", "L4"))),
        ("num_gpus=0.5", {"num_gpus": 1, "memory": "1.5GB"}, ResourceRequest(0, 0.5, 1_500_000_000)),
        (
            "executor_config={'RayExecutor': {'isolated': True, 'num_cpus': 3}}",
            {"num_cpus": 1},
            ResourceRequest(3, isolated=True),
        ),
        ("resources={'cpus': 2, 'ram': 512}", {}, ResourceRequest(2, 0, 512 * 2**20)),
    ],
)
def test_resources_can_be_asked_for_in_several_ways(tasks, options, defaults, expected):
    body = f"f.override({options})()\nBashOperator.partial(task_id='b', {options}).expand(bash_command=['x'])"
    assert [task.request for task in tasks(body, f"default_args={defaults}").values()] == [expected, expected]


def test_an_operators_own_memory_argument_is_not_a_request(tasks):
    body = """
        class Job(BaseOperator):
            def __init__(self, memory, **kwargs):
                super().__init__(**kwargs)
                assert memory == "lots"
        Job(task_id="job")
    """
    assert tasks(body, "default_args={'memory': 'lots'}")["job"].request == ResourceRequest()


def test_a_task_keeps_its_own_dates_only_where_they_are_narrower(tasks):
    found = tasks(
        "e('early', start_date=datetime(2020, 1, 1)); e('late', start_date=datetime(2025, 1, 1))",
        "start_date=datetime(2024, 1, 1)",
    )
    assert (found["early"].start_date, found["late"].start_date.year) == (None, 2025)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("e('a'); e('a')", "already has a task or group with the id 'a'"),
        ("a = EmptyOperator(task_id='a'); a >> e('b') >> a", "has a cycle: a >> b >> a"),
        ("e('a') >> f", "Call it first"),
        ("e('a', retires=1)", "no argument 'retires'. Did you mean 'retries'?"),
        ("e('a', trigger_rule='sometimes')", "trigger_rule must be one of"),
        ("f().operator.trigger_rule = 'sometimes'", "trigger_rule must be one of"),
        ("e('a b')", "A task id is"),
        ("e('a', gpu_memory=20)", "gpu_memory must be a size of at least 1MiB"),
        ("e('a', accelerator_type={'H100', 'A100'})", "a list of names in order of preference"),
        ("e('a', accelerator_type=[])", "a list of names in order of preference"),
        ("e('a', num_gpus=1.5)", "Task 'a': num_gpus must be a whole number"),
        ("e('a', memory='much')", "such as '512MiB'"),
        ("e('a', executor_config={'RayExecutor': {'cpus': 1}})", "must be a dict of"),
        ("e('a', run_as_user='root')", "sets run_as_user: Rayflow does not support"),
        ("f(z=1)", "unexpected keyword argument 'z'"),
        ("f.expand(x='abc')", "give a list, a dict or the output of a task"),
        ("f.partial(x=1).expand(x=[2])", "given to partial() and is expanded over too"),
        ("BashOperator.partial(task_id='b').expand(retries=[1])", "give it to partial()"),
        ("[item for item in f()]", "Use .expand()"),
        ("task_group('g')(lambda x: f.expand(x=[1])).expand(x=[1])", "is mapped already"),
        ("chain([e('a')], [e('b'), e('c')])", "have 1 and 2 items"),
        ("DAG('other', catchpu=False)", "Did you mean 'catchup'?"),
    ],
)
def test_a_mistake_is_an_import_error_with_its_cause_and_line(bundle, body, message):
    error = bundle.define(body, imports=HELPERS).error
    assert message in error
    assert '"dags/main.py", line 7' in error
    assert "rayflow/" not in error and str(bundle.root) not in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("schedule='61 * * * *'", "61 * * * *"),
        ("schedule='@daily', catchup=True", "needs a start_date"),
        ("schedule='@daily', params={'day': Param(type='string')}", "param 'day' needs a default"),
        ("params={'n': Param(9, maximum=5)}", "Invalid value for param 'n'"),
        ("schedule=[Asset('orders'), '@daily']", "made of one or more assets"),
    ],
)
def test_a_wrong_dag_argument_names_the_dags_line(bundle, arguments, message):
    error = bundle.define("pass", arguments).error
    assert message in error and '"dags/main.py", line 3' in error


def test_two_parses_serialize_alike_whatever_the_defaults_are(bundle):
    arguments = "tags={'b', 'a'}, params={'thing': object(), 'bag': {'y', 'x'}, 'nan': float('nan')}"
    first, second = (bundle.define("[f(), f()] >> f()", arguments, HELPERS).dags[0] for _ in range(2))
    assert first == second
    assert [param.default for param in first.header.params.values()] == ["<object object>", ["x", "y"], "NaN"]


@pytest.mark.parametrize(
    "body",
    [
        "value = f()\nfor _ in range(N): value = f(value)",
        "first = f()\nf([f(first) for _ in range(N)])",
        "chain(*[task_group(group_id='g')(lambda: f(f()))() for _ in range(N)])",
    ],
)
def test_a_task_costs_no_more_to_parse_for_being_one_of_many(tasks, body):
    def calls_for_each(count):
        with cProfile.Profile() as profile:
            tasks(body.replace("N", str(count)))
        return pstats.Stats(profile).total_calls / count

    calls_for_each(1)
    assert calls_for_each(1000) <= calls_for_each(100)
