"""Placing boxes in columns, so that arrows point right and seldom cross."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import groupby, pairwise
from typing import Any

from fast_sugiyama import from_edges

Point = tuple[float, float]
Edge = tuple[str, str]

COLUMN_GAP, ROW_GAP = 58, 16
# Past these, the better but slower steps are left out.
MOST_REFINED_EDGES, MOST_BENDS = 300, 5000


@dataclass
class Layout:
    width: float = 0
    height: float = 0
    corners: dict[str, Point] = field(default_factory=dict)
    # For an edge, the points that keep it clear of the boxes in between.
    ways: dict[Edge, list[Point]] = field(default_factory=dict)


def arrange(sizes: Mapping[str, Point], edges: Iterable[Edge]) -> Layout:
    names, layout = list(sizes), Layout()
    numbers = {name: number for number, name in enumerate(names)}
    pairs = _worth_placing({(numbers[start], numbers[end]) for start, end in edges if start != end})
    is_small = len(pairs) <= MOST_REFINED_EDGES
    options: dict[str, Any] = {"ranking_type": "minimize" if is_small else "up", "transpose": is_small}
    # The library numbers the bends of long edges after the boxes, so those must be numbered without gaps.
    joined = sorted({number for pair in pairs for number in pair})
    dense = {number: index for index, number in enumerate(joined)}
    parts = from_edges([(dense[a], dense[b]) for a, b in pairs], check_layout=False, **options) if pairs else []
    named = {index: names[number] for index, number in enumerate(joined)}
    for places, _, _, steps in sorted(parts, key=lambda part: min(int(node) for node, _ in part[0])):
        _add_part(layout, dict(places), steps or [], named, sizes)
    _add_loose(layout, {name: size for name, size in sizes.items() if name not in layout.corners})
    layout.height = max(layout.height - ROW_GAP, 0)
    return layout


def curve(points: list[Point]) -> str:
    """An SVG path that leaves and reaches each point level."""
    bends = (
        f"C{x + (reach := max(abs(to_x - x) / 2, 12)):.0f} {y:.0f} {to_x - reach:.0f} {to_y:.0f} {to_x:.0f} {to_y:.0f}"
        for (x, y), (to_x, to_y) in pairwise(points)
        if (x, y) != (to_x, to_y)
    )
    return f"M{points[0][0]:.0f} {points[0][1]:.0f}{''.join(bends)}m-5 -4l5 4l-5 4"


def _worth_placing(pairs: set[tuple[int, int]]) -> list[tuple[int, int]]:
    """Drop the edges that close cycles, as folded groups and assets can, and long edges if they are too many."""
    before: dict[int, set[int]] = defaultdict(set)
    for start, end in pairs:
        before[end].add(start)
    while True:
        try:
            order = list(TopologicalSorter(before).static_order())
            break
        except CycleError as error:
            start, end = max(pairwise(error.args[1]), key=lambda pair: pair[0] - pair[1])
            before[end].remove(start)
    depth: dict[int, int] = {}
    for node in order:
        depth[node] = max((depth[other] + 1 for other in before[node]), default=0)
    bends = {(start, end): depth[end] - depth[start] - 1 for end in order for start in before[end]}
    is_affordable = sum(bends.values()) <= MOST_BENDS
    return sorted(pair for pair, count in bends.items() if is_affordable or not count)


def _add_part(
    layout: Layout,
    places: Mapping[Any, tuple[float, float]],
    steps: Iterable[tuple[Any, Any]],
    named: Mapping[int, str],
    sizes: Mapping[str, Point],
) -> None:
    """Add one connected part to the layout.

    The library knows no sizes and lays out from the top down, so its places are turned and stretched.
    """
    size = {node: sizes[named[node]] if node in named else (0, 0) for node in places}
    widths: dict[float, float] = defaultdict(float)
    for node, (_, layer) in places.items():
        widths[layer] = max(widths[layer], size[node][0])
    lefts, x = {}, 0.0
    for layer in sorted(widths, reverse=True):
        lefts[layer], x = x, x + widths[layer] + COLUMN_GAP
    middles, bottoms, y, last = {}, dict.fromkeys(widths, layout.height), layout.height, None
    for across, level in groupby(sorted(places, key=places.__getitem__), key=lambda node: places[node][0]):
        nodes = list(level)
        y += 0 if last is None else (across - last) * 0.7
        y, last = max(y, *(bottoms[places[node][1]] + size[node][1] / 2 for node in nodes)), across
        for node in nodes:
            middles[node] = max(y, bottoms[places[node][1]] + size[node][1] / 2)
            bottoms[places[node][1]] = middles[node] + size[node][1] / 2 + ROW_GAP
    for node in places.keys() & named.keys():
        layout.corners[named[node]] = (lefts[places[node][1]], middles[node] - size[node][1] / 2)
    following = dict(steps)
    for start, node in (step for step in steps if step[0] in named):
        way = [(lefts[places[start][1]] + widths[places[start][1]], middles[start])]
        while node not in named:
            layer = places[node][1]
            way += [(lefts[layer], middles[node]), (lefts[layer] + widths[layer], middles[node])]
            node = following[node]
        layout.ways[named[start], named[node]] = way
    layout.width, layout.height = max(layout.width, x - COLUMN_GAP), max(bottoms.values())


def _add_loose(layout: Layout, sizes: Mapping[str, Point]) -> None:
    """Add the boxes that have no edges, in columns of about the same height."""
    rows, items = max(6, math.ceil(math.sqrt(len(sizes) * 2))), list(sizes.items())
    top, x = layout.height, 0.0
    for first in range(0, len(items), rows):
        y, column = top, items[first : first + rows]
        for name, (_, height) in column:
            layout.corners[name], y = (x, y), y + height + ROW_GAP
        x += max(width for _, (width, _) in column)
        layout.width, layout.height = max(layout.width, x), max(layout.height, y)
        x += ROW_GAP
