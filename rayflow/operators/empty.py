"""The operator that only marks a place in the graph."""

from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.context.task_context import Context


class EmptyOperator(BaseOperator):
    ui_color = "#e8f7e4"

    def execute(self, context: Context) -> None:
        pass

    def _does_nothing(self) -> bool:
        steps = ("execute", "pre_execute", "post_execute")
        return all(getattr(type(self), step) is getattr(EmptyOperator, step) for step in steps)
