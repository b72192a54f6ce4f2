import json
from types import SimpleNamespace

import msgspec

from rayflow import DAG, Asset, AssetWatcher, BaseEventTrigger
from rayflow.sdk.serialization import serialize_dag
from rayflow.triggerer.asset_watchers import AssetWatchers
from rayflow.triggerer.messages import WatcherEvent


class Inbox(BaseEventTrigger):
    def serialize(self):
        return "inboxes.Inbox", {}

    async def run(self):
        yield


def watching(name, team):
    dag = DAG(name, schedule=[Asset(name, watchers=[AssetWatcher("inbox", Inbox())])])
    header = msgspec.json.encode(serialize_dag(dag, "x.py").header).decode()
    return SimpleNamespace(header=header, snapshot_id="code", team=team)


def test_a_trigger_runs_once_for_each_team_and_its_events_reach_only_that_teams_assets():
    jobs = {}
    pool = SimpleNamespace(start=lambda job: jobs.update({job.key: job}), cancel=jobs.pop, code_of=lambda job: "")
    watchers = AssetWatchers(pool, lambda kwargs: kwargs)
    watchers.follow([watching("faces", "vision"), watching("cars", "vision"), watching("words", "speech")])
    assert [job.team for job in jobs.values()] == ["vision", "speech"]
    updates = watchers.updates([WatcherEvent(next(iter(jobs)), json.dumps({}))])
    assert {team: [one.asset.name for one, _ in own] for team, own in updates.items()} == {"vision": ["faces", "cars"]}
    watchers.follow([watching("words", "vision")])
    assert [job.team for job in jobs.values()] == ["vision"]
