import subprocess
import sys

import pytest

from tests.deployment import eventually

pytestmark = pytest.mark.gpu

GIB = 2**30


def ask_the_driver(field, device=0):
    command = ["nvidia-smi", f"--id={device}", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def test_a_task_computes_on_the_gpu_that_is_recorded_and_one_that_asks_for_none_sees_none(start):
    run = start("""
        @task(num_gpus=1)
        def with_gpu():
            import torch
            return [torch.ones(3, device="cuda").sum().item(), f"GPU-{torch.cuda.get_device_properties(0).uuid}"]
        @task
        def without():
            import torch
            return torch.cuda.device_count()
        with_gpu() >> without()
    """)
    assert run.wait() == "success", run.log("with_gpu")
    (device,) = run.attempts("with_gpu")[0]["devices"]
    assert (run.value("with_gpu"), run.value("without")) == ([3, ask_the_driver("uuid", device)], 0)


def test_a_task_may_ask_for_the_kind_of_gpu_that_the_machine_has(start):
    kind = next(word for word in ask_the_driver("name").replace("-", " ").split() if not word.isalpha())
    run = start(f"task(lambda: 1, task_id='picky', num_gpus=1, accelerator_type={kind!r}, queue_timeout=20)()")
    assert run.wait() == "success", run.instance("picky")["reason"]


def test_attempts_are_forks_that_share_no_cuda_state(start):
    run = start("""
        @task(num_gpus=1, max_active_tis_per_dag=1)
        def step(number):
            import torch
            bytes_read = int(Path("/proc/self/io").read_text().split()[1])
            seen = [torch.cuda.is_initialized(), torch.backends.cudnn.benchmark, torch.cuda.memory_allocated()]
            drawn = torch.rand(1, device="cuda", dtype=torch.float64).item()
            torch.cuda.manual_seed(0)
            torch.backends.cudnn.benchmark = True
            torch.kept = torch.ones(2**20, device="cuda")
            return {"seen": seen, "drawn": drawn, "bytes_read": bytes_read}
        step.expand(number=range(3))
    """)
    assert run.wait() == "success", run.log("step", map_index=0)
    steps = [run.value("step", map_index=index) for index in range(3)]
    assert [one["seen"] for one in steps] == [[False, False, 0]] * 3
    assert len({one["drawn"] for one in steps}) == 3
    assert all(one["bytes_read"] < 5 * 2**20 for one in steps), f"An attempt imported PyTorch itself: {steps}"


@pytest.mark.parametrize(
    "top_level",
    [
        "DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'",
        "DEVICE = torch.ones(1, device=torch.accelerator.current_accelerator(True)).device",
    ],
    ids=["asks", "allocates"],
)
def test_a_file_may_use_cuda_as_it_loads(start, top_level):
    run = start(
        "task(lambda _: torch.ones(1, device=DEVICE).is_cuda, task_id='use', num_gpus=1).expand(_=range(2))",
        before=f"import torch\n{top_level}",
    )
    assert run.wait() == "success", run.log("use", map_index=0)
    assert [run.value("use", map_index=index) for index in range(2)] == [True, True]


def test_a_task_configures_cuda_before_its_first_use(start):
    run = start("""
        @task(num_gpus=1, max_active_tis_per_dag=1)
        def allocator(name):
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"backend:{name}"
            import torch
            torch.ones(1, device="cuda")
            return torch.cuda.get_allocator_backend()
        allocator.expand(name=["native", "cudaMallocAsync"])
    """)
    assert run.wait() == "success", run.log("allocator", map_index=1)
    assert [run.value("allocator", map_index=index) for index in range(2)] == ["native", "cudaMallocAsync"]


def test_a_broken_cuda_context_ends_with_its_attempt(start):
    run = start("""
        @task(num_gpus=1, retries=1, retry_delay=0)
        def look_up(ti):
            import torch
            return torch.ones(2, device="cuda")[torch.tensor([5 if ti.try_number == 1 else 1], device="cuda")].item()
        look_up()
    """)
    assert run.wait() == "success"
    assert "device-side assert" in run.log("look_up")


HOLD = """
import sys, time, torch
held = torch.empty(int(torch.cuda.mem_get_info()[0] * 0.8), dtype=torch.uint8, device="cuda")
open(sys.argv[1], "w").close()
time.sleep(600)
"""


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), signal.SIGKILL)"], ids=["returns", "killed"])
def test_the_next_task_has_all_the_memory_that_a_descendant_held(start, ending):
    run = start(f"""
        @task(num_gpus=1)
        def first():
            subprocess.Popen([{sys.executable!r}, "-c", {HOLD!r}, SCRATCH / "held"], start_new_session=True)
            while not (SCRATCH / "held").exists():
                time.sleep(0.05)
            {ending}
        @task(num_gpus=1, trigger_rule="all_done")
        def second():
            import pynvml
            pynvml.nvmlInit()
            device = pynvml.nvmlDeviceGetHandleByIndex(int(os.environ["CUDA_VISIBLE_DEVICES"]))
            return pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2).used
        first() >> second()
    """)
    assert run.wait() == "success", run.log("second")
    assert run.value("second") < GIB / 4


