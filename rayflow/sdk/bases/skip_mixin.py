"""How a running task skips the tasks after it."""

import logging
from collections.abc import Iterable
from typing import Any

from rayflow.sdk.context.task_context import get_current_context
from rayflow.sdk.context.task_instance import TaskInstance
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.options import as_list
from rayflow.sdk.exceptions import AirflowException

log = logging.getLogger("rayflow.task")

Choice = str | Iterable[str] | None


class SkipMixin:
    def skip(self, *args: Any, **kwargs: Any) -> None:
        """Skip `tasks`, the last argument, once this task has succeeded. The others differ between Airflow releases."""
        tasks: Iterable[Task] = kwargs["tasks"] if "tasks" in kwargs else args[-1]
        if task_ids := [task.task_id for task in tasks]:
            shown = task_ids if len(task_ids) <= 20 else [*task_ids[:20], "..."]
            log.info("Skipping %s", ", ".join(shown))
            ti = get_current_context().ti
            ti.skipped = list(dict.fromkeys([*ti.skipped, *task_ids]))

    def skip_all_except(self, ti: TaskInstance, branch_task_ids: Choice) -> None:
        """Skip each child that is neither chosen nor downstream of one that is. A group stands for its first tasks."""
        dag = ti.task.dag
        is_several = isinstance(branch_task_ids, Iterable) and not isinstance(branch_task_ids, str)
        followed: set[str] = set()
        for chosen in list(branch_task_ids or ()) if is_several else as_list(branch_task_ids):
            if not isinstance(chosen, str) or not (
                node := dag.task_dict.get(chosen) or dag.task_group_dict.get(chosen)
            ):
                children = ", ".join(sorted(ti.task.downstream_task_ids))
                raise AirflowException(
                    f"A branch returns None or ids of tasks or groups, and DAG {dag.dag_id!r} has none named "
                    f"{chosen!r}. The children of {ti.task_id!r} are: {children}"
                )
            for root in node.roots:
                if root.task_id not in followed:
                    followed |= {root.task_id, *root.get_flat_relative_ids()}
        self.skip([task for task in ti.task.downstream_list if task.task_id not in followed and not task.is_teardown])
