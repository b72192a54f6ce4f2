"""Big values, checkpoints and the cache."""

import pytest

from tests.deployment import eventually
from tests.extras import needs


def test_big_values_go_through_storage_and_can_be_modified(rayflow, start):
    run = start("""
        import numpy

        @task
        def make():
            array = numpy.arange(1_000_000.0).reshape(1000, 1000)
            array.flags.writeable = False
            return array

        @task
        def change(array, number):
            array += number
            return float(array[0, 1])

        long_list = task(lambda: ["x" * 1000] * 2000, task_id="long_list")()
        task(lambda items: sum(map(len, items)), task_id="count")(long_list)
        change.partial(array=make()).expand(number=[1, 2])
    """)
    assert run.wait() == "success"
    assert [run.value("change", map_index=index) for index in (0, 1)] + [run.value("count")] == [2, 3, 2_000_000]
    reference = run.value("make")
    assert (reference["type"], reference["shape"], reference["dtype"]) == ("ndarray", [1000, 1000], "float64")
    assert (rayflow.home / "storage" / reference["value"]).stat().st_size == reference["bytes"] + 24


@pytest.mark.slow
@needs("torch", "pandas", "pyarrow")
def test_frames_tables_tensors_and_models_come_back_equal(start):
    run = start("""
        def build():
            import pandas, pyarrow, torch
            torch.manual_seed(0)
            frame = pandas.DataFrame({"n": range(100_000), "text": "a"})
            tensor = torch.rand(300, 300, dtype=torch.bfloat16).T
            return frame, pyarrow.Table.from_pandas(frame), tensor, torch.nn.Linear(300, 300)

        @task
        def compare(got):
            frame, table, tensor, model = build()
            same = [got[0].equals(frame), got[1].equals(table), got[2].equal(tensor), got[3].weight.equal(model.weight)]
            got[0].loc[0, "n"] = 5
            got[2].add_(1)
            got[3](got[2].float()).sum().backward()
            return same

        compare(task(build)())
    """)
    assert run.wait() == "success", run.log("compare")
    assert run.value("compare") == [True] * 4


def test_checkpoints_survive_a_retry_and_a_clear_starts_clean_unless_asked(rayflow, start):
    run = start("""
        @task(retries=1, retry_delay=0, keep_checkpoints=2)
        def train(ti, checkpoint):
            found = checkpoint.load()
            folder = SCRATCH / f"try-{ti.try_number}"
            (folder / "deep").mkdir(parents=True)
            (folder / "deep/weights").write_text(folder.name)
            for state in (1, 2, folder):
                checkpoint.save(state)
            assert ti.try_number > 1
            return found and (found / "deep/weights").read_text() or "nothing"
        train()
    """)
    assert (run.wait(), run.value("train")) == ("success", "try-1")
    for resume, expected in ((True, "try-2"), (False, "nothing")):
        body = {"dag_run_id": run.run_id, "only_failed": False, "dry_run": False, "resume": resume}
        rayflow.call("POST", f"/dags/{run.dag_id}/clearTaskInstances", body)
        assert (run.wait(), run.value("train")) == ("success", expected)
    assert len(list(rayflow.home.glob("storage/checkpoints/*/*/*/*.tar"))) == 2


def test_a_cached_result_is_reused_without_its_gpu_until_its_code_changes_or_it_is_cleared(rayflow, deploy):
    source = """
        def helper():
            return {helper}

        @task(cache=True, num_gpus=1)
        def prepare(day):
            return [helper(), time.time_ns()]

        task(lambda data: {train}, task_id="train")(prepare("{{{{ params.day }}}}"))
        EmptyOperator(task_id="v{helper}{train}")
    """

    def prepared(helper, train, day="monday"):
        dag_id = deploy(source.format(helper=helper, train=train), options="params={'day': ''}")
        eventually(lambda: rayflow.http.get(f"/dags/{dag_id}/tasks/v{helper}{train}").is_success)
        run = rayflow.trigger(dag_id, conf={"day": day})
        assert (run.wait(), run.value("train")) == ("success", train)
        return run, run.value("prepare")

    _, first = prepared(1, 1)
    run, after_editing_train = prepared(1, 2)
    assert after_editing_train == first
    assert [(one["was_cached"], one["gpus"]) for one in run.attempts("prepare")] == [(True, None)]
    rayflow.call("POST", f"{run.path}/clear", {"dry_run": False})
    assert run.wait() == "success" and run.value("prepare") != first
    assert prepared(1, 2, "tuesday")[1] not in (first, run.value("prepare"))
    assert prepared(2, 2)[1][0] == 2
