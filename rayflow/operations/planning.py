"""Asking a DAG's timetable about its runs. A custom one is DAG code, so the processor asks it for us."""

from datetime import UTC, datetime

import msgspec

from rayflow.model.dag_spec import DagHeader
from rayflow.model.errors import InvalidError, RayflowError
from rayflow.model.protocol.planning import ManualRun, Plan, PlannedRun, ProcessorRequest, TimetableQuery
from rayflow.operations.checks import sandbox
from rayflow.store.coordination import component_rpc, heartbeats
from rayflow.store.db.database import Database
from rayflow.timetables.planner import Planner

# Above the default time limit of a parse, so that a timetable that hangs is reported with its stack.
PROCESSOR_TIMEOUT = 45
# A schedule that seldom fires takes long over each run.
FEW_RUNS, BUILT_IN_SECONDS, SECONDS_PER_RUN = 10, 2, 0.0005


class NoProcessorError(RayflowError):
    pass


def plan(database: Database, header: DagHeader, query: TimetableQuery) -> list[PlannedRun]:
    """Ask a DAG's timetable for runs. It may take a while, so call it outside any transaction."""
    timetable = header.schedule.timetable
    if not timetable.is_custom:
        if not isinstance(query, ManualRun) and query.most > FEW_RUNS:
            what = f"Working out {query.most:,} runs of the DAG {header.dag_id!r}"
            return sandbox.call(what, BUILT_IN_SECONDS + SECONDS_PER_RUN * query.most, _answer, header, query)
        return _answer(header, query)
    why = f"The DAG {header.dag_id!r} has the custom timetable {timetable.kind}"
    answer = ask_processor(database, ProcessorRequest(header.dag_id, query), why)
    found = msgspec.json.decode(answer, type=Plan)
    if found.error:
        raise InvalidError(f"The timetable of the DAG {header.dag_id!r} failed.\n{found.error}")
    return found.runs


def _answer(header: DagHeader, query: TimetableQuery) -> list[PlannedRun]:
    return Planner(header).answer(query)


def ask_processor(database: Database, request: ProcessorRequest, why: str) -> str:
    """Send a request to the DAG processor and return its answer. `why` begins the error if none answers."""
    with database.read() as conn:
        beat = heartbeats.latest(conn).get("dag_processor")
    question = msgspec.json.encode(request).decode()
    is_alive = beat and datetime.now(UTC) - beat < heartbeats.LONGEST_SILENCE
    if not (is_alive and (answer := component_rpc.ask(database, "processor", question, PROCESSOR_TIMEOUT))):
        raise NoProcessorError(
            f"{why}, which takes a DAG processor, and none is answering. Start one: rayflow dag-processor"
        )
    return answer
