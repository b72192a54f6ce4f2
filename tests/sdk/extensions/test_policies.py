import os

import pytest

from rayflow import DagBag
from rayflow.bundles.loading import extensions
from rayflow.sdk.context.plugins import PLUGINS, POLICIES
from tests.sdk.harness import states

IMPORTS = """\
from airflow.sdk import DAG, task
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
"""
ONE = "EmptyOperator(task_id='t', retries=3)"


def local_settings(bundle, source, folder="config"):
    bundle.write(f"{folder}/airflow_local_settings.py", source)


@pytest.mark.parametrize("folder", ["config", "plugins", "dags"])
def test_policies_change_what_is_scheduled_and_what_runs(bundle, folder):
    source = """
        def dag_policy(dag):
            dag.tags.add("reviewed")

        def task_policy(operator):
            operator.retries = 7
    """
    local_settings(bundle, source, folder)
    body = "task(lambda n, task: task.retries + n, task_id='t').expand(n=[0])"
    (spec,) = bundle.define(body, imports=IMPORTS).dags
    assert (spec.header.tags, spec.tasks[0].retries) == (("reviewed",), 7)
    assert bundle.run_dag(spec)["t"] == [7]


def test_a_violation_refuses_only_its_dag_and_a_skip_is_no_error(bundle):
    source = """
        from airflow.exceptions import AirflowClusterPolicySkipDag, AirflowClusterPolicyViolation

        def dag_policy(dag):
            if dag.dag_id == "beta":
                raise AirflowClusterPolicySkipDag("Not in production")

        def task_policy(task):
            if task.owner == "airflow":
                raise AirflowClusterPolicyViolation(f"{task.task_id} needs an owner")
    """
    local_settings(bundle, source)
    owners = "{'good': 'me', 'bad': 'airflow', 'beta': 'me'}"
    loop = f"for name, owner in {owners}.items():\n    with DAG(name):\n        EmptyOperator(task_id='t', owner=owner)"
    parsed, bag = bundle.parse(IMPORTS + loop), DagBag(bundle.root / "dags")
    assert [spec.header.dag_id for spec in parsed.dags] == bag.dag_ids == ["good"]
    assert [parsed.error] == list(bag.import_errors.values())
    assert "AirflowClusterPolicyViolation: The DAG 'bad'" in parsed.error and "t needs an owner" in parsed.error
    assert "'beta'" in parsed.warnings[0] and "Not in production" in parsed.warnings[0]


@pytest.mark.parametrize("source", ["import no_such_module", "def task_policy(task):\n    no_such_module"])
def test_a_broken_policy_lets_no_dag_through(bundle, source):
    local_settings(bundle, source)
    parsed = bundle.define(ONE, imports=IMPORTS)
    assert not parsed.dags and "airflow_local_settings.py" in parsed.error and "no_such_module" in parsed.error


def test_a_packages_hooks_are_called_after_the_local_ones(bundle, monkeypatch):
    source = """
        from airflow.policies import hookimpl

        @hookimpl
        def task_policy(task):
            task.retries *= 10

        @hookimpl
        def pod_mutation_hook(pod):
            pod.append("package")

        @hookimpl
        def get_airflow_context_vars(context):
            return {"cluster": context["ti"].task_id}
    """
    bundle.write("plugins/company_policies.py", source)
    local_settings(bundle, "def task_policy(task): task.retries += 1\ndef pod_mutation_hook(pod): pod.append('local')")
    monkeypatch.setattr(extensions, "installed_targets", lambda: {POLICIES: ("company_policies",), PLUGINS: ()})
    body = """
        @task
        def t(task):
            import os
            from airflow.settings import pod_mutation_hook

            pod_mutation_hook(pod := [])
            return [task.retries, pod, os.environ["AIRFLOW_CTX_CLUSTER"]]
        t()
    """
    assert bundle.run(body, imports=IMPORTS)["t"] == [10, ["local", "package"], "t"]
    assert "AIRFLOW_CTX_CLUSTER" not in os.environ


def test_resources_that_a_policy_sets_are_requested(bundle):
    local_settings(
        bundle, "def task_policy(task):\n    task.executor_config['KubernetesExecutor'] = {'request_memory': '1Gi'}"
    )
    request = bundle.tasks("EmptyOperator(task_id='t', num_cpus=2)", imports=IMPORTS)["t"].request
    assert (request.num_cpus, request.memory) == (2, 2**30)
    local_settings(bundle, "def task_policy(task):\n    task.run_as_user = 'etl'")
    assert "sets run_as_user" in bundle.define(ONE, imports=IMPORTS).error


def test_the_mutation_hook_places_the_first_try_and_chooses_queues_for_retries(bundle):
    source = """
        def task_instance_mutation_hook(task_instance):
            task_instance.pool, task_instance.priority_weight = "small", 5
            if task_instance.try_number >= 2:
                task_instance.queue = "big"
    """
    local_settings(bundle, source)
    parsed = bundle.define(ONE, imports=IMPORTS)
    (spec,) = parsed.dags[0].tasks
    assert (spec.pool, spec.priority_weight, spec.weight_rule, parsed.warnings) == ("small", 5, "absolute", [])
    assert [spec.queue_of(number) for number in range(6)] == ["default"] * 3 + ["big"] * 3


@pytest.mark.parametrize(
    "statement, named",
    [
        ("ti.queue = ti.run_id", "where it reads run_id"),
        ("ti.queue = 'a' if dag_run else 'b'", "where it reads dag_run"),
        ("ti.pool = 'other' if ti.try_number else ti.pool", "where it sets pool for a retry"),
        ("ti.state = 'skipped'", "where it sets state"),
    ],
)
def test_what_the_mutation_hook_cannot_do_is_named(bundle, statement, named):
    local_settings(bundle, f"def task_instance_mutation_hook(ti, dag_run=None):\n    {statement}")
    parsed = bundle.define(ONE, imports=IMPORTS)
    assert (parsed.dags[0].tasks[0].queue, parsed.dags[0].tasks[0].pool) == ("default", "default_pool")
    assert [named in warning for warning in parsed.warnings] == [True]


def test_a_child_task_is_under_the_task_policy(bundle):
    source = """
        from airflow.exceptions import AirflowClusterPolicyViolation

        def task_policy(task):
            if task.retries > 2:
                raise AirflowClusterPolicyViolation("Too many retries")
    """
    local_settings(bundle, source)
    before = "@task\ndef child(): ...\n@task\ndef parent(n): child.override(retries=n).submit().result()"
    finished = bundle.test("parent.override(task_id='few')(2), parent.override(task_id='many')(3)", before=before)
    assert (states(finished)["few"], states(finished)["many"]) == ("success", "failed")
