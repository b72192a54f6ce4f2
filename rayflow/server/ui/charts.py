"""The geometry of charts. Places are percentages, so that a chart fills whatever room it has."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rayflow.model.api.usage import Series
from rayflow.model.dag_spec import UNMAPPED
from rayflow.operations.monitoring import curves
from rayflow.operations.transactions import Database
from rayflow.server.ui import formats

MOST_CURVES = 200
# A plot's curves share these.
MOST_POINTS = 12_000
TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


class Axis:
    """The scale and the ticks of one axis."""

    def __init__(self, values: Iterable[float], kind: str = "number") -> None:
        """The kind is "number", "seconds" or "steps". Only an axis of numbers is widened to its next ticks."""
        known = list(values) or [0]
        low, high = (min(max(end, -1e300), 1e300) for end in (min(known), max(known)))
        if high - low <= max(abs(high) * 1e-9, 1e-300):
            margin = abs(low) / 10
            is_centred = kind == "number" and margin > 1e-300
            low, high = (low - margin, low + margin) if is_centred else (low, low + max(margin, 1))
        rough = (high - low) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        steps = (
            TIME_STEPS if kind == "seconds" and 1 < rough < TIME_STEPS[-1] else [power * n for n in (1, 2, 5, 10, 20)]
        )
        step = max(next(step for step in steps if step >= rough), 1 if kind == "steps" else 0)
        if kind == "number":
            low, high = math.floor(low / step) * step, math.ceil(high / step) * step
        self._low, self._span = low, high - low
        digits = max(4, 2 + math.ceil(math.log10(max(abs(low), abs(high), step) / step)))
        name: Callable[[float], str] = formats.duration if kind == "seconds" else lambda n: formats.number(n, digits)
        marks = (n * step for n in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1))
        self.ticks = [(self.place(mark), name(mark) if mark else "0") for mark in marks]

    def place(self, value: float) -> float:
        return round(min(max((value - self._low) / self._span, 0), 1) * 100, 2)


class Bar(NamedTuple):
    value: float
    kind: str
    label: str
    title: str
    url: str | None = None


class Bars:
    def __init__(self, bars: Sequence[Bar], kind: str = "number") -> None:
        self.bars, self.axis = bars, Axis([0, *(bar.value for bar in bars)], kind)


@dataclass
class Curve:
    name: str
    map_index: int
    path: str
    last: float | None
    least: float | None
    greatest: float | None


class Plot:
    """One metric. Where each index has logged it once, as a sweep does its score, the indexes are the x axis."""

    def __init__(self, shown: Sequence[Series], total: int | None = None) -> None:
        """`total` counts those that are left out too."""
        self.name, self.shown, self.total = shown[0].name, len(shown), total or len(shown)
        is_sweep = all(len(one.steps) == 1 and one.map_index != UNMAPPED for one in shown)
        self.is_by_index = is_sweep and self.shown == self.total
        lines = [self._points(one, _most_points(len(shown))) for one in shown]
        self.x = Axis((x for line in lines for x, _ in line), "steps")
        self.y = Axis(y for line in lines for _, y in line if y is not None)
        self.curves = [self._curve(one, line) for one, line in zip(shown, lines, strict=True)]
        if len(self.curves) > MOST_CURVES:
            self.curves = _merged(self.curves)

    def _points(self, series: Series, most: int) -> list[tuple[int, float | None]]:
        """Thin a long curve to the extremes of each stretch, so that no spike is lost."""
        points = list(zip([series.map_index] if self.is_by_index else series.steps, series.values, strict=True))
        if len(points) <= most:
            return points
        width, kept = math.ceil(2 * len(points) / most), {points[0], points[-1]}
        for first in range(0, len(points), width):
            stretch = [point for point in points[first : first + width] if point[1] is not None] or [points[first]]
            kept |= {pick(stretch, key=lambda point: point[1] or 0) for pick in (min, max)}
        return sorted(kept, key=lambda point: point[0])

    def _curve(self, series: Series, points: list[tuple[int, float | None]]) -> Curve:
        path, is_drawing = "", False
        for x, y in points:
            if y is not None:
                place = f"{self.x.place(x):g} {100 - self.y.place(y):.2f}"
                path += f"L{place}" if is_drawing else f"M{place}h0"
            is_drawing = y is not None
        index = series.rendered_map_index or (f"index {series.map_index}" if series.map_index != UNMAPPED else "")
        name = ", ".join(filter(None, (index, "" if series.rank is None else f"rank {series.rank}"))) or series.name
        finite = [value for value in series.values if value is not None]
        return Curve(
            name, series.map_index, path, series.values[-1], min(finite, default=None), max(finite, default=None)
        )


def _merged(dots: Sequence[Curve]) -> list[Curve]:
    """Merge dots into one path, followed by the lowest and the highest, so that the legend leads to them."""
    finite = sorted((dot for dot in dots if dot.last is not None), key=lambda dot: dot.last or 0)
    ends = finite[:1] + finite[1:][-1:]
    path = "".join(dict.fromkeys(dot.path for dot in dots))
    least, greatest = (finite[0].last, finite[-1].last) if finite else (None, None)
    return [Curve(f"all {len(dots):,}", UNMAPPED, path, dots[-1].last, least, greatest), *ends]


def _most_points(curve_count: int) -> int:
    return MOST_POINTS // min(max(curve_count, 10), MOST_CURVES)


def plot_of(database: Database, found: Sequence[curves.Curve]) -> Plot:
    """Plot the curves of one metric, reading no more points than the plot can show."""
    is_sweep = all(one.stretches[0].first == one.stretches[-1].last for one in found)
    shown = found if is_sweep else found[:MOST_CURVES]
    return Plot(list(curves.series(database, shown, _most_points(len(shown)))), len(found))
