from tests.deployment import eventually
from tests.providers.servers import SECRET


def succeeded(run):
    assert run.wait() == "success", [
        run.log(one["task_id"], map_index=one["map_index"]) for one in run.instances() if one["state"] == "failed"
    ]
    return run


def test_sql_operators_and_the_postgres_hook(site):
    run = succeeded(site.runs["sql"])
    assert run.value("insert") == 2
    names = [run.value("select", map_index=0), run.value("select", map_index=1), run.value("decorated")]
    assert [rows[0]["value"] for rows in names] == [["Rex"], ["Tim"], ["Rex"]]
    assert run.value("sqlite")[0]["value"] == [42]
    assert "The password is ***" in run.log("insert")


def test_airflow_itself_is_never_imported(site):
    run = succeeded(site.runs["sql"])
    assert run.value("imported") == {"is_installed": site.airflow == "Airflow installed", "files": []}


def test_http_slack_and_mail(site):
    run = site.runs["web"]
    run.wait_for("gate", "deferred")
    eventually(lambda: sum(path == "/gate" for path, *_ in site.web.seen) > 2)
    site.web.gate.set()
    succeeded(run)
    assert [attempt["state"] for attempt in run.attempts("gate")] == ["deferred", "success"]
    assert run.value("post") == "from post"
    assert "later" in run.value("deferred_post")
    seen = {path: (authorization, body) for path, authorization, body in site.web.seen}
    assert seen["/gate"][0].startswith("Basic ")
    assert seen["/slack/chat.postMessage"][0] == f"Bearer {SECRET}"
    assert "post is done" in seen["/slack/chat.postMessage"][1]
    assert "In web" in seen[f"/hook/{SECRET}"][1]
    assert not any(SECRET in run.log(name) for name in run.states())
    assert sorted(("Subject: Report" in mail, "Task post" in mail) for mail in site.mail) == [(0, 1), (1, 0)]


def test_the_s3_hook_and_sensor_and_a_link(site):
    run = succeeded(site.runs["objects"])
    assert run.value("read") == "content"
    assert "The key is ***" in run.log("read")
    assert run.value("copy", "_link_CloudWatchEventsLink").startswith("https://console.aws.amazon.com/cloudwatch/")


def test_a_rescheduled_sftp_sensor_and_its_limits(site):
    run = site.runs["files"]
    eventually(lambda: len(run.attempts("arrives")) > 2)
    (site.files / "arrives").touch()
    assert run.wait() == "failed"
    assert run.states() == {"arrives": "success", "never": "failed", "slow": "success"}
    assert {attempt["state"] for attempt in run.attempts("arrives")[:-1]} == {"up_for_reschedule"}
    assert len(run.tries("arrives")) == len(run.tries("never")) == 1
    # One try meets the server's silence. On a busy machine, others may time out as they import the provider.
    assert len(run.tries("slow")) >= 2
    assert "past its timeout" in run.log("never")
    assert "past its execution_timeout" in run.log("slow")


def test_pods_and_containers_get_what_was_rendered_and_the_function(site):
    run = succeeded(site.runs["containers"])
    assert (run.value("pod", "env"), run.value("pod", "limits")) == ({"TASK": "pod"}, {"memory": "1Gi"})
    assert "__PYTHON_SCRIPT" in run.value("in_pod", "env")
    assert run.value("in_docker", map_index=1) == ["__main__", 4]


def test_the_usual_operators_of_google_and_docker_are_stored(site):
    def tasks(dag_id):
        site.rayflow.await_dag(dag_id)
        return {task["task_id"]: task for task in site.rayflow.get(f"/dags/{dag_id}/tasks")["tasks"]}

    assert tasks("docker")["run"]["operator_name"] == "DockerOperator"
    google = tasks("google_cloud")
    assert google["query"]["is_mapped"]
    assert "BigQuery Table" in google["query"]["extra_links"]
    assert sorted(google["list"]["downstream_task_ids"]) == ["delete", "load"]
