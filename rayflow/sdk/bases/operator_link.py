"""Links from a task instance to other systems, which are kept among its values."""

from functools import partial
from typing import Any

from rayflow.model.dag_spec import RETURN_KEY, UNMAPPED
from rayflow.sdk.context.task_context import Context, get_current_context
from rayflow.sdk.notifications.notifier import run_callbacks


class BaseOperatorLink:
    """Subclass it, write `get_link`, and list an instance in an operator's `operator_extra_links`."""

    name = ""
    operators: Any = ()

    @property
    def xcom_key(self) -> str:
        return f"_link_{type(self).__name__}"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        raise NotImplementedError(f"{type(self).__name__} has no get_link method")


class XCom:
    """How a link, which is given no context, reads the values of its task instance."""

    XCOM_RETURN_KEY = RETURN_KEY

    @classmethod
    def get_value(cls, *, ti_key: Any, key: str = RETURN_KEY) -> Any:
        where = {name: getattr(ti_key, name) for name in ("dag_id", "task_id", "run_id", "map_index")}
        return cls.get_one(key=key, **where)

    @staticmethod
    def get_one(
        *,
        key: str = RETURN_KEY,
        dag_id: str,
        task_id: str,
        run_id: str,
        map_index: int | None = None,
        include_prior_dates: bool = False,
    ) -> Any:
        index = UNMAPPED if map_index is None else map_index
        ti = get_current_context().ti
        return ti.xcom_pull(task_id, dag_id, key, include_prior_dates, map_indexes=index, run_id=run_id)


def publish_links(context: Context) -> None:
    """However the attempt has ended. A link that fails is logged, and changes nothing else."""
    # Some operators choose their links in a property, which may fail too.
    if vars(context.ti.task).get("operator_extra_links") or type(context.ti.task).operator_extra_links:
        run_callbacks(_publish_all, context)


def _publish_all(context: Context) -> None:
    run_callbacks([partial(_publish, link) for link in context.ti.task.operator_extra_links], context)


def _publish(link: BaseOperatorLink, context: Context) -> None:
    ti = context.ti
    ti.xcom_push(link.xcom_key, link.get_link(ti.task, ti_key=ti.key))
