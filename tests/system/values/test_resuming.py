"""What an attempt takes over from earlier ones: saved state, checkpoints and curves."""

import json

import pytest


def clear(rayflow, run, **body):
    body |= {"dag_run_id": run.run_id, "dry_run": False, "only_failed": False}
    rayflow.call("POST", f"/dags/{run.dag_id}/clearTaskInstances", body)
    assert run.wait() == "success"


def curves(run, task_id, **query):
    found = run.get(f"/taskInstances/{task_id}/metrics", **query)["metrics"]
    return {one["name"]: dict(zip(one["steps"], one["values"], strict=True)) for one in found}


def test_saved_state_follows_its_item_to_another_index(rayflow, start, tmp_path):
    (tmp_path / "items").write_text(json.dumps(["k", "l", "l"]))
    run = start("""
        import json
        @task
        def work(name, ti, task_state_store, checkpoint):
            found = [task_state_store.get("job"), checkpoint.load()]
            task_state_store.set("job", mark := f"{name}{ti.map_index}")
            checkpoint.save(mark)
            return found
        work.expand(name=task(lambda: json.loads((SCRATCH / "items").read_text()), task_id="items")())
    """)

    def found(count):
        return [run.value("work", map_index=index) for index in range(count)]

    assert (run.wait(), found(3)) == ("success", [[None, None]] * 3)
    (tmp_path / "items").write_text(json.dumps(["x", "l", "k", "l"]))
    clear(rayflow, run, resume=True)
    assert found(4) == [[None, None], ["l1", "l1"], ["k0", "k0"], ["l2", "l2"]]
    (tmp_path / "items").write_text(json.dumps(["l", "y", "z", "w", "k"]))
    clear(rayflow, run)
    assert found(5) == [["l1", None], [None, None], [None, None], [None, None], ["k2", None]]


def test_files_big_values_and_listed_outputs_are_told_by_their_contents(rayflow, start, tmp_path):
    (tmp_path / "letters").write_text("kl")
    run = start("""
        def letters():
            return (SCRATCH / "letters").read_text()
        @task
        def files():
            for number, letter in enumerate(letters()):
                Path(str(number)).mkdir()
                Path(f"{number}/data").write_text(letter)
            return [Path("0/data"), Path("1/data")]
        @task
        def work(item, ti, checkpoint):
            found = checkpoint.load()
            checkpoint.save(ti.map_index)
            return [found]
        big = task(lambda: [letter.encode() * 10**5 for letter in letters()], task_id="blobs")()
        listed = [task(lambda n: letters()[n], task_id=f"letter_{n}")(n) for n in (0, 1)]
        for name, items in [("of_files", files()), ("of_big", big), ("of_listed", listed)]:
            work.override(task_id=name).expand(item=items)
    """)
    assert run.wait() == "success"
    (tmp_path / "letters").write_text("xl")
    clear(rayflow, run, resume=True)
    for name in ("of_files", "of_big", "of_listed"):
        assert [run.value(name, map_index=index) for index in (0, 1)] == [[None], [1]]


@pytest.mark.slow
def test_items_that_are_written_in_the_file_keep_their_checkpoints_in_another_worker(start):
    run = start("""
        class Config:
            def __init__(self, tags):
                self.tags, self.file = tags, Path(__file__).parent / "small.yaml"
        @task(num_workers=1, retries=1, retry_delay=0)
        def fit(config, ti, checkpoint):
            if ti.try_number == 2:
                return checkpoint.load()
            checkpoint.save(ti.map_index)
            raise ValueError
        fit.expand(config=[Config(set("abcdefgh")), Config(set("abcdefgh"))])
    """)
    assert (run.wait(), [run.value("fit", map_index=index) for index in (0, 1)]) == ("success", [0, 1])


def test_a_resumed_attempt_continues_its_curve_and_a_fresh_try_has_its_own(rayflow, start):
    run = start(
        """
        @task
        def resumed(ti, checkpoint):
            for epoch in range(checkpoint.load() or 0, 6):
                log_metric("loss", 100 * ti.try_number + epoch)
                if (ti.try_number, epoch) == (1, 3):
                    raise ValueError
                if epoch % 2:
                    checkpoint.save(epoch + 1)
                if (ti.try_number, epoch) == (2, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
        @task
        def fresh(ti):
            for step in range(5 if ti.try_number == 1 else 2):
                log_metric("loss", ti.try_number, step)
            if ti.try_number == 1:
                log_metric("doom", 1)
                raise ValueError
        @task
        def saves_first(ti, checkpoint):
            for epoch in range(checkpoint.load() or 0, 4):
                checkpoint.save(epoch + 1)
                log_metric("loss", epoch)
                assert (ti.try_number, epoch) != (1, 1)
        @task
        def own_means(ti):
            for step in range(3) if ti.try_number == 1 else range(2, 4):
                log_metric("loss", ti.try_number, step)
            assert ti.try_number == 2
        class Waits(BaseOperator):
            def execute(self, context, event=None):
                log_metric("seen", bool(event))
                if not event:
                    self.defer(trigger=TimeDeltaTrigger(timedelta()), method_name="execute")
        resumed(), fresh(), saves_first(), own_means(), Waits(task_id="waits")
        """,
        "default_args={'retries': 2, 'retry_delay': 0}",
    )
    assert run.wait() == "success"
    assert curves(run, "resumed") == {"loss": dict(enumerate([100, 101, 202, 203, 304, 305]))}
    assert curves(run, "resumed", try_number=1) == {"loss": dict(enumerate([100, 101, 102, 103]))}
    assert curves(run, "fresh") == {"loss": {0: 2, 1: 2}}
    assert curves(run, "fresh", try_number=1) == {"doom": {0: 1}, "loss": dict.fromkeys(range(5), 1)}
    assert curves(run, "saves_first") == {"loss": dict(enumerate(range(4)))}
    assert curves(run, "own_means") == {"loss": dict(enumerate([1, 1, 2, 2]))}
    assert curves(run, "waits") == {"seen": {0: 0, 1: 1}}
