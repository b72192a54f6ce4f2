"""Comparing a DAG's trials from Python."""

from collections.abc import Iterable
from typing import Any

from rayflow.client.records import RunRecords
from rayflow.client.rest import Client, listed, path_of
from rayflow.model.api.experiments import Comparison

Names = str | Iterable[str]


class Comparing(Client):
    def compare(
        self,
        dag_id: str,
        *,
        runs: str | RunRecords | Iterable[str | RunRecords] | None = None,
        task: Names = (),
        tags: Names = (),
        user: str | None = None,
        where: Names = (),
        order_by: Names = (),
        limit: int | None = None,
        details: bool = False,
    ) -> list[dict[str, Any]]:
        """Return a dict for each task instance that has metrics, for `pandas.DataFrame`.

        Its keys are run_id, task_id, map_index, user, tags, `params.NAME` and `metrics.NAME`, which is the last value.
        `details` adds its label, state, duration, git commit and more. `runs` takes runs or their ids, `where`
        conditions such as `"loss < 0.3"`, and `order_by` columns such as `"-accuracy"`.
        """
        named = [runs] if isinstance(runs, str | RunRecords) else runs
        run_ids = [run if isinstance(run, str) else run.run_id for run in named or ()]
        if named is not None and not run_ids:
            return []
        query = {"run_id": run_ids, "task_id": task, "tag": tags, "user": user, "where": where, "order_by": order_by}
        return fetch_comparison(self, dag_id, limit, **query).rows(details=details)


def fetch_comparison(client: Client, dag_id: str, limit: int | None, **filters: Names | None) -> Comparison:
    query: dict[str, Any] = {name: listed(given) for name, given in filters.items()}
    if limit is not None:
        query["limit"] = limit
    return client.request(Comparison, "GET", path_of("dags", dag_id, "compare"), query=query)
