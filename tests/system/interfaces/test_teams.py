"""Two teams that submit the very same code."""

import os
import subprocess
import sys

import pytest

from tests.deployment import PASSWORD, RunView

SCRIPT = """
import asyncio
from rayflow import DAG, BaseOperator, BaseTrigger, Client, TriggerEvent, Variable, actor, task

def own_token():
    return Variable.get("red_token", None) or Variable.get("blue_token")

class Reads(BaseTrigger):
    def serialize(self):
        return f"{__name__}.Reads", {}

    async def run(self):
        yield TriggerEvent(await asyncio.to_thread(own_token))

class Waits(BaseOperator):
    def execute(self, context):
        self.defer(trigger=Reads(), method_name="then")

    def then(self, context, event):
        return event

@actor
class Remembers:
    def __init__(self):
        self.token = own_token()

    def tell(self):
        return self.token

with DAG("same_for_two_teams") as dag:
    @task(cache=True)
    def cached():
        return 1

    @task
    def reads():
        return own_token()

    @task
    def all_of(*tokens):
        return tokens

    cached()
    all_of(reads(), Waits(task_id="waits").output, Remembers().tell())

if __name__ == "__main__":
    for team in ("red", "blue"):
        run = Client(username=team).submit(dag)
        print(run.run_id, *run.result("all_of"))
"""


@pytest.mark.slow
def test_each_teams_tasks_triggers_replicas_and_cache_are_its_own(rayflow, tmp_path):
    rayflow.require_ray()
    (tmp_path / "shared.py").write_text(SCRIPT)
    teams, runs = ("red", "blue"), []
    for team in teams:
        rayflow.call("PUT", f"/teams/{team}", {})
        user = {"username": team, "password": PASSWORD, "role": "operator", "may_submit": True, "team": team}
        rayflow.call("POST", "/users", user)
        rayflow.call("POST", "/variables", {"key": f"{team}_token", "value": f"{team}-4f9a1c", "team_name": team})
    own = {"RAYFLOW_URL": rayflow.url, "RAYFLOW_PASSWORD": PASSWORD, "RAYFLOW_HOME": f"{tmp_path}-home"}
    said = subprocess.check_output([sys.executable, "-B", "shared.py"], cwd=tmp_path, env=os.environ | own, text=True)
    for team, line in zip(teams, said.splitlines(), strict=True):
        run_id, *tokens = line.split()
        assert tokens == [f"{team}-4f9a1c"] * 3
        runs.append(RunView(rayflow, "same_for_two_teams", run_id))
        assert runs[-1].instance("cached")["cache_reason"].startswith("Missed")
    assert len({run.get()["bundle_version"] for run in runs}) == 1
    rayflow.call("DELETE", "/dags/same_for_two_teams")
    for team in teams:
        for path in (f"/users/{team}", f"/variables/{team}_token", f"/teams/{team}"):
            rayflow.call("DELETE", path)
