"""Links from a task instance to other systems, which are kept among its values."""

from typing import Any

from rayflow.model.dag_spec import RETURN_KEY, UNMAPPED
from rayflow.sdk.context.task_context import get_current_context


class BaseOperatorLink:
    """A link from a task instance to another system.

    Subclass it, write `get_link`, and list an instance in an operator's `operator_extra_links`.
    """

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
