"""Refusing shipped code whose tasks could be sent to workers that lack its packages."""

import time

import msgspec

from rayflow.model.bundles import Trial
from rayflow.model.errors import InvalidError
from rayflow.model.protocol.cluster import PackageAnswer, PackageNeed, SchedulingClass
from rayflow.operations.runs.pending_reason import SCHEDULER_TIMEOUT
from rayflow.store.coordination import component_rpc
from rayflow.store.db.database import Database

# Begins the question, before its JSON.
PACKAGES_QUESTION = "packages "
# An idle node has to start its agent first.
NODES_TIMEOUT, PAUSE_SECONDS = 15, 0.02
ADVICE = "Install them there, name them in the task's runtime_env, or send it elsewhere with label_selector."


def check_workers(database: Database, trial: Trial) -> None:
    """Ask the scheduler whether the nodes that could run each task have its packages, and raise if one lacks any.

    A node that does not answer in time, or has yet to join, is taken to have them.
    """
    needs: dict[tuple[SchedulingClass, tuple[str, ...]], PackageNeed] = {}
    for task in trial.dags[0].tasks:
        if packages := tuple(trial.packages.get(task.task_id, ())):
            sched_class = SchedulingClass(task.executor or "", task.request, task.queue)
            needs.setdefault((sched_class, packages), PackageNeed(task.task_id, sched_class, packages))
    question = PACKAGES_QUESTION + msgspec.json.encode(list(needs.values())).decode()
    deadline = time.monotonic() + NODES_TIMEOUT
    while needs and (text := component_rpc.ask(database, "scheduler", question, SCHEDULER_TIMEOUT)):
        answer = msgspec.json.decode(text, type=PackageAnswer)
        if answer.problems:
            raise InvalidError("\n".join([*answer.problems, ADVICE]))
        if not answer.is_pending or time.monotonic() > deadline:
            return
        time.sleep(PAUSE_SECONDS)
