import pytest

from tests.deployment import eventually, is_alive

SCORER = """
@actor(num_gpus={gpus}, idle_timeout={idle})
class Scorer:
    def __init__(self, name):
        print(os.getpid(), name, file=(SCRATCH / "loads").open("a"), flush=True)
        self.calls = 0
        self.server = subprocess.Popen(["sleep", "600"])

    def score(self, item):
        if item == "crash":
            os._exit(1)
        assert self.server.poll() is None
        self.calls += 1
        return self.calls
"""


def loads(folder):
    return [line.split() for line in (folder / "loads").read_text().splitlines()]


@pytest.mark.slow
def test_200_mapped_calls_and_a_second_run_load_the_model_once(rayflow, deploy, tmp_path):
    body = "task(lambda counts: max(counts), task_id='most')(Scorer('v2').score.expand(item=range(200)))"
    dag_id = deploy(body, before=SCORER.format(gpus=1, idle=2))
    # Both at once, or on a busy machine the replica could idle out between them.
    runs = [rayflow.trigger(dag_id) for _ in range(2)]
    assert ([run.wait() for run in runs], max(run.value("most") for run in runs)) == (["success"] * 2, 400)
    ((pid, _),) = loads(tmp_path)
    eventually(lambda: not is_alive(int(pid)))


def test_a_replica_is_rebuilt_after_a_crash(start, tmp_path):
    run = start("Scorer('v2').score.expand(item=['a', 'crash', 'b'])", before=SCORER.format(gpus=0, idle=1))
    run.wait()
    assert list(run.states().values()) == ["success", "failed", "success"]
    assert len(loads(tmp_path)) == 2


def test_an_idle_replica_gives_its_gpus_to_other_work(start):
    body = "Scorer('v2').score('a') >> task(lambda: None, task_id='other', num_gpus=2)()"
    assert start(body, before=SCORER.format(gpus=2, idle=3600)).wait() == "success"


def test_less_urgent_work_does_not_make_a_busy_replica_reload(start, tmp_path):
    run = start(
        """
        scores = Scorer("v2").score.override(priority_weight=5).expand(item=range(300))
        task(lambda number: None, task_id="other", num_gpus=2).expand(number=range(2))
        """,
        before=SCORER.format(gpus=2, idle=3600),
    )
    assert (run.wait(), len(loads(tmp_path))) == ("success", 1)


def test_an_actor_is_built_from_what_a_task_returned(rayflow, deploy, tmp_path):
    body = "Scorer(task(lambda run_id: run_id, task_id='model')()).score.expand(item=range(3))"
    dag_id = deploy(body, before=SCORER.format(gpus=0, idle=5))
    assert [rayflow.trigger(dag_id, dag_run_id=name).wait() for name in "ab"] == ["success"] * 2
    assert [name for _, name in loads(tmp_path)] == ["a", "b"]
