"""Answering the questions that tasks ask of people."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from rayflow.model.access import Reach
from rayflow.model.api import rest
from rayflow.model.api.selection import ANY, Condition, Selection
from rayflow.model.deferral import Fired
from rayflow.model.errors import ConflictError, InvalidError, NotFoundError
from rayflow.model.masking import MASK
from rayflow.model.questions import SEALED_IN, UNSEALED, is_required_field, is_secret_field
from rayflow.model.states import TaskState
from rayflow.operations import serializers
from rayflow.operations.checks.params import check_param
from rayflow.operations.lookups import InstanceName, check_path, find_instance
from rayflow.operations.runs.assigned_users import check_may_answer
from rayflow.operations.runs.instances import show_try
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.operations.specs import SpecReader
from rayflow.store.db.database import Connection, Database
from rayflow.store.db.paging import Record
from rayflow.store.runs import live, questions, task_instances, waits

# In a stored answer: its sensitive fields, encrypted.
SEALED = "sealed"
# In a stored question: who has fetched it through the API.
READERS = "readers"
OPEN = (Condition("state", "is", TaskState.AWAITING_INPUT), Condition("response_received", "is", False))


@dataclass
class Reply:
    user: str
    options: Sequence[str]
    params: Mapping[str, Any]
    # Airflow's clients do not send it.
    question_id: str | None


def list_questions(
    conn: Connection, selection: Selection, dag_id: str = ANY, run_id: str = ANY
) -> tuple[list[rest.Question], int]:
    """List the latest question of each task instance."""
    rows, total = questions.page(conn, selection.within(dag_id=dag_id, run_id=run_id))
    if not total:
        check_path(conn, dag_id, run_id)
    asked, specs = {(row.run, row.task_id, row.map_index): row for row in rows}, SpecReader(conn)
    askers = task_instances.instances_at(conn, list(asked))
    return [
        _describe(asked[one.run, one.task_id, one.map_index], serializers.instance(one, specs)) for one in askers
    ], total


def count_open(conn: Connection, reach: Reach) -> int:
    """Count the questions that wait for an answer."""
    return questions.page(conn, Selection([*OPEN, *reach.seen()], limit=0)).total


def show_question(conn: Connection, name: InstanceName, try_number: int | None = None) -> rest.Question:
    """Return a task instance's latest question, or the latest of one try."""
    that_try = None if try_number is None else show_try(conn, name, try_number)
    instance = find_instance(conn, *name)
    question = _find_question(conn, instance, try_number)
    return _describe(question, that_try or serializers.instance(instance, SpecReader(conn)))


def _find_question(conn: Connection, instance: Record, try_number: int | None = None, *, lock: bool = False) -> Record:
    if found := questions.latest_of(conn, instance, try_number, lock=lock):
        return found
    where = f"run {instance.run_id!r}" if try_number is None else f"try {try_number}"
    raise NotFoundError(f"The task {instance.task_id!r} has asked no question in {where}")


def answer(conn: Connection, secrets_store: SecretsStore, name: InstanceName, reply: Reply) -> rest.Answer:
    """Check and record a person's answer, and end the task's wait."""
    # The lock keeps the scheduler from ending the wait between the check and the answer.
    live.run_rows(conn, [find_instance(conn, *name).run], lock=True)
    instance = find_instance(conn, *name)
    question = _find_question(conn, instance, lock=True)
    details, now, user = json.loads(question.details), datetime.now(UTC), reply.user
    if reply.question_id not in (None, str(question.id)):
        raise ConflictError(
            f"The answer is for question {reply.question_id}, and was not recorded. "
            f"The latest question of {instance.task_id!r} is {question.id}: {details['subject']!r:.200}"
        )
    if question.answer:
        by = question.answered_by or "its defaults, when its time ran out"
        raise ConflictError(f"The question of {instance.task_id!r} has already been answered, by {by}")
    if instance.state is not TaskState.AWAITING_INPUT:
        state = instance.state or "waiting to run"
        raise ConflictError(f"The task {instance.task_id!r} no longer waits for an answer. It is {state}.")
    check_may_answer(details, user)
    if reply.question_id is None and _may_be_for_an_earlier_one(conn, question, user):
        raise ConflictError(
            f"The task {instance.task_id!r} has asked again, so the answer may be for its earlier question. It now "
            f"asks {details['subject']!r:.200}. Read that question first, or answer with its id, {question.id}."
        )
    fields = details.get("params") or {}
    options, values = _checked_options(details, reply.options), _checked_params(fields, reply.params)
    secrets = {key: values.pop(key) for key in list(values) if is_secret_field(key, fields[key])}
    person = rest.Person(id=user, name=user)
    event, sealed = _event(options, values, person, now), {}
    if secrets:
        event[SEALED_IN] = question.id
        sealed[SEALED] = secrets_store.encrypt(json.dumps(secrets))
    questions.record_answer(conn, question.id, _text(event | sealed), user, now)
    waits.fire(conn, {question.id: Fired(_text(event))})
    shown = _masked(fields, values)
    return rest.Answer(responded_by=person, responded_at=now, chosen_options=options, params_input=shown)


def note_reader(database: Database, shown: Sequence[rest.Question], user: str) -> None:
    """Record that a user has read some open questions.

    An answer that names no question counts only for one that its user has read. A task's first needs no such record.
    """
    if not (open_ids := [int(one.question_id) for one in shown if not one.response_received]):
        return
    with database.read() as conn:
        rows = questions.with_predecessors(conn, open_ids)
    if unread := [row.id for row in rows if user not in json.loads(row.details).get(READERS, ())]:
        with database.write() as conn:
            for row in questions.with_predecessors(conn, unread, lock=True):
                details = json.loads(row.details)
                details.setdefault(READERS, []).append(user)
                questions.change(conn, row.id, details=json.dumps(details))


