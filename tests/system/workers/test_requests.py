from tests.deployment import eventually


def test_a_task_sees_only_the_gpus_that_it_asked_for(start):
    run = start("""
        devices = lambda: os.environ["CUDA_VISIBLE_DEVICES"]
        task(devices, task_id="none")() >> task(devices, task_id="both", num_gpus=2)()
    """)
    assert run.wait() == "success"
    assert (run.value("none"), sorted(run.value("both").split(","))) == ("", ["0", "1"])


def test_requests_are_reserved_in_ray(rayflow, start):
    rayflow.require_ray()
    run = start("""
        @task(num_cpus=2, num_gpus=0.5, memory="64MiB")
        def reserved():
            import ray
            return ray.get_runtime_context().get_assigned_resources()
        reserved()
    """)
    assert (run.wait(), run.value("reserved")) == ("success", {"CPU": 2, "GPU": 0.5, "memory": 64 * 2**20})


def test_a_request_that_no_node_can_hold_says_so_and_blocks_nothing(start):
    run = start("""
        task(lambda: None, task_id="huge", num_gpus=64)()
        task(lambda: None, task_id="small", num_cpus=1)()
    """)
    run.wait_for("small", "success")
    eventually(lambda: "64 GPU" in (run.instance("huge")["reason"] or ""))


def test_tasks_that_wait_overlap(start):
    run = start("""
        @task
        def meet(number):
            (SCRATCH / str(number)).touch()
            while len(list(SCRATCH.iterdir())) < 6:
                time.sleep(0.05)
        meet.expand(number=range(6))
    """)
    assert run.wait() == "success"
