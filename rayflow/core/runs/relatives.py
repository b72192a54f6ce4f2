"""From the tasks that a person names to all that a clear or a mark takes in."""

from collections.abc import Callable, Iterable

from rayflow.core.runs.graph import Graph, Task

# A task and one of its map indexes, or None for all its instances.
Target = tuple[str, int | None]


def widen(graph: Graph, targets: Iterable[Target], *, upstream: bool, downstream: bool) -> set[Target]:
    named = {target for target in targets if target[0] in graph.tasks}
    found = set(named)
    if upstream:
        found |= _closure(graph, named, lambda task: task.spec.upstream)
    if downstream:
        found |= _closure(graph, named, lambda task: task.downstream)
    return found


def with_setups_and_teardowns(graph: Graph, targets: set[Target]) -> set[Target]:
    """Add the tasks' setups and their teardowns, since those have removed what the tasks need to run again."""

    def setups(task: Task) -> Iterable[str]:
        if task.spec.is_teardown:
            return ()
        return (name for name in (*task.spec.upstream, *task.spec.setups) if graph.tasks[name].spec.is_setup)

    def teardowns(task: Task) -> Iterable[str]:
        return (name for name in task.downstream if task.spec.is_setup and graph.tasks[name].spec.is_teardown)

    return _closure(graph, _closure(graph, targets, setups), teardowns)


def _closure(graph: Graph, start: set[Target], neighbours: Callable[[Task], Iterable[str]]) -> set[Target]:
    found, pending = set(start), list(start)
    while pending:
        task_id, index = pending.pop()
        task = graph.tasks[task_id]
        for name in neighbours(task):
            if (target := (name, index if graph.tasks[name].aligned_with(task) else None)) not in found:
                found.add(target)
                pending.append(target)
    return found
