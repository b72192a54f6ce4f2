"""The routes under /api/v2, by subject."""

import re

# Each module, in the order in which routes are tried, with a pattern found in each one's method and path. A command
# that mounts the application loads only the modules that could answer it, since all would take half of its time.
ROUTE_MODULES = {
    "runs.dag_runs": "/dagRuns",
    "runs.xcoms": "/xcomEntries",
    "runs.approvals": "/hitlDetails",
    "runs.clear_and_mark": "/clear|^PATCH .*/dagRuns/|/dependencies",
    "runs.usage": "/attempts|/metrics|/cluster|/usage",
    "runs.experiments": "/compare|/params|/records|/artifact",
    "runs.results": "/values|/inputs",
    "runs.files": "/taskInstances/.*/files",
    "runs.changes": "/taskCounts|/changes",
    "runs.task_instances": "/taskInstances",
    "runs.logs": "/taskInstances/.*/(window|search|file)",
    "dags": "/dags(/[^/]+)?$|/details|/unpausePreview|/nextRuns|/tasks|/importErrors",
    "assets": "/assets|/upstreamAssetEvents",
    "backfills": "/backfills",
    "variables": "/variables",
    "connections": "/connections",
    "pools": "/pools",
    "teams": "/teams",
    "monitor": "/version|/monitor",
    "users": "/auth|/users|/tokens|/eventLogs",
    "bundles": "/bundles|/submissions|/deployments|/snapshots",
    "catalog": "/dag(Versions|Sources|Tags|Stats)|/config",
    "bulk": "/list$|^PATCH .*/(variables|connections|pools)$",
}


def route_modules_for(method: str, path: str) -> tuple[str, ...]:
    return tuple(name for name, pattern in ROUTE_MODULES.items() if re.search(pattern, f"{method} {path}", re.DOTALL))
