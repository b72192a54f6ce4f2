"""A run with a higher priority takes both GPUs from real processes."""

import pytest

from tests.deployment import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def preempt(rayflow, deploy):
    dag_id = deploy("task(lambda: (SCRATCH / 'urgent').touch(), task_id='urgent', num_gpus=2)()", suffix="_urgent")
    return lambda: rayflow.trigger(dag_id, priority=1).wait()


def test_a_gang_leaves_whole_once_rank_0_has_saved(start, preempt, tmp_path):
    run = start("""
        @task(num_workers=2, num_gpus=1, max_reruns=0, on_failure_callback=lambda _: (SCRATCH / "failed").touch())
        def train(checkpoint):
            rank, loaded = os.environ["RANK"], checkpoint.load()
            (SCRATCH / f"began-{rank}").touch()
            while loaded is None:
                if checkpoint.is_draining:
                    time.sleep(0.5 if rank == "0" else 0)
                    checkpoint.save("when told")
                time.sleep(0.05)
            return loaded
        train()
    """)
    eventually(lambda: len(list(tmp_path.glob("began-*"))) == 2)
    assert (preempt(), run.wait(), run.value("train")) == ("success", "success", "when told")
    assert [one["cause"] for one in run.attempts("train")] == ["preempted", "preempted", None, None]
    assert not (tmp_path / "failed").exists()


def test_what_a_task_returns_or_raises_on_sigterm_is_not_its_result(start, preempt, tmp_path):
    run = start("""
        @task(num_gpus=0.5, preemptible=True, max_reruns=0, on_failure_callback=lambda _: (SCRATCH / "failed").touch())
        def train(way):
            stopped = threading.Event()
            signal.signal(signal.SIGTERM, lambda *_: stopped.set())
            (SCRATCH / f"began-{way}").touch()
            if (SCRATCH / "urgent").exists():
                return "whole"
            stopped.wait()
            if way == "exits":
                raise SystemExit(143)
            return "in part" if way == "returns" else 1 / 0
        train.expand(way=["returns", "raises", "exits"])
    """)
    eventually(lambda: len(list(tmp_path.glob("began-*"))) == 3)
    assert (preempt(), run.wait()) == ("success", "success")
    assert [run.value("train", map_index=index) for index in range(3)] == ["whole"] * 3
    assert not (tmp_path / "failed").exists()
