"""What is installed beside a library changes what it imports, so these run among the packages that users have."""

import pytest

from tests.extras import needs

pytestmark = [pytest.mark.slow, needs("mlflow", "multiprocess", "torch", "tqdm", "transformers")]


@pytest.mark.parametrize(
    "imports",
    [
        "torch",
        "tqdm.auto, multiprocess",
        "mlflow, pandas, sklearn.linear_model",
        "transformers.models.gpt2.modeling_gpt2",
    ],
)
def test_the_libraries_that_people_train_with_are_preloaded(start, imports):
    run = start(f"""
        @task
        def use():
            import {imports}
            # A library that is imported here reads files, and a fork's count starts from zero.
            return int(dict(map(str.split, Path("/proc/self/io").read_text().splitlines()))["rchar:"])
        use()
    """)
    assert run.wait() == "success", run.log("use")
    assert run.value("use") < 50_000


def test_what_pytorch_imports_as_it_works_is_there_for_later_attempts(start):
    run = start("""
        @task(max_active_tis_per_dag=1)
        def step(number):
            import torch
            was_loaded = "_dynamo" in torch.__dict__
            return [was_loaded, torch.compile(lambda x: 2 * x, backend="eager")(torch.tensor(number)).item()]
        step.expand(number=range(2))
    """)
    assert run.wait() == "success"
    assert [run.value("step", map_index=index) for index in range(2)] == [[False, 0], [True, 2]]


def test_each_fork_has_its_own_key_for_its_child_processes(start):
    run = start("""
        @task
        def keys(number):
            import multiprocess, multiprocessing
            return [library.current_process().authkey.hex() for library in (multiprocess, multiprocessing)]
        keys.expand(number=range(2))
    """)
    assert run.wait() == "success"
    assert len({key for index in range(2) for key in run.value("keys", map_index=index)}) == 4
