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

# More than these are drawn as one band, with the lowest and the highest picked out.
MOST_CURVES = 200
# A plot's curves share these, though each has at least the fewest.
MOST_POINTS, FEWEST_POINTS = 12_000, 8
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
    is_band: bool = False


class Plot:
    """One metric. Where each index has logged it once, as a sweep does its score, the indexes are the x axis."""

    def __init__(self, shown: Sequence[Series]) -> None:
        self.name = shown[0].name
        self.is_by_index = all(len(one.steps) == 1 and one.map_index != UNMAPPED for one in shown)
        lines = [self._points(one) for one in shown]
        self.x = Axis((x for line in lines for x, _ in line), "steps")
        self.y = Axis(y for line in lines for _, y in line if y is not None)
        self.curves = [self._curve(one, line) for one, line in zip(shown, lines, strict=True)]
        if len(self.curves) > MOST_CURVES:
            self.curves = _merged(self.curves)

    def _points(self, series: Series) -> list[tuple[int, float | None]]:
        return list(zip([series.map_index] if self.is_by_index else series.steps, series.values, strict=True))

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


def _merged(many: Sequence[Curve]) -> list[Curve]:
    """Merge curves into one band, followed by those that end lowest and highest, so that the legend leads to them."""
    finite = sorted((one for one in many if one.last is not None), key=lambda one: one.last or 0)
    path = "".join(dict.fromkeys(one.path for one in many))
    least = min((one.least for one in many if one.least is not None), default=None)
    greatest = max((one.greatest for one in many if one.greatest is not None), default=None)
    return [
        Curve(f"all {len(many):,}", UNMAPPED, path, None, least, greatest, is_band=True),
        *finite[:1],
        *finite[1:][-1:],
    ]


def plot_of(database: Database, found: Sequence[curves.Curve]) -> Plot | None:
    """Plot the curves of one metric, reading no more points than the plot can show. None if they are gone."""
    detailed = found
    if len(found) > MOST_CURVES:
        finite = sorted((one for one in found if one.last is not None), key=lambda one: one.last or 0)
        detailed = finite[:1] + finite[1:][-1:]
    shown = list(curves.series(database, detailed, MOST_POINTS // max(len(detailed), 10)))
    if detailed is not found:
        rest = [one for one in found if one not in detailed]
        shown += curves.series(database, rest, max(MOST_POINTS // len(found), FEWEST_POINTS))
    return Plot(shown) if shown else None
