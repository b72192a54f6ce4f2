"""Runs in Airflow's environment, and does what its users would. It spares each command the start of a process.

Each line of its input is a JSON list, with the arguments of an `airflow` command or the name and the arguments of a
function here. It answers each with a line.
"""

import json
import os
import sys
import traceback

answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)


def add_notes(dag_id, run_id, task_id):
    from airflow.models.dagrun import DagRun
    from airflow.utils.session import create_session

    with create_session() as session:
        run = session.query(DagRun).filter_by(dag_id=dag_id, run_id=run_id).one()
        run.note = "a note on the run"
        run.get_task_instance(task_id, session=session).note = "a note on the task"


def clear(dag_id, run_id, task_id):
    from airflow.models.taskinstance import TaskInstance, clear_task_instances
    from airflow.utils.session import create_session

    with create_session() as session:
        instances = session.query(TaskInstance).filter_by(dag_id=dag_id, run_id=run_id, task_id=task_id).all()
        clear_task_instances(instances, session)


def command(*arguments):
    from airflow.cli.cli_parser import get_parser

    parsed = get_parser().parse_args(arguments)
    parsed.func(parsed)


for line in sys.stdin:
    name, *arguments = json.loads(line)
    try:
        globals()[name](*arguments)
        print(json.dumps(None), file=answers)
    except BaseException:
        print(json.dumps(traceback.format_exc()), file=answers)
