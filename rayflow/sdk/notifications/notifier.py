"""`BaseNotifier`: a callback with templates."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rayflow.sdk.context.task_context import Context, get_current_context
from rayflow.sdk.definitions.templating import Templater
from rayflow.sdk.logs import LoggingMixin

if TYPE_CHECKING:
    from jinja2 import Environment

    from rayflow.sdk.definitions.dag import DAG


class BaseNotifier(Templater, LoggingMixin):
    """A callback whose `template_fields` are rendered. Subclass it and write `notify`."""

    def __init__(self, context: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.context = context or {}

    def notify(self, context: Any) -> None:
        if type(self).async_notify is BaseNotifier.async_notify:
            raise NotImplementedError(f"{type(self).__name__} has no notify method")
        import asyncio

        asyncio.run(self.async_notify(context))

    async def async_notify(self, context: Any) -> None:
        """Notify asynchronously. A notifier needs only this or `notify`, since every callback runs in a worker."""
        self.notify(context)

    def get_template_env(self, dag: "DAG | None" = None) -> "Environment":
        return (dag or get_current_context().dag_run.dag).get_template_env()

    def __call__(self, context: Context) -> None:
        # One notifier serves many attempts, so it must keep its templates.
        rendered = copy.copy(self)
        context.update({name: getattr(self, name) for name in self.template_fields if name not in context})
        rendered.render_template_fields(context)
        rendered.notify(context)
