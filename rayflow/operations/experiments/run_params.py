"""A run's params, as people may see them."""

import json
from functools import lru_cache
from itertools import islice
from typing import Any

from rayflow.model.records import LONGEST_NAME, flattened
from rayflow.operations.lookups import find_run
from rayflow.operations.secrets import confs
from rayflow.operations.serializers import header_of
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.runs import trials

# Of what each row of a comparison repeats.
MOST_COLUMNS, LONGEST_VALUE = 300, 1000


def find(conn: Connection, dag_id: str, run_id: str) -> dict[str, Any]:
    (run,) = trials.described_runs(conn, [find_run(conn, dag_id, run_id).id])
    return of(run)


def of(run: Record) -> dict[str, Any]:
    """Return the defaults of the DAG's params with the run's conf over them. Secrets are masked."""
    return _defaults(run.header) | confs.shown(run.conf)


def as_columns(params: dict[str, Any]) -> dict[str, Any]:
    leaves = (leaf for leaf in flattened(params) if len(leaf[0]) <= LONGEST_NAME)
    return {name: _short(value) for name, value in islice(leaves, MOST_COLUMNS)}


@lru_cache(maxsize=256)
def _defaults(header: str) -> dict[str, Any]:
    return {name: one.default for name, one in confs.shown_params(header_of(header).params).items() if one.has_default}


def _short(value: Any) -> Any:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
    return f"{text[:LONGEST_VALUE]}…" if isinstance(text, str) and len(text) > LONGEST_VALUE else value
