"""Which trial of a sweep is the best. Whether less or more of a metric is better is told by its name."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from rayflow.model.api.experiments import Comparison, Trial
from rayflow.model.errors import InvalidError
from rayflow.model.states import TaskState
from rayflow.operations.experiments.comparing import Scope, Trials
from rayflow.operations.transactions import Connection

MOST_METRICS, MOST_INPUTS = 4, 12
_ABSENT = object()
_LOWER = re.compile(
    r"loss|error|perplexity|(?<![a-z])(err|r?mse|mae|mape|nll|ppl|wer|cer|fid|brier|cost|latency)(?![a-z])"
)
# As scikit-learn names a loss that it has turned into a score.
_NEGATED = re.compile(r"(?<![a-z])neg_(mean_|median_|root_mean_|max_error|log_loss|brier|r?mse|mae)")
_HIGHER = re.compile(r"accuracy|score|precision|recall|reward|(?<![a-z])(acc|f1|auc|auroc|r2|map|m?iou|bleu)(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|test|dev)(?![a-z])")


class Best(NamedTuple):
    metric: str
    is_lowest: bool
    trial: Trial
    inputs: list[tuple[str, Any]]


def is_lower_better(metric: str) -> bool | None:
    """None if its name does not say."""
    if _NEGATED.search(metric.lower()):
        return False
    if _LOWER.search(metric.lower()):
        return True
    return False if _HIGHER.search(metric.lower()) else None


def by_importance(metrics: Sequence[str]) -> list[str]:
    """Put first the metrics that judge a model, and of those the ones on data that it was not trained on."""
    return sorted(metrics, key=lambda name: (is_lower_better(name) is None, not _HELD_OUT.search(name.lower())))


def differ(one: Any, other: Any) -> bool:
    """Compare params. 1 is not 1.0, which as a forest's `max_features` means all of them."""
    return type(one) is not type(other) or one != other


def varying_params(trials: Sequence[Trial], names: Iterable[str]) -> list[str]:
    def varies(name: str) -> bool:
        values = (one.params.get(name, _ABSENT) for one in trials)
        first = next(values, _ABSENT)
        return any(differ(value, first) for value in values)

    return list(filter(varies, names))


def best_of(conn: Connection, sweep: Scope, parent: str | None = None) -> list[Best]:
    """Find the best of a sweep or, with `parent`, of those of its trials that this task instance submitted."""
    try:
        found = Trials(conn, sweep).whole
    except InvalidError:  # It is too large, as its Compare tab says.
        return []
    return list(_best(replace(found, trials=[one for one in found.trials if parent in (None, one.parent)])))


def _best(found: Comparison) -> Iterator[Best]:
    inputs = varying_params(found.trials, found.params) or found.params
    # The last value of one that failed or still runs may be from its first step.
    trials = [one for one in found.trials if one.state is TaskState.SUCCESS] or found.trials
    ranked = by_importance(found.metrics)
    for metric in ([name for name in ranked if is_lower_better(name) is not None] or ranked)[:MOST_METRICS]:
        if not (scored := [(value, one) for one in trials if (value := one.metrics.get(metric)) is not None]):
            continue
        direction = is_lower_better(metric)
        for is_lowest in (True, False) if direction is None else (direction,):
            _, trial = (min if is_lowest else max)(scored, key=itemgetter(0))
            own = [(name, trial.params[name]) for name in inputs if name in trial.params]
            yield Best(metric, is_lowest, trial, own[:MOST_INPUTS])
