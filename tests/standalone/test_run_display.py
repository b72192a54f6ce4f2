import io
from contextlib import closing

from rich.console import Console

from rayflow.model.protocol.cluster import NodeInfo
from rayflow.model.resources import ResourceRequest
from rayflow.standalone.run_display import RunDisplay
from rayflow.storage.files import Storage
from tests.core.harness import task
from tests.scheduler.fake_executor import FakeExecutor, succeed
from tests.scheduler.harness import Scheduler


def test_a_run_that_has_ended_is_followed_while_its_callback_waits_for_a_worker(database, tmp_path):
    executor, printed = FakeExecutor(), io.StringIO()
    executor.nodes, executor.of_callbacks = [NodeInfo("gpu", {"GPU": 1})], succeed(log="All is well.\n")
    with closing(Scheduler(database, tmp_path, None, executor)) as scheduler:
        scheduler.deploy("d", task("a", request=ResourceRequest(num_gpus=1)), notifies_on_success=True)
        run = scheduler.trigger("d")
        display = RunDisplay(run.id, Storage(scheduler.settings.storage_url), Console(file=printed))

        def is_busy():
            with database.read() as conn:
                return display.update(conn)

        assert ([row.state for row in scheduler.runs("d")], is_busy()) == (["success"], True)
        executor.nodes.append(NodeInfo("cpu", {"CPU": 1}))
        scheduler.restart()
        scheduler.settle()
        assert not is_busy()
    assert printed.getvalue().count("dag_success | All is well.") == 1
