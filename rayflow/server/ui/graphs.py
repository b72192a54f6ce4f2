"""Drawings of a DAG's tasks, and of assets with the DAGs around them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

from rayflow.model.api.rest_assets import Asset
from rayflow.model.dag_spec import DagSpec
from rayflow.operations.checks import sandbox
from rayflow.operations.specs import SpecReader
from rayflow.operations.transactions import Database
from rayflow.server.ui import links
from rayflow.server.ui.layout import Edge, Layout, Point, arrange, curve
from rayflow.server.ui.outline import Item, Outline

T = TypeVar("T")

HEIGHT, PADDING, TITLE = 46, 14, 22
LONGEST_NAME = 32
# The groups of a DAG with more tasks start folded.
MOST_UNFOLDED = 60
# Boxes and arrows. Up to the first number any layout is quick, and past the second no browser is.
FEW_PARTS, MOST_PARTS = 150, 25_000
SECONDS = 3


class Box(NamedTuple, Generic[T]):
    x: int
    y: int
    width: int
    height: int
    item: T


@dataclass
class Drawing(Generic[T]):
    width: float
    height: float
    boxes: list[Box[T]] = field(default_factory=list)
    arrows: list[str] = field(default_factory=list)
    labels: list[tuple[float, float, str]] = field(default_factory=list)


class Vertex(NamedTuple):
    kind: str
    name: str
    url: str


@lru_cache(maxsize=8)
def task_graph(database: Database, version_id: int, flipped: frozenset[str]) -> Drawing[Item] | None:
    """Draw a version's tasks, or return None if they are too many.

    `flipped` are the groups that a person has folded or unfolded.
    """
    with database.read() as conn:
        spec = SpecReader(conn).dag(version_id)
    if len(spec.tasks) + sum(len(task.upstream) for task in spec.tasks) <= FEW_PARTS:
        return _draw_tasks(spec, flipped)
    try:
        return sandbox.call("Drawing the graph", SECONDS, _draw_tasks, spec, flipped)
    except sandbox.PastLimitError:
        return None


def _draw_tasks(spec: DagSpec, flipped: frozenset[str]) -> Drawing[Item] | None:
    usual = {group.group_id for group in spec.groups if len(spec.tasks) > MOST_UNFOLDED}
    outline = Outline(spec, usual ^ flipped)
    # Each edge is placed in the innermost group that holds both its ends, between the items there that hold them.
    edges: dict[str | None, dict[Edge, Edge]] = defaultdict(dict)
    for task in spec.tasks:
        for upstream in task.upstream:
            start, end = outline.paths[upstream], outline.paths[task.task_id]
            if start[-1] is not end[-1]:
                level = next(n for n, (a, b) in enumerate(zip(start, end, strict=False)) if a is not b)
                within = start[level - 1].key if level else None
                edges[within][start[-1].key, end[-1].key] = (start[level].key, end[level].key)
    if sum(1 for _ in outline.items()) + sum(map(len, edges.values())) > MOST_PARTS:
        return None
    layouts: dict[str | None, Layout] = {}
    sizes: dict[str, Point] = {}
    boxes: dict[str, Box[Item]] = {}

    def measure(within: str | None) -> Layout:
        for item in outline.children[within]:
            sizes[item.key] = _size(item.name)
            if item.is_open:
                inner = measure(item.key)
                sizes[item.key] = (
                    max(inner.width, sizes[item.key][0]) + 2 * PADDING,
                    inner.height + 2 * PADDING + TITLE,
                )
        own = {item.key: sizes[item.key] for item in outline.children[within]}
        layouts[within] = arrange(own, edges[within].values())
        return layouts[within]

    def place(within: str | None, left: float, top: float) -> None:
        for item in outline.children[within]:
            x, y = layouts[within].corners[item.key]
            boxes[item.key] = _box((left + x, top + y), sizes[item.key], item)
            if item.is_open:
                place(item.key, left + x + PADDING, top + y + PADDING + TITLE)
        for (start, end), outer in edges[within].items():
            way = [(left + x, top + y) for x, y in layouts[within].ways.get(outer, ())]
            drawing.arrows.append(_arrow(boxes[start], boxes[end], way, boxes[outer[1]].x))

    whole = measure(None)
    drawing = Drawing[Item](whole.width, whole.height)
    place(None, 0, 0)
    drawing.boxes = list(boxes.values())
    for edge in spec.edge_labels:
        ends = [
            outline.paths[name][-1].key if name in outline.paths else f"group:{name}"
            for name in (edge.upstream, edge.downstream)
        ]
        if ends[0] != ends[1] and all(end in boxes for end in ends):
            drawing.labels.append((boxes[ends[1]].x - 4, boxes[ends[1]].y - 4, edge.label))
    return drawing


def asset_graph(assets: Collection[Asset]) -> Drawing[Vertex]:
    vertices: dict[str, Vertex] = {}
    edges: set[Edge] = set()
    for asset in assets:
        url = links.asset(asset.id)
        vertices[url] = Vertex("asset", asset.name, url)
        for link in (*asset.producing_tasks, *asset.scheduled_dags, *asset.consuming_tasks):
            vertices[links.dag(link.dag_id)] = Vertex("DAG", link.dag_id, links.dag(link.dag_id))
        edges |= {(links.dag(link.dag_id), url) for link in asset.producing_tasks}
        edges |= {(url, links.dag(link.dag_id)) for link in (*asset.scheduled_dags, *asset.consuming_tasks)}
    if len(vertices) + len(edges) <= FEW_PARTS:
        return _flat_graph(vertices, sorted(edges))
    return sandbox.call("Drawing the graph of these assets", SECONDS, _flat_graph, vertices, sorted(edges))


def _flat_graph(vertices: Mapping[str, Vertex], edges: Iterable[Edge]) -> Drawing[Vertex]:
    sizes = {key: _size(vertex.name) for key, vertex in vertices.items()}
    layout = arrange(sizes, edges)
    boxes = {key: _box(layout.corners[key], sizes[key], vertex) for key, vertex in vertices.items()}
    arrows = [_arrow(boxes[a], boxes[b], layout.ways.get((a, b), []), boxes[b].x) for a, b in edges]
    return Drawing(layout.width, layout.height, list(boxes.values()), arrows)


def _size(name: str) -> Point:
    return max(148, 48 + 7.4 * min(len(name), LONGEST_NAME)), HEIGHT


def _box(corner: Point, size: Point, item: T) -> Box[T]:
    return Box(round(corner[0]), round(corner[1]), round(size[0]), round(size[1]), item)


def _arrow(start: Box[T], end: Box[T], way: list[Point], entry: float) -> str:
    """Draw an arrow that stays level until it has left its column, and from where it enters the other end's."""
    out, into = start.y + start.height / 2, end.y + end.height / 2
    leaving = [(way[0][0], out), *way[1:]] if way else []
    return curve([(start.x + start.width, out), *leaving, (entry - 7, into), (end.x - 1, into)])
