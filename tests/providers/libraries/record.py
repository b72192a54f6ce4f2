"""Writes expected.json from the serialized DAGs of a real Airflow 3.3 that has the same libraries. Run it there."""

import json
import os
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# So that no library reports its use.
ENVIRONMENT = {"DO_NOT_TRACK": "1", "AIRFLOW__COSMOS__ENABLE_TELEMETRY": "false"}
SAME_IN_A_DAG = "description max_active_runs max_active_tasks max_consecutive_failed_dag_runs"
SAME_IN_A_TASK = """
    trigger_rule depends_on_past wait_for_downstream retries queue pool pool_slots priority_weight owner is_setup
    is_teardown max_active_tis_per_dag
"""


def fields(source, names):
    return {name: getattr(source, name) for name in names.split()}


def describe_task(task):
    return fields(task, SAME_IN_A_TASK) | {
        "operator": task.operator_name,
        "upstream": sorted(task.upstream_task_ids),
        "group": task.task_group.group_id,
        "is_mapped": task.is_mapped,
        "retry_delay": task.retry_delay.total_seconds(),
        "execution_timeout": task.execution_timeout and task.execution_timeout.total_seconds(),
        "outlets": [outlet.name for outlet in task.outlets],
        "template_fields": sorted(task.template_fields),
    }


def describe_dag(dag):
    first = dag.catchup and dag.next_dagrun_info(last_automated_run_info=None)
    return fields(dag, SAME_IN_A_DAG) | {
        "timetable": [type(dag.timetable).__name__, getattr(dag.timetable, "_expression", None)],
        "catchup": dag.catchup,
        "first_run": first and [moment.isoformat() for moment in (*first.data_interval, first.run_after)],
        "tags": sorted(dag.tags),
        "tasks": {task.task_id: describe_task(task) for task in dag.tasks},
    }


def main(home):
    os.environ |= ENVIRONMENT | {"AIRFLOW_HOME": home, "WAREHOUSE": f"{home}/shop.duckdb"}
    os.environ["AIRFLOW__COSMOS__ENABLE_CACHE"] = "false"
    sys.path.append(str(HERE / "dags"))
    from airflow.dag_processing.dagbag import DagBag
    from airflow.serialization.serialized_objects import DagSerialization

    bag = DagBag(HERE / "dags")
    assert not bag.import_errors, bag.import_errors
    stored = {name: DagSerialization.from_dict(DagSerialization.to_dict(dag)) for name, dag in bag.dags.items()}
    described = {name: describe_dag(dag) for name, dag in stored.items()}
    (HERE / "expected.json").write_text(json.dumps(described, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
