"""The questions that tasks ask of people, which Airflow calls human-in-the-loop details."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

from rayflow.model.api import rest
from rayflow.model.api.selection import Condition
from rayflow.operations.lookups import InstanceName
from rayflow.operations.runs import approvals
from rayflow.server.api.runs.task_instances import StateListing
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.inputs import Body, MapIndex, Moment, Number, Pattern, Text, Words
from rayflow.server.services import ServicesDep

router = APIRouter(prefix="/dags/{dag_id}/dagRuns/{dag_run_id}", tags=["Task Instance"])

QUESTION = "/taskInstances/{task_id}/{map_index}/hitlDetails"


class QuestionListing(StateListing):
    special = ("state", "subject_search", "body_search")

    dag_id_pattern: Pattern | None = None
    task_id: str | None = None
    task_id_pattern: Pattern | None = None
    map_index: MapIndex | None = None
    response_received: bool | None = None
    responded_by_user_id: Words = []
    responded_by_user_name: Words = []
    subject_search: Pattern | None = None
    body_search: Pattern | None = None
    created_at_gte: Moment | None = None
    created_at_gt: Moment | None = None
    created_at_lte: Moment | None = None
    created_at_lt: Moment | None = None


class AnswerBody(Body):
    chosen_options: list[str]
    params_input: dict[str, Any] = {}
    question_id: Text | None = None


@dataclass
class Questions:
    hitl_details: list[rest.Question]
    total_entries: int


@router.get("/hitlDetails")
@checks_team
def get_hitl_details(
    services: ServicesDep, http: Request, dag_id: str, dag_run_id: str, query: Annotated[QuestionListing, Query()]
) -> Questions:
    searches = (("subject", query.subject_search), ("body", query.body_search))
    conditions = [
        *http.auth.reach.seen(),
        *query.states(),
        *(Condition(field, "pattern", text) for field, text in searches if text),
    ]
    with services.database.read() as conn:
        found, total = approvals.list_questions(conn, query.selection(services, *conditions), dag_id, dag_run_id)
    approvals.note_reader(services.database, found, http.user)
    return Questions(found, total)


@router.get(QUESTION)
def get_hitl_detail(
    services: ServicesDep, http: Request, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex
) -> rest.Question:
    with services.database.read() as conn:
        found = approvals.show_question(conn, InstanceName(dag_id, dag_run_id, task_id, map_index))
    approvals.note_reader(services.database, [found], http.user)
    return found


@router.get(QUESTION + "/tries/{try_number}")
def get_hitl_detail_try_detail(
    services: ServicesDep,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    map_index: MapIndex,
    try_number: Number,
) -> rest.Question:
    with services.database.read() as conn:
        found = approvals.show_question(conn, InstanceName(dag_id, dag_run_id, task_id, map_index), try_number)
    approvals.note_reader(services.database, [found], http.user)
    return found


@router.patch(QUESTION)
def update_hitl_detail(
    services: ServicesDep,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    map_index: MapIndex,
    body: AnswerBody,
) -> rest.Answer:
    """An answer to any but the open question is a conflict. Without `question_id`, so is one that may be."""
    name = InstanceName(dag_id, dag_run_id, task_id, map_index)
    reply = approvals.Reply(http.user, body.chosen_options, body.params_input, body.question_id)
    with services.database.write() as conn:
        return approvals.answer(conn, services.secrets_store, name, reply)
