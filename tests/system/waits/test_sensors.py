import pytest

DATE = "2024-03-01T00:00:00Z"


@pytest.mark.slow
def test_twenty_poking_sensors_leave_room_for_the_task_that_they_wait_for(start, tmp_path):
    run = start("""
        @task.sensor(poke_interval=0.2, priority_weight=100)
        def wait(n):
            (SCRATCH / f"poking-{n}").touch()
            return (SCRATCH / "flag").exists()
        @task.sensor(poke_interval=0.2, mode="reschedule")
        def all_are_poking():
            return len(list(SCRATCH.glob("poking-*"))) == 20
        wait.expand(n=list(range(20)))
        all_are_poking() >> task(lambda: (SCRATCH / "flag").touch(), task_id="write")()
    """)
    assert run.wait() == "success"


def test_execution_timeout_bounds_a_poke_and_timeout_spans_the_retries(start):
    run = start("""
        @task.sensor(mode="reschedule", poke_interval=0.3, execution_timeout=1, timeout=1.5, retries=9, retry_delay=0)
        def wait(ti):
            time.sleep(60 if ti.try_number == 1 else 0)
        wait()
    """)
    assert run.wait() == "failed"
    assert run.instance("wait")["try_number"] == 2
    assert "ran past its execution_timeout" in run.log("wait", 1)
    assert "AirflowSensorTimeout" in run.log("wait", 2)


def test_waiting_for_another_dags_tasks_in_each_mode(rayflow, deploy):
    source = deploy(
        """
        with TaskGroup("group"):
            task(lambda n: n, task_id="mapped").expand(n=[1, 2])
        task(lambda: 1 / 0, task_id="bad")()
        """,
        suffix="_source",
    )
    waiter = deploy(f"""
        def sensor(name, **options):
            ExternalTaskSensor(task_id=name, external_dag_id={source!r}, execution_delta=timedelta(days=1), **options)
        sensor("group", external_task_group_id="group", deferrable=True)
        sensor("mapped", external_task_id="group.mapped", mode="reschedule", poke_interval=0.2)
        sensor("skips", external_task_ids=["bad", "group.mapped"], skipped_states=["failed"])
        sensor("fails", failed_states=["failed"], deferrable=True)
        sensor("typo", external_task_id="typo", check_existence=True)
    """)
    run = rayflow.trigger(waiter, logical_date="2024-03-02T00:00:00Z")
    run.wait_for("group", "deferred")
    rayflow.trigger(source, logical_date=DATE)
    assert run.wait() == "failed"
    assert run.states() == {
        "group": "success",
        "mapped": "success",
        "skips": "skipped",
        "fails": "failed",
        "typo": "failed",
    }
    assert "has no task or group 'typo'" in run.log("typo")


def test_a_recursive_clear_follows_a_marker(rayflow, deploy):
    child = deploy("task(lambda: 1, task_id='load')()", suffix="_child")
    parent = deploy(f"""
        date = "{{{{ macros.ds_add(ds, 1) }}}}"
        ExternalTaskMarker(task_id="marker", external_dag_id={child!r}, external_task_id="load", logical_date=date)
    """)
    runs = [rayflow.trigger(parent, logical_date=DATE), rayflow.trigger(child, logical_date="2024-03-02T00:00:00Z")]
    assert [run.wait() for run in runs] == ["success"] * 2
    body = {"dag_run_id": runs[0].run_id, "dry_run": False, "only_failed": False, "include_downstream": True}
    rayflow.call("POST", f"/dags/{parent}/clearTaskInstances", body)
    assert runs[1].wait() == "success"
    assert runs[1].instance("load")["try_number"] == 2


def test_triggering_a_run_again_clears_it_and_a_paused_dag_can_be_refused(rayflow, deploy, start):
    child = deploy("task(lambda ti: ti.try_number, task_id='work')()", suffix="_child")
    paused = deploy("EmptyOperator(task_id='work')", suffix="_paused", unpause=False)
    run = start(f"""
        options = dict(trigger_dag_id={child!r}, trigger_run_id="fixed", wait_for_completion=True, deferrable=True)
        TriggerDagRunOperator(task_id="first", **options) >> TriggerDagRunOperator(
            task_id="again", reset_dag_run=True, **options
        )
        TriggerDagRunOperator(task_id="refused", trigger_dag_id={paused!r}, fail_when_dag_is_paused=True)
    """)
    run.wait()
    assert run.states() == {"first": "success", "again": "success", "refused": "failed"}
    assert [one.value("work") for one in rayflow.runs(child)] == [2]
    assert rayflow.runs(paused) == []


@pytest.mark.slow
def test_an_operator_that_no_exception_can_end_is_killed_after_its_execution_timeout(start):
    run = start("""
        class Deaf(BaseOperator):
            def execute(self, context):
                import signal
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                time.sleep(600)
        Deaf(task_id="deaf", execution_timeout=0.3)
    """)
    assert (run.wait(), [one["cause"] for one in run.attempts("deaf")]) == ("failed", ["timeout"])
