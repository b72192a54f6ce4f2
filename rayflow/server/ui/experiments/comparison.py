"""The Compare tab of a DAG, a run and a sweep: a table of trials, their curves and parallel coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Query

from rayflow.model.api.experiments import METRICS, PARAMS, Comparison, Trial
from rayflow.model.dag_spec import instance_name
from rayflow.model.errors import InvalidError
from rayflow.operations.experiments.comparing import Scope, Trials
from rayflow.operations.monitoring import curves
from rayflow.operations.transactions import Database
from rayflow.server.inputs import LONGEST_PATTERN
from rayflow.server.ui import links
from rayflow.server.ui.charts import Plot, plot_of
from rayflow.server.ui.experiments.best import by_importance, is_lower_better, varying_params
from rayflow.server.ui.experiments.parallel import Parallel
from rayflow.server.ui.paging import Pager

MOST_PICKED = 30
# Of each kind, in the table and among the parallel coordinates.
MOST_COLUMNS, MOST_AXES = 100, 7

Name = Annotated[str | None, Query(max_length=LONGEST_PATTERN)]
Picks = Annotated[list[str] | None, Query(max_length=MOST_PICKED)]


class Choices(NamedTuple):
    sort: str | None
    metric: str | None
    task: str | None
    tag: str | None
    picks: list[str]


async def _choices(
    sort: Name = None, metric: Name = None, task: Name = None, tag: Name = None, pick: Picks = None
) -> Choices:
    return Choices(sort, metric, task, tag, pick or [])


Choosing = Annotated[Choices, Depends(_choices)]


class Row(NamedTuple):
    # From 1, among all that pass the filter. Its curve and its line go by it too.
    number: int
    trial: Trial
    pick: str


@dataclass
class Compared:
    scope: Scope
    choices: Choices
    # Why the filter or the order was not applied, or why nothing could be read.
    problem: str | None = None
    found: Comparison = field(default_factory=lambda: Comparison([], 0, [], []))
    unfiltered: int = 0
    sort: str = ""
    metric: str = ""
    rows: Sequence[Row] = ()
    picked: Sequence[Row] = ()
    columns: Sequence[str] = ()
    # The params in which the trials do not differ.
    shared: Sequence[tuple[str, Any]] = ()
    tasks: Sequence[str] = ()
    tags: Sequence[str] = ()
    has_several_parents: bool = False
    plot: Plot | None = None
    parallel: Parallel | None = None
    csv_url: str = ""


def pick_of(trial: Trial) -> str:
    """Name a trial in a URL. Only a run's id can have a slash."""
    return f"{trial.map_index}/{trial.task_id}/{trial.run_id}"


def compare(database: Database, given: Scope, choices: Choices, pager: Pager) -> Compared:
    scope = replace(
        given, task_ids=given.task_ids or list(filter(None, [choices.task])), tags=list(filter(None, [choices.tag]))
    )
    view = Compared(given, choices)
    try:
        with database.read() as conn:
            trials = Trials(conn, scope)
    except InvalidError as error:
        return replace(view, problem=str(error))
    whole = trials.whole
    view.tasks = sorted({*scope.task_ids, *(one.task_id for one in whole.trials)})
    view.tags = sorted({*scope.tags, *(tag for one in whole.trials for tag in one.tags)})
    view.has_several_parents = len({one.parent for one in whole.trials} - {None}) > 1
    if not whole.trials:
        return view
    view.unfiltered, view.metric = len(whole.trials), _metric(whole, choices)
    # Within a run the best comes first, and across runs the newest.
    best_first = f"{'' if is_lower_better(view.metric) else '-'}{METRICS}{view.metric}"
    view.sort = choices.sort or (best_first if scope.run_ids else "")
    order_by = list(filter(None, [view.sort]))
    try:
        view.found = trials.select([pager.search], order_by)
    except InvalidError as error:
        view.found, view.problem = whole, str(error)
    rows = [Row(number, trial, pick_of(trial)) for number, trial in enumerate(view.found.trials, 1)]
    view.rows, view.picked = pager.cut(rows), [row for row in rows if row.pick in choices.picks]
    filters = {"run_id": scope.run_ids, "task_id": scope.task_ids, "tag": scope.tags, "where": pager.search or None}
    view.csv_url = f"{links.api(scope.dag_id)}/compare{links.query(**filters, order_by=order_by, format='csv')}"
    _choose_columns(view, whole)
    _draw(database, trials, view)
    return view


def _metric(whole: Comparison, choices: Choices) -> str:
    sorted_by = (choices.sort or "").removeprefix("-").removeprefix(METRICS)
    return next(
        (name for name in (choices.metric, sorted_by) if name and name in whole.metrics),
        by_importance(whole.metrics)[0],
    )


def _choose_columns(view: Compared, whole: Comparison) -> None:
    varying = varying_params(whole.trials, whole.params) if len(whole.trials) > 1 else whole.params
    metrics = dict.fromkeys([view.metric, *by_importance(whole.metrics)][:MOST_COLUMNS])
    # In an order that does not change with the metric, so that a column stays under the pointer.
    view.columns = [METRICS + name for name in by_importance(sorted(metrics))] + [
        PARAMS + name for name in varying[:MOST_COLUMNS]
    ]
    differing = set(varying)
    view.shared = [pair for pair in whole.trials[0].params.items() if pair[0] not in differing]


def _draw(database: Database, trials: Trials, view: Compared) -> None:
    """Draw the rows that are ticked, or else those of the page. The parallel coordinates have the rest behind them."""
    if not (rows := view.picked or view.rows):
        return
    names = {row.number: _name(row.trial, has_run=not view.scope.run_ids) for row in rows}
    numbers = {row.pick: row.number for row in rows}
    with database.read() as conn:
        found = trials.curves(conn, [row.trial for row in rows], view.metric)
    lines = [
        curves.Curve(view.metric, number := numbers[pick_of(trial)], None, names[number], 0, stretches)
        for trial, stretches in found
    ]
    view.plot = plot_of(database, lines)
    # What only sets other tasks apart would take the few axes, and say nothing of this metric.
    scored = [one for one in trials.whole.trials if view.metric in one.metrics]
    shown = [column.removeprefix(PARAMS) for column in view.columns if column.startswith(PARAMS)]
    params = [PARAMS + name for name in (varying_params(scored, shown) if scored[1:] else shown)[:MOST_AXES]]
    beside = {METRICS + name for one in scored for name in one.metrics if name != view.metric}
    others = [column for column in view.columns if column in beside]
    if axes := [*params, *others[: min(MOST_AXES - len(params), 2)]]:
        named = {number - 1: name for number, name in names.items()}
        view.parallel = Parallel(
            view.found.trials, [*axes, METRICS + view.metric], named, is_lower_better=bool(is_lower_better(view.metric))
        )


def _name(trial: Trial, *, has_run: bool) -> str:
    own = f"{trial.task_id}[{trial.label}]" if trial.label else instance_name(trial.task_id, trial.map_index)
    return f"{own} in {trial.run_id}" if has_run else own
