"""Parallel coordinates: an axis for each param and metric, and a line across them for each trial."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rayflow.model.api.experiments import Trial
from rayflow.operations.experiments.conditions import sort_key
from rayflow.server.ui import formats

MOST_LINES, MOST_TICKS = 2000, 8
# The fifths of the trials by the last axis, which give the lines their colours.
GRADES = 5
# A range as wide as that of learning rates is spread out by its logarithm.
LOGARITHMIC_RATIO = 100
# Where the line of a trial with no value crosses an axis: just below its end.
MISSING = -6


class Scale:
    """One axis: of numbers if it has nothing else, and otherwise of its distinct values."""

    def __init__(self, column: str, values: Sequence[Any]) -> None:
        self.column, self.is_log = column, False
        # Of an axis of numbers.
        self.ends: tuple[float, float] | None = None
        present = [value for value in values if value is not None]
        if present and all(type(value) in (int, float) and abs(value) < 1e300 for value in present):
            self.ends = low, high = min(present), max(present)
            self.is_log = low > 0 and high / LOGARITHMIC_RATIO >= low
            distinct = set(present)
            marks = sorted(distinct) if len(distinct) <= MOST_TICKS else [self._at(part / 4) for part in range(5)]
            self.ticks = _spaced([(self.place(mark), formats.number(mark, 3)) for mark in marks])
        else:
            names = list(dict.fromkeys(map(formats.cell, sorted(present, key=sort_key))))
            self._places = {name: round(100 * (at + 0.5) / len(names), 1) for at, name in enumerate(names)}
            self.ticks = _spaced([(place, name) for name, place in self._places.items()])

    def place(self, value: Any) -> float:
        if value is None:
            return MISSING
        if self.ends is None:
            return self._places[formats.cell(value)]
        low, high, value = map(math.log if self.is_log else float, (*self.ends, value))
        return round(100 * (value - low) / (high - low), 1) if high > low else 50

    def _at(self, share: float) -> float:
        assert self.ends
        low, high = self.ends
        return (
            math.exp(math.log(low) * (1 - share) + math.log(high) * share)
            if self.is_log
            else low + (high - low) * share
        )


def _spaced(ticks: list[tuple[float, str]]) -> list[tuple[float, str]]:
    kept = ticks[:1]
    for tick in ticks[1:]:
        if tick[0] - kept[-1][0] >= 100 / (2 * MOST_TICKS):
            kept.append(tick)
    return kept


class Line(NamedTuple):
    key: int
    name: str
    grade: int
    path: str


class Parallel:
    def __init__(
        self, trials: Sequence[Trial], columns: Sequence[str], named: Mapping[int, str], *, is_lower_better: bool
    ) -> None:
        """The last column is a metric. The trials at the positions in `named` can be pointed at."""
        scales = [Scale(column, [trial.get(column) for trial in trials]) for column in columns]
        self.axes = [(round(100 * at / (len(scales) - 1), 1), scale) for at, scale in enumerate(scales)]
        self.is_lower_better = is_lower_better
        self._sign, self._metric = -1 if is_lower_better else 1, columns[-1]
        self._scores = sorted(self._sign * value for one in trials if (value := one.get(self._metric)) is not None)
        lines = (Line(at + 1, name, self._grade(trials[at]), self._path(trials[at])) for at, name in named.items())
        self.lines = sorted(lines, key=lambda line: line.grade)
        others = [trial for at, trial in enumerate(trials) if at not in named]
        sample = others[:: math.ceil(len(others) / MOST_LINES) or 1]
        self.drawn, by_grade = len(sample) + len(named), defaultdict(list)
        for trial in sample:
            by_grade[self._grade(trial)].append(self._path(trial))
        self.others = [(grade, "".join(dict.fromkeys(paths))) for grade, paths in sorted(by_grade.items())]

    def _grade(self, trial: Trial) -> int:
        if (value := trial.get(self._metric)) is None:
            return 0
        return min(bisect_left(self._scores, self._sign * value) * GRADES // max(len(self._scores) - 1, 1), GRADES - 1)

    def _path(self, trial: Trial) -> str:
        return "M" + "L".join(f"{x:g} {100 - scale.place(trial.get(scale.column)):.4g}" for x, scale in self.axes)
