"""Answering whether the nodes that a task could be sent to have the packages that it imports."""

import time
from collections import defaultdict

from msgspec.structs import replace

from rayflow.core.cluster.matching import suits
from rayflow.core.cluster.workers import NodeKey, NodeState
from rayflow.model.protocol.cluster import PackageAnswer, PackageNeed
from rayflow.scheduler.workers.manager import WorkerManager

# For how long a node's word holds. Whoever is told that a package is missing installs it and tries again.
PRESENT_SECONDS, ABSENT_SECONDS = 600, 1
MOST_NAMED = 3


def answer(manager: WorkerManager, default_executor: str, needs: list[PackageNeed]) -> PackageAnswer:
    problems, unknown = [], defaultdict[NodeKey, set[str]](set)
    for need in needs:
        sched_class, lacking = replace(need.sched_class, executor=need.sched_class.executor or default_executor), {}
        for key, node in manager.placement.nodes.items():
            if key.executor == sched_class.executor and node.is_open and suits(node.info, sched_class):
                known = {name: _has(node, name) for name in need.packages}
                unknown[key].update(name for name in known if known[name] is None)
                if absent := [name for name in known if known[name] is False]:
                    lacking[node.info.name] = absent
        if lacking:
            names = sorted({name for absent in lacking.values() for name in absent})
            nodes = ", ".join(list(lacking)[:MOST_NAMED])
            if len(lacking) > MOST_NAMED:
                nodes += " and others"
            problems.append(f"The task {need.task_id!r} imports {', '.join(names)}, which the workers lack on {nodes}.")
    for key, wanted in unknown.items():
        if wanted:
            manager.agents.ask_for_packages(key, sorted(wanted))
    return PackageAnswer(problems, any(unknown.values()))


def _has(node: NodeState, package: str) -> bool | None:
    is_there, said_at = node.packages.get(package, (None, 0))
    return is_there if time.monotonic() - said_at < (PRESENT_SECONDS if is_there else ABSENT_SECONDS) else None