def _may_be_for_an_earlier_one(conn: Connection, question: Record, user: str) -> bool:
    details, earlier = json.loads(question.details), questions.predecessor_of(conn, question)
    if earlier is None or user in details.get(READERS, ()):
        return False
    # Whoever has answered the very same question is not late with that answer.
    is_same = json.loads(earlier.details) | {READERS: None} == details | {READERS: None}
    return not (is_same and earlier.answered_by == user)


def close_question(conn: Connection, secrets_store: SecretsStore, attempt_id: int) -> str | None:
    """Return the answer to an attempt's last question, for the task itself. If nobody has answered, that is its
    defaults.
    """
    *earlier, last = questions.of_attempt(conn, attempt_id)
    details, text, now = json.loads(last.details), last.answer, datetime.now(UTC)
    if text is None:
        fields = details["params"]
        if not details["defaults"] or any(map(is_required_field, fields.values())):
            return None
        text = _text(_event(details["defaults"], _checked_params(fields, {}), None, now))
        questions.record_answer(conn, last.id, text, None, now)
    *_, latest = answers = [json.loads(one) for one in (*(row.answer for row in earlier), text) if one]
    unsealed = {one[SEALED_IN]: json.loads(secrets_store.decrypt(one.pop(SEALED))) for one in answers if SEALED in one}
    return json.dumps(latest | {UNSEALED: unsealed})


def rewrite_sealed(conn: Connection, rewrite: Callable[[str], str]) -> int:
    """Pass the encrypted fields of every answer through `rewrite`, and return how many answers have any."""
    answers = {row.id: json.loads(row.answer) for row in questions.with_answer_containing(conn, SEALED_IN)}
    sealed = {question_id: one for question_id, one in answers.items() if SEALED in one}
    for question_id, one in sealed.items():
        questions.change(conn, question_id, answer=json.dumps(one | {SEALED: rewrite(one[SEALED])}))
    return len(sealed)


def _event(options: list[str], values: dict[str, Any], person: rest.Person | None, now: datetime) -> dict[str, Any]:
    return {"chosen_options": options, "params_input": values, "responded_by_user": person, "responded_at": now}


def _text(event: Mapping[str, Any]) -> str:
    return msgspec.json.encode(event).decode()


def _describe(question: Record, instance: rest.TaskInstance) -> rest.Question:
    details, given = json.loads(question.details), json.loads(question.answer or "{}")
    fields = details.get("params") or {}
    return rest.Question(
        question_id=str(question.id),
        subject=details["subject"],
        body=details.get("body"),
        options=details["options"],
        defaults=details.get("defaults"),
        multiple=bool(details.get("multiple")),
        params={name: _shown_field(name, field) for name, field in fields.items()},
        assigned_users=[rest.Person(**user) for user in details.get("assigned_users") or ()],
        created_at=question.asked_at,
        response_received=bool(given),
        responded_by_user=rest.Person(**user) if (user := given.get("responded_by_user")) else None,
        responded_at=question.answered_at,
        chosen_options=given.get("chosen_options"),
        params_input=_masked(fields, given.get("params_input") or {}) if given else {},
        task_instance=instance,
    )


def _checked_options(details: Mapping[str, Any], chosen: Sequence[str]) -> list[str]:
    options, distinct = details["options"], list(dict.fromkeys(chosen))
    choices = f"Choose from {', '.join(map(repr, options))}."
    if strays := [option for option in distinct if option not in options]:
        raise InvalidError(f"{strays[0]!r:.200} is not an option. {choices}")
    if not distinct or (len(distinct) > 1 and not details.get("multiple")):
        raise InvalidError(
            f"The question takes {'at least' if details.get('multiple') else 'exactly'} one option. {choices}"
        )
    return distinct


def _checked_params(fields: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Check an answer's params against the question's fields, and fill in the defaults of those left out.

    The default of a sensitive field stays out, since only the task has it.
    """
    if strays := given.keys() - fields.keys():
        raise InvalidError(f"The question has no param {min(strays)!r:.200}. It has: {', '.join(fields) or 'none'}.")
    values = {}
    for name, field in fields.items():
        is_secret, value = is_secret_field(name, field), given.get(name)
        # A client may send back what it was shown.
        is_given = name in given and not (is_secret and value == MASK)
        if is_required_field(field) and (not is_given or (value is None and not field.get("schema"))):
            raise InvalidError(f"The param {name!r} has no default, so the answer must give it")
        if is_given:
            _check_value(name, field, value)
        if is_given or not is_secret:
            values[name] = value if is_given else field.get("value")
    return values


def _check_value(name: str, field: Mapping[str, Any], value: Any) -> None:
    try:
        check_param(name, field.get("schema") or {}, value)
    except InvalidError:
        if is_secret_field(name, field):
            raise InvalidError(f"Invalid value for param {name!r}: it must fit {json.dumps(field['schema'])}") from None
        raise


def _shown_field(name: str, field: Mapping[str, Any]) -> dict[str, Any]:
    is_required, value = is_required_field(field), field.get("value")
    if is_required:
        value = None
    elif value and is_secret_field(name, field):
        value = MASK
    return {**field, "value": value, "required": is_required}


def _masked(fields: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    return {**values, **{name: MASK for name, field in fields.items() if is_secret_field(name, field)}}
