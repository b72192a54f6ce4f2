"""Questions to a stored schedule, put as the scheduler and the API server put them."""

from contextlib import nullcontext

import time_machine

from rayflow.model.dag_spec import DagHeader
from rayflow.model.protocol.planning import ManualRun, NextRuns
from rayflow.model.states import RunType
from rayflow.timetables import DagRunInfo, DataInterval
from rayflow.timetables.planner import Planner


def next_run(schedule, last, now=None):
    with time_machine.travel(now, tick=False) if now else nullcontext():
        found = Planner(DagHeader("d", "d.py", schedule)).answer(NextRuns(last, 1))
    return DagRunInfo(found[0].run_after, DataInterval(*found[0].interval)) if found else None


def manual_interval(schedule, date):
    return Planner(DagHeader("d", "d.py", schedule)).answer(ManualRun(RunType.MANUAL, date, date, None))[0].interval
