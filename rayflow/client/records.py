"""What a run has recorded, as the Python client reads it."""

from typing import Any

import msgspec

from rayflow.client.rest import Client, run_path
from rayflow.model.api.experiments import InstanceRecords, TaskRecords
from rayflow.model.api.usage import Series
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.records import Table


class Image(bytes):
    """The bytes of an image's file, which a notebook shows as the image."""

    def _repr_png_(self) -> bytes | None:
        return bytes(self) if self.startswith(b"\x89PNG") else None

    def _repr_jpeg_(self) -> bytes | None:
        return bytes(self) if self.startswith(b"\xff\xd8") else None


class RunRecords:
    """Reads a run's params, metrics and artifacts as they are now, without waiting for it to end."""

    dag_id: str
    run_id: str
    _client: Client

    @property
    def params(self) -> dict[str, Any]:
        """The defaults of the DAG's params, with the run's conf over them. Secrets are masked."""
        return self._client.request(dict[str, dict[str, Any]], "GET", run_path(self.dag_id, self.run_id, "params"))[
            "params"
        ]

    @property
    def tags(self) -> list[str]:
        return self._client.run(self.dag_id, self.run_id).tags

    def metrics(self, task_id: str, map_index: int | None = None, *, try_number: int | None = None) -> Any:
        """Return the last value of each of a task's metrics, by name. For a mapped task, a list of such dicts."""
        found = self._records(task_id, map_index, try_number)
        return [one.metrics for one in found.instances] if found.is_mapped else found.instances[0].metrics

    def curves(
        self, task_id: str, name: str | None = None, map_index: int | None = None, *, try_number: int | None = None
    ) -> list[dict[str, Any]]:
        """Return each point of a task's metrics as a dict of name, map_index, rank, step and value, for pandas."""
        query = _query(name=name, map_index=map_index, try_number=try_number)
        found = self._client.request(dict[str, list[Series]], "GET", self._of_task(task_id, "metrics"), query=query)
        if not found["metrics"]:
            self._records(task_id, map_index, try_number)  # This raises if there is no such task.
        return [
            {"name": curve.name, "map_index": curve.map_index, "rank": curve.rank, "step": step, "value": value}
            for curve in found["metrics"]
            for step, value in zip(curve.steps, curve.values, strict=True)
        ]

    def artifacts(self, task_id: str, map_index: int = UNMAPPED, *, try_number: int | None = None) -> list[str]:
        """Return the names of a task instance's artifacts."""
        return [one.name for one in self._instance(task_id, map_index, try_number).artifacts]

    def artifact(self, task_id: str, name: str, map_index: int = UNMAPPED, *, try_number: int | None = None) -> Any:
        """Return an image or a file as bytes, Markdown and HTML as text, a table as a list of dicts, and a Plotly
        figure as the dict that `plotly.graph_objects.Figure` takes.
        """
        query = _query(name=name, map_index=map_index, try_number=try_number)
        data = b"".join(self._client.chunks(self._of_task(task_id, "artifact"), query))
        kinds = {one.name: one.kind for one in self._instance(task_id, map_index, try_number).artifacts}
        match kinds.get(name):
            case "image":
                return Image(data)
            case "markdown" | "html":
                return data.decode()
            case "plotly":
                return msgspec.json.decode(data)
            case "table":
                table = msgspec.json.decode(data, type=Table)
                return [dict(zip(table.columns, row, strict=True)) for row in table.rows]
        return data

    def _instance(self, task_id: str, map_index: int, try_number: int | None) -> InstanceRecords:
        return self._records(task_id, map_index, try_number).instances[0]

    def _records(self, task_id: str, map_index: int | None, try_number: int | None) -> TaskRecords:
        query = _query(map_index=map_index, try_number=try_number)
        return self._client.request(TaskRecords, "GET", self._of_task(task_id, "records"), query=query)

    def _of_task(self, task_id: str, route: str) -> str:
        return run_path(self.dag_id, self.run_id, "taskInstances", task_id, route)


def _query(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}
