"""The questions that tasks ask of people, which Airflow calls human-in-the-loop details."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

from rayflow.model.api import rest
from rayflow.model.api.selection import Condition
from rayflow.operations import serializers
from rayflow.operations.lookups import find_instance
from rayflow.operations.runs import approvals
from rayflow.operations.specs import SpecReader
from rayflow.server.api.inputs import Body, MapIndex, Moment, Number, Pattern, Text, Words
from rayflow.server.api.runs.task_instances import StateListing, check_path, get_task_instance_try_details
from rayflow.server.services import Context, Services
from rayflow.store.runs import questions, task_instances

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
def get_hitl_details(
    services: Context, http: Request, dag_id: str, dag_run_id: str, query: Annotated[QuestionListing, Query()]
) -> Questions:
    found = list_questions(services, dag_id, dag_run_id, query)
    approvals.note_reader(services.database, found.hitl_details, http.user)
    return found


def list_questions(services: Services, dag_id: str, dag_run_id: str, query: QuestionListing) -> Questions:
    searches = (("subject", query.subject_search), ("body", query.body_search))
    conditions = [*query.states(), *(Condition(field, "pattern", text) for field, text in searches if text)]
    with services.database.read() as conn:
        rows, total = questions.page(conn, query.selection(services, *conditions, dag_id=dag_id, run_id=dag_run_id))
        if not total:
            check_path(conn, dag_id, dag_run_id)
        asked, specs = {(row.run, row.task_id, row.map_index): row for row in rows}, SpecReader(conn)
        described = [
            approvals.describe(asked[one.run, one.task_id, one.map_index], serializers.instance(one, specs))
            for one in task_instances.instances_at(conn, list(asked))
        ]
    return Questions(described, total)


@router.get(QUESTION)
def get_hitl_detail(
    services: Context, http: Request, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex
) -> rest.Question:
    found = latest_question(services, dag_id, dag_run_id, task_id, map_index)
    approvals.note_reader(services.database, [found], http.user)
    return found


def latest_question(services: Services, dag_id: str, dag_run_id: str, task_id: str, map_index: int) -> rest.Question:
    with services.database.read() as conn:
        instance = find_instance(conn, dag_id, dag_run_id, task_id, map_index)
        return approvals.describe(
            approvals.find_question(conn, instance), serializers.instance(instance, SpecReader(conn))
        )


@router.get(QUESTION + "/tries/{try_number}")
def get_hitl_detail_try_detail(
    services: Context,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    map_index: MapIndex,
    try_number: Number,
) -> rest.Question:
    that_try = get_task_instance_try_details(services, dag_id, dag_run_id, task_id, try_number, map_index)
    with services.database.read() as conn:
        instance = find_instance(conn, dag_id, dag_run_id, task_id, map_index)
        found = approvals.describe(approvals.find_question(conn, instance, try_number), that_try)
    approvals.note_reader(services.database, [found], http.user)
    return found


@router.patch(QUESTION)
def update_hitl_detail(
    services: Context, http: Request, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex, body: AnswerBody
) -> rest.Answer:
    """An answer to any but the open question is a conflict. Without `question_id`, so is one that may be."""
    names = (dag_id, dag_run_id, task_id, map_index)
    reply = approvals.Reply(http.user, body.chosen_options, body.params_input, body.question_id)
    with services.database.write() as conn:
        return approvals.answer(conn, services.secrets_store, names, reply)
