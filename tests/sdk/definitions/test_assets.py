import json
import pickle

import pytest

from rayflow import Asset, ObjectStoragePath
from rayflow.model.assets import AssetGroup, AssetRef, AssetSpec
from tests.sdk.harness import value

A, B, C = (AssetSpec(name, name) for name in "abc")
ASSETS = "from rayflow import *\na, b, c = map(Asset, 'abc')\n"


@pytest.mark.parametrize(
    ("schedule", "condition", "summary"),
    [
        ("[a]", A, "Asset"),
        ("[a, b]", AssetGroup("all", (A, B)), "Asset"),
        ("a | b | c", AssetGroup("any", (A, B, C)), "Asset"),
        ("a | b & c", AssetGroup("any", (A, AssetGroup("all", (B, C)))), "Asset"),
        ("Asset.ref(uri='s3://x/y/')", AssetRef("uri", "s3://x/y"), "Asset"),
        (
            "AssetOrTimeSchedule(timetable='0 1 * * *', assets=[AssetAlias('n')])",
            AssetRef("alias", "n"),
            "Asset or 0 1 * * *",
        ),
    ],
)
def test_a_schedule_on_assets(bundle, schedule, condition, summary):
    stored = bundle.define("pass", f"schedule={schedule}", ASSETS).dags[0].header.schedule
    assert (stored.assets, stored.summary) == (condition, summary)


def test_a_uri_has_one_spelling_and_no_password():
    assert Asset("orders", "S3://me:secret@lake/orders/?b=2&a=1#part").uri == "s3://lake/orders?a=1&b=2"


def test_a_success_carries_one_event_for_each_outlet_and_each_addition_to_an_alias(bundle):
    body = """
        one, two = AssetAlias("one"), AssetAlias("two")
        @task(outlets=[a, b, one, two, AssetAlias("unused"), {"a lineage": "entity"}])
        def write(outlet_events):
            outlet_events[a].extra = {"rows": 1}
            yield Metadata(c, {"rows": 2}, alias=one)
            outlet_events[two].add(c, {"rows": 2})
            return "done"
        write()
        task(lambda outlet_events: outlet_events[a].extra.update(x=object()), task_id="bad", outlets=a)()
    """
    run = bundle.run(body, imports=ASSETS)
    updates = [(one.asset, json.loads(one.extra), one.aliases) for one in run.outcomes["write"].asset_updates]
    assert updates == [(A, {"rows": 1}, ()), (B, {}, ()), (C, {"rows": 2}, ("one", "two"))]
    assert run["write"] == "done"
    assert "must be a dict that JSON can hold" in run.error("bad")


def test_a_task_reads_the_events_and_state_of_its_inlets(bundle):
    body = """
        @task(outlets=a)
        def write(n, outlet_events, asset_state_store):
            outlet_events[a].extra = {"n": n}
            asset_state_store.set("last", n)
        @task(inlets=[a, b])
        def read(inlet_events, asset_state_store):
            newest = inlet_events[a].ascending(False).limit(2)
            counts = [len(inlet_events[b]), len(inlet_events["a"].before("2000-01-01"))]
            return [[e.extra["n"] for e in newest], counts, asset_state_store[a].get("last")]
        template = "echo {{ inlet_events.for_asset(name='a')[-1].source_map_index }}"
        write.expand(n=[5, 6, 7]) >> [read(), BashOperator(task_id="echo", inlets=a, bash_command=template)]
    """
    run = bundle.test(body, imports=ASSETS)
    assert (value(run, "read"), value(run, "echo")) == ([[7, 6], [0, 0], 7], "2")


def test_the_asset_decorator_makes_a_dag_for_each_function(bundle):
    parsed = bundle.parse("""
        from airflow.sdk import asset
        @asset(schedule="@daily", uri="s3://lake/raw")
        def raw(): ...
        @asset(schedule=raw)
        def clean(self, raw, limit=3): ...
    """)
    first, second = parsed.dags
    assert (first.header.dag_id, first.header.airflow_version, first.header.schedule.catchup) == ("raw", 3, False)
    assert second.header.schedule.assets == first.tasks[0].outlets[0] == AssetSpec("raw", "s3://lake/raw")
    assert second.tasks[0].inlets == (AssetRef("name", "raw"),)


def test_an_object_storage_path_looks_up_its_connection_only_to_reach_the_store(bundle, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SCRATCH", '{"conn_type": "fs", "password": "hunter22"}')
    remote = ObjectStoragePath("s3://nowhere@lake/raw") / "day.csv"
    assert (str(remote), remote.conn_id, remote.bucket, remote.key) == (
        "s3://lake/raw/day.csv",
        "nowhere",
        "lake",
        "raw/day.csv",
    )
    run = bundle.run(f"""
        from rayflow import ObjectStoragePath
        base = ObjectStoragePath("file://{bundle.root}", conn_id="scratch")
        @task
        def write():
            (base / "a.txt").write_text("hello")
            return (base / "a.txt").copy(base / "b.txt")
        task(lambda path: [path.read_text(), path.fs.storage_options["password"]], task_id="read")(write())
        task(lambda: ObjectStoragePath("file:///", conn_id="typo").exists(), task_id="lost")()
    """)
    assert run["read"] == ["hello", "hunter22"]
    assert "'typo' is not defined" in run.error("lost")
    assert run["write"].exists()
    assert b"hunter22" not in pickle.dumps(run["write"])
