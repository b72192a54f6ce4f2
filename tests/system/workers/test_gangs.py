import os
import signal

import pytest

from tests.deployment import eventually, is_alive
from tests.extras import needs


@needs("torch")
def test_a_two_rank_gloo_all_reduce_gives_the_right_sum_and_listens_only_on_loopback(start):
    run = start("""
        @task(num_workers=2, num_cpus=1)
        def total():
            import psutil
            import torch
            import torch.distributed as dist

            dist.init_process_group("gloo")
            value = torch.tensor([10.0 ** dist.get_rank()])
            dist.all_reduce(value)
            print("I am rank", dist.get_rank())
            listening = {one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"}
            return [dist.get_rank(), value.item(), sorted(listening)]
        total()
    """)
    assert (run.wait(), run.value("total")) == ("success", [0, 11, ["127.0.0.1"]])
    assert ["I am rank 1" in run.log("total", rank=rank) for rank in (0, 1)] == [False, True]


@pytest.mark.parametrize("kills_scheduler", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_when_one_rank_dies_all_stop_and_restart_together(rayflow, start, tmp_path, kills_scheduler):
    run = start("""
        def note(context):
            print(context["exception"], file=(SCRATCH / "retries").open("a"), flush=True)

        @task(num_workers=2, num_gpus=1, retries=1, retry_delay=0, on_retry_callback=note)
        def train(ti, checkpoint):
            rank = os.environ["RANK"]
            if ti.try_number == 2:
                device = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]
                (SCRATCH / f"resumed-{rank}").write_text(f"{checkpoint.load()} {device}")
                return rank
            checkpoint.save(f"from-{rank}")
            (SCRATCH / f"pid-{rank}-{os.getpid()}").touch()
            time.sleep(600)
        train()
    """)
    eventually(lambda: len(list(tmp_path.glob("pid-*"))) == 2)
    pids = [int(path.name.split("-")[2]) for path in sorted(tmp_path.glob("pid-*"))]
    if kills_scheduler:
        os.kill(rayflow.pid("scheduler"), signal.SIGKILL)
    os.kill(pids[1], signal.SIGKILL)
    assert (run.wait(), run.value("train")) == ("success", "0")
    resumed = sorted((tmp_path / f"resumed-{rank}").read_text() for rank in "01")
    assert resumed == ["from-0 0", "from-0 1"]
    assert [one["cause"] for one in run.attempts("train")] == ["stopped", "worker_died", None, None]
    eventually(lambda: not is_alive(pids[0]) and (tmp_path / "retries").exists())
    assert eventually((tmp_path / "retries").read_text).count("Rank 1: The worker died") == 1


def test_progress_timeout_ends_a_silent_attempt_and_spares_a_busy_one(start):
    run = start("""
        @task(progress_timeout=1)
        def work(step, checkpoint):
            for number in range(10):
                time.sleep(0.25)
                {"print": print, "save": checkpoint.save, "hang": lambda _: time.sleep(600)}[step](number)
        work.expand(step=["print", "save", "hang"])
    """)
    run.wait()
    assert list(run.states().values()) == ["success", "success", "failed"]
    assert run.attempts("work", 2)[0]["cause"] == "stalled"


def test_the_success_callback_waits_for_every_rank(start, tmp_path):
    run = start("""
        @task(num_workers=2, on_success_callback=lambda context: (SCRATCH / str(context["ti"].map_index)).touch())
        def train(fails):
            if os.environ["RANK"] == "1":
                time.sleep(0.5)
                assert not fails
        train.expand(fails=[True, False])
    """)
    run.wait()
    assert eventually(lambda: [path.name for path in tmp_path.iterdir()]) == ["1"]
