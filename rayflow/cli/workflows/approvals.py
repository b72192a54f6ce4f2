"""`rayflow approvals`."""

import json
from typing import Annotated

from typer import Argument, Option, Typer

from rayflow.cli.options import (
    DagId,
    Format,
    MapIndex,
    Output,
    RunName,
    TaskId,
    Url,
    client,
    find_run,
    read_conf,
    read_map_index,
)
from rayflow.cli.output import plain, show

app = Typer(help="List and answer the questions that tasks ask of people.", no_args_is_help=True)

ASKER = tuple(f"task_instance.{name}" for name in ("dag_id", "task_id", "dag_run_id", "rendered_map_index"))


@app.command("list")
def list_questions(
    dag_id: Annotated[str, Argument(metavar="[DAG_ID]", help="Every DAG if left out.", show_default=False)] = "~",
    everything: Annotated[bool, Option("--all", help="Also those that no longer wait for an answer.")] = False,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """List the questions that wait for an answer, oldest first."""
    columns = ["question_id", *ASKER, "subject", "options"]
    if everything:
        columns.append("chosen_options")
    show(client(url).questions(dag_id, only_open=not everything), output, columns, if_empty="No questions.")


@app.command("show")
def show_question(
    dag_id: DagId,
    task_id: TaskId,
    run: RunName,
    map_index: MapIndex = None,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Show a question in full."""
    api = client(url)
    question = api.question(dag_id, find_run(api, dag_id, run).dag_run_id, task_id, read_map_index(map_index))
    if output is Format.JSON:
        show([question], output, ())
        return
    facts = {
        "Question": question.question_id,
        "Choose any of" if question.multiple else "Choose one of": question.options,
        "Defaults": question.defaults,
        **{f"Param {name}": json.dumps(param, ensure_ascii=False) for name, param in question.params.items()},
        "For": [user.name for user in question.assigned_users],
        "Answer": question.chosen_options,
        "Answered by": question.responded_by_user and question.responded_by_user.name,
    }
    lines = [question.subject, *(question.body or "").splitlines(), ""]
    print("\n".join(map(plain, [*lines, *(f"{name}: {plain(fact)}" for name, fact in facts.items() if fact)])))


@app.command()
def answer(
    dag_id: DagId,
    task_id: TaskId,
    run: RunName,
    options: Annotated[list[str], Argument(metavar="OPTION...", help="Such as Approve.")],
    params: Annotated[str | None, Option(metavar="JSON", help="The form's fields, as a JSON object.")] = None,
    question: Annotated[str | None, Option(metavar="ID", help="Refuse if the task has asked another since.")] = None,
    map_index: MapIndex = None,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Answer a question. That cannot be undone."""
    values, api = read_conf(params, "--params"), client(url)
    # Not fetched first, which the server would take for the person's having read it.
    names = (dag_id, find_run(api, dag_id, run).dag_run_id, task_id, read_map_index(map_index))
    given = api.answer_task(names, options, values, question)
    show([given], output, ("chosen_options", "responded_by.name", "responded_at"))
