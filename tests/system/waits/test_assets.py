from tests.deployment import eventually

CAUSES = """
    @task
    def causes(triggering_asset_events):
        return [
            [type(key).__name__, event.asset.name, event.extra, event.source_dag_run and event.source_dag_run.run_id]
            for key, events in triggering_asset_events.items()
            for event in events
        ]
    causes()
"""


def finished_runs(rayflow, dag_id, count):
    eventually(lambda: len(rayflow.runs(dag_id)) >= count)
    runs = rayflow.runs(dag_id)
    assert [run.wait() for run in runs] == ["success"] * count
    return runs


def test_an_event_through_an_alias_starts_the_dags_on_the_alias_and_on_the_asset(rayflow, deploy, start, tmp_path):
    name = tmp_path.name
    on_alias = deploy(CAUSES, f"schedule=AssetAlias({name!r})", suffix="_alias")
    on_uri = deploy(CAUSES, f"schedule=[Asset.ref(uri='s3://lake/{name}')]", suffix="_uri")
    producer = start(f"""
        @task(outlets=[AssetAlias({name!r})])
        def write():
            yield Metadata(Asset("{name}_day", "s3://lake/{name}"), {{"rows": 3}}, alias=AssetAlias({name!r}))
        write()
        task(lambda: 1 / 0, task_id="fails", outlets=[Asset("{name}_day", "s3://lake/{name}")])()
    """)
    producer.wait()
    event = [f"{name}_day", {"rows": 3}, producer.run_id]
    for dag_id in (on_alias, on_uri):
        (run,) = finished_runs(rayflow, dag_id, 1)
        assert run.value("causes") == [["Asset", *event], ["AssetAlias", *event]]


def test_an_airflow_2_file_gets_its_events_by_uri(rayflow, start, tmp_path):
    uri = f"s3://lake/{tmp_path.name}"
    rayflow.write(
        "../airflow_2/airflow_2_datasets.py",
        f"""
        from airflow import DAG, Dataset
        from airflow.operators.bash import BashOperator
        with DAG("airflow_2_datasets", schedule=[Dataset("{uri}/")]):
            command = "echo {{{{ triggering_dataset_events['{uri}'][0].source_task_id }}}}"
            BashOperator(task_id="echo", bash_command=command)
        """,
    )
    rayflow.unpause("airflow_2_datasets")
    start(f"EmptyOperator(task_id='write', outlets=[Asset({uri!r})])")
    assert finished_runs(rayflow, "airflow_2_datasets", 1)[0].value("echo") == "write"


def test_a_watcher_runs_while_its_dag_is_unpaused(rayflow, deploy, tmp_path):
    before = f"""
        class Arrivals(FileDeleteTrigger):
            serialize = BaseTrigger.serialize
            async def run(self):
                (SCRATCH / "watching").touch()
                async for event in super().run():
                    yield TriggerEvent({{"at": SCRATCH}})
            async def cleanup(self):
                (SCRATCH / "watching").unlink()
        watched = Asset({tmp_path.name!r}, watchers=[AssetWatcher("files", Arrivals(SCRATCH / "new", 0.05))])
    """
    dag_id = deploy(CAUSES, "schedule=[watched]", before)
    for count in (1, 2):
        (tmp_path / "new").touch()
        runs = finished_runs(rayflow, dag_id, count)
    extra = {"from_trigger": True, "payload": {"at": str(tmp_path)}}
    assert runs[1].value("causes") == [["Asset", tmp_path.name, extra, None]]
    eventually((tmp_path / "watching").exists)
    rayflow.call("PATCH", f"/dags/{dag_id}", {"is_paused": True})
    eventually(lambda: not (tmp_path / "watching").exists())
