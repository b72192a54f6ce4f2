import json

from tests.deployment import eventually

CALLBACKS = """
def note(name, context=None, **seen):
    (SCRATCH / f"draft-{name}").write_text(json.dumps(seen))
    (SCRATCH / f"draft-{name}").replace(SCRATCH / name)

async def awaited(text, context):
    note("async", text=text, state=context["dag_run"]["state"], due=context["deadline"]["deadline_time"].isoformat())

class Pager(BaseNotifier):
    template_fields = ["text"]
    def __init__(self, text):
        self.text = text
    async def async_notify(self, context):
        note("notifier", text=self.text)

import json
from airflow.sdk import AsyncCallback, SyncCallback
LOGICAL, QUEUED = DeadlineReference.DAGRUN_LOGICAL_DATE, DeadlineReference.DAGRUN_QUEUED_AT
alerts = [
    DeadlineAlert(LOGICAL, timedelta(hours=1), AsyncCallback(awaited, {"text": "{{ dag_run.dag_run_id }}"})),
    DeadlineAlert(QUEUED, timedelta(seconds=0.5), AsyncCallback(Pager, {"text": "{{ dag_run.dag_id }}"})),
    DeadlineAlert(QUEUED, timedelta(seconds=1), SyncCallback(note, {"name": "sync"})),
    DeadlineAlert(QUEUED, timedelta(days=1), lambda: note("early")),
]
"""


def test_each_missed_deadline_calls_its_callback_while_the_run_goes_on(rayflow, deploy, tmp_path):
    body = "FileSensor(task_id='wait', filepath=str(SCRATCH / 'flag'), poke_interval=0.1, deferrable=True)"
    run = rayflow.trigger(deploy(body, "deadline=alerts", CALLBACKS), logical_date="2024-03-01T00:00:00Z")
    names = ("async", "notifier", "sync")
    eventually(lambda: all((tmp_path / name).exists() for name in names))
    (tmp_path / "flag").touch()
    assert run.wait() == "success"
    awaited, notified, _ = (json.loads((tmp_path / name).read_text()) for name in names)
    assert awaited == {"text": run.run_id, "state": "running", "due": "2024-03-01T01:00:00+00:00"}
    assert notified == {"text": run.dag_id}
    assert not (tmp_path / "early").exists()
