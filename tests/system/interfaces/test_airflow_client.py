"""Airflow's own client, unchanged, against a live Rayflow."""

import json
from datetime import UTC, datetime

import pytest

from tests.deployment import eventually
from tests.extras import needs

TASKS = """
    @task(outlets=[Asset("client_asset")])
    def make():
        print("a line")
        return {"rows": [0] * 600_000}

    @task
    def read(ti):
        return list(ti.xcom_pull("make", key="posted"))

    make() >> ApprovalOperator(task_id="ask", subject="Go?") >> read()
"""


@pytest.mark.slow
@needs("airflow_client")
def test_official_client_drives_every_group_of_routes(rayflow, deploy):
    import airflow_client.client as air

    token = rayflow.http.headers["Authorization"].split()[1]
    api = air.ApiClient(air.Configuration(host=rayflow.url, access_token=token))
    dags, runs, tasks, xcoms = air.DAGApi(api), air.DagRunApi(api), air.TaskInstanceApi(api), air.XComApi(api)
    dag_id = deploy(TASKS, "tags=['official']", unpause=False)
    assert dags.patch_dags(air.DAGPatchBody(is_paused=False), dag_id_prefix_pattern=dag_id).total_entries == 1
    assert [one.dag_id for one in dags.get_dags(tags=["official"], paused=False).dags] == [dag_id]
    assert dags.get_dag_details(dag_id).dag_id == dag_id and "official" in dags.get_dag_tags().tags
    assert "a line" in air.DagSourceApi(api).get_dag_source(dag_id).content
    assert air.DagVersionApi(api).get_dag_versions(dag_id).dag_versions[0].version_number == 1
    assert air.TaskApi(api).get_tasks(dag_id).total_entries == 3

    run = (dag_id, runs.trigger_dag_run(dag_id, air.TriggerDAGRunPostBody(logical_date=None)).dag_run_id)
    assert eventually(lambda: tasks.get_hitl_details(*run).hitl_details)[0].subject == "Go?"
    hostile = {"__rayflow__": "pickle", "value": "AAAA"}
    assert (
        xcoms.create_xcom_entry(dag_id, "make", run[1], air.XComCreateBody(key="posted", value=hostile)).value
        == hostile
    )
    tasks.update_hitl_detail(*run, "ask", -1, air.UpdateHITLDetailPayload(chosen_options=["Approve"], params_input={}))
    eventually(lambda: runs.get_dag_run(*run).state == "success")

    def value(task_id):
        return json.loads(xcoms.get_xcom_entry_without_preload_content(dag_id, task_id, run[1], "return_value").data)[
            "value"
        ]

    assert value("read") == list(hostile) and len(value("make")["rows"]) == 600_000
    assert "posted" in str(xcoms.get_xcom_entry(dag_id, "make", run[1], "posted"))
    xcoms.update_xcom_entry(dag_id, "make", run[1], "posted", air.XComUpdateBody(value=1))
    xcoms.delete_xcom_entry(dag_id, "make", run[1], "posted")
    assert [one.key for one in xcoms.get_xcom_entries(*run, "make").xcom_entries] == ["return_value"]
    assert "a line" in str(tasks.get_log(*run, "make", 1).content)
    assert tasks.get_task_instance_tries(*run, "make").total_entries == 1
    assert tasks.get_task_instances(*run, operator=["@task"], duration_lt=99, order_by=["-end_date"]).total_entries == 2
    assert tasks.get_task_instances_batch("~", "~", air.TaskInstancesBatchBody(dag_ids=[dag_id])).total_entries == 3
    assert runs.get_list_dag_runs_batch("~", air.DAGRunsBatchBody(dag_ids=[dag_id])).total_entries == 1
    clearing = air.ClearTaskInstancesBody(only_failed=False, task_ids=None)
    assert tasks.post_clear_task_instances(dag_id, clearing).total_entries == 3
    assert tasks.patch_task_instance(*run, "read", air.PatchTaskInstanceBody(new_state="failed")).total_entries == 1
    assert sum(one.count for one in air.DagStatsApi(api).get_dag_stats([dag_id]).dags[0].stats) == 1
    (asset,) = air.AssetApi(api).get_assets(name_pattern="client_asset").assets
    assert air.AssetApi(api).get_asset_events(asset_id=asset.id, source_dag_id=dag_id).total_entries == 1
    runs.delete_dag_run(*run)
    assert runs.get_dag_runs(dag_id).dag_runs == []

    daily = deploy("EmptyOperator(task_id='a')", "schedule='@daily', start_date=datetime(2099, 1, 1)", suffix="_b")
    days = {"from_date": datetime(2020, 1, 1, tzinfo=UTC), "to_date": datetime(2020, 1, 2, tzinfo=UTC)}
    backfill = air.BackfillApi(api).create_backfill(air.BackfillPostBody(dag_id=daily, **days))
    eventually(lambda: air.BackfillApi(api).get_backfill(backfill.id).completed_at)
    assert air.PoolApi(api).post_pool(air.PoolBody(name="official", slots=2)).open_slots == 2
    assert air.VariableApi(api).post_variable(air.VariableBody(key="official", value="1")).value == "1"
    connection = air.ConnectionBody(connection_id="official", conn_type="http", password="hidden")
    assert air.ConnectionApi(api).post_connection(connection).password == "***"
    assert air.ImportErrorApi(api).get_import_errors(filename_pattern=dag_id).import_errors == []
    assert air.EventLogApi(api).get_event_logs(dag_id=dag_id).event_logs[0].event == "trigger_dag_run"
    assert air.ConfigApi(api).get_config_value("api", "admin_password").sections[0].name == "api"
    assert air.MonitorApi(api).get_health().scheduler.status == "healthy" and air.VersionApi(api).get_version().version