def test_a_stopped_task_gives_its_memory_back(rayflow, start, tmp_path):
    run = start("""
        @task(num_gpus=1)
        def spin():
            import torch
            matrix = torch.rand(2**14, 2**14, device="cuda")
            (SCRATCH / "spinning").touch()
            while True:
                (matrix @ matrix).sum().item()
        spin()
    """)
    eventually((tmp_path / "spinning").exists)
    (device,) = run.attempts("spin")[0]["devices"]
    assert int(ask_the_driver("memory.used", device)) > 1024
    rayflow.call("PATCH", run.path, {"state": "failed"})
    eventually(lambda: int(ask_the_driver("memory.used", device)) < 256)


def test_each_attempt_records_its_own_load_and_memory(start):
    run = start("""
        @task(num_gpus=1)
        def busy():
            import torch
            matrix, began = torch.rand(2**14, 2**15, device="cuda"), time.monotonic()
            while time.monotonic() - began < 4:
                (matrix[:4096] @ matrix[:4096].T).sum().item()
        @task(num_gpus=1)
        def idle():
            import torch
            time.sleep(4)
        busy() >> idle()
    """)
    assert run.wait() == "success", run.log("busy")
    (busy,), (idle,) = run.attempts("busy"), run.attempts("idle")
    assert busy["gpu_utilization"] > 0.3 and 2 * GIB < busy["peak_gpu_memory"] < 4 * GIB
    assert idle["gpu_utilization"] < 0.2 and idle["peak_gpu_memory"] < GIB / 16


def test_fractions_compute_on_one_gpu_at_once(start):
    run = start("""
        @task(num_gpus=0.5)
        def half(number):
            import torch
            kept = torch.full([2], number, device="cuda")
            (SCRATCH / str(number)).touch()
            while len(list(SCRATCH.iterdir())) < 2:
                time.sleep(0.05)
            return kept.sum().item()
        half.expand(number=[1, 2])
    """)
    assert run.wait() == "success"
    assert [run.value("half", map_index=index) for index in range(2)] == [2, 4]


def test_a_task_that_runs_out_of_gpu_memory_is_told_who_took_too_much(start):
    run = start("""
        @task(gpu_memory="1GiB")
        def greedy():
            import torch
            kept = torch.empty(torch.cuda.mem_get_info()[0] - 3 * 2**30, dtype=torch.uint8, device="cuda")
            (SCRATCH / "taken").touch()
            while not (SCRATCH / "go").exists():
                time.sleep(0.05)
        @task(gpu_memory="6GiB")
        def modest():
            import torch
            while not (SCRATCH / "taken").exists():
                time.sleep(0.05)
            torch.empty(4 * 2**30, dtype=torch.uint8, device="cuda")
        @task(trigger_rule="all_done")
        def release():
            (SCRATCH / "go").touch()
        greedy()
        modest() >> release()
    """)
    run.wait()
    (modest,) = run.attempts("modest")
    assert 0 < modest["gpus"] < 0.5
    for text in (modest["error"], run.log("modest")):
        assert ".greedy (" in text and "asked for 1 GiB and used" in text
    assert "so those that share it may run out" in run.log("greedy")


def test_a_replica_keeps_its_tensor_and_gives_way_to_a_task(start):
    run = start("""
        @actor(num_gpus=1)
        class Counter:
            def __init__(self):
                import torch
                self.total = torch.zeros(2**28, device="cuda")
            def add(self, number):
                return self.total.add_(number)[0].item()
        @task(num_gpus=1)
        def after():
            import torch
            free, total = torch.cuda.mem_get_info()
            return total - free
        counter = Counter()
        counter.add(1) >> counter.add(2) >> after()
    """)
    assert run.wait() == "success"
    (second,) = (name for name in run.states() if name.endswith("__1"))
    assert run.value(second) == 3
    assert run.value("after") < 1.5 * GIB
