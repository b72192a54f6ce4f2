"""Publishing an operator's extra links when its attempt ends."""

from functools import partial

from rayflow.model.protocol.work import Pushed
from rayflow.sdk.bases.operator_link import BaseOperatorLink
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.notifications.callbacks import run_callbacks
from rayflow.sdk.values.encoding import encode


def publish_links(context: Context) -> None:
    """Push each link's URL, however the attempt has ended. A link that fails is logged, and changes nothing else."""
    # Some operators choose their links in a property, which may fail too.
    if vars(context.ti.task).get("operator_extra_links") or type(context.ti.task).operator_extra_links:
        run_callbacks(_publish_all, context)


def _publish_all(context: Context) -> None:
    run_callbacks([partial(_publish, link) for link in context.ti.task.operator_extra_links], context)


def _publish(link: BaseOperatorLink, context: Context) -> None:
    ti = context.ti
    # Not through an XCom backend, since the web UI has to read it.
    ti.pushed[link.xcom_key] = pushed = Pushed(link.xcom_key, encode(link.get_link(ti.task, ti_key=ti.key)))
    ti.dag_run.runtime.push(ti.dag_run.sealer.seal_value(pushed))
