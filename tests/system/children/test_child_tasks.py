"""What a parent and its child tasks see of each other."""

import textwrap

import pytest

from tests.deployment import eventually

NOTING = """
from concurrent.futures import FIRST_COMPLETED, CancelledError, as_completed, wait

def note(name):
    with (SCRATCH / "ran").open("a") as file:
        file.write(f"{name}\\n")

def await_file(name):
    while not (SCRATCH / name).exists():
        time.sleep(0.01)
"""


# What is decided in the parent's process is the same on each executor.
one_executor = pytest.mark.usefixtures("only_local")


@pytest.fixture
def only_local(rayflow):
    if rayflow.environ["RAYFLOW__CORE__EXECUTOR"] != "LocalExecutor":
        pytest.skip("One executor is enough")


def ran(folder):
    return sorted((folder / "ran").read_text().split()) if (folder / "ran").exists() else []


@pytest.mark.slow
def test_children_are_task_instances_with_their_own_requests_retries_logs_and_metrics(start):
    run = start(
        """
        @task(num_gpus=1, retries=1, retry_delay=0, outlets=[Asset("fitted by a child")])
        def fit(data, lr, ti):
            print("fitting", lr)
            assert ti.try_number == 2 or lr != 0.2
            log_metric("loss", lr)
            return data, os.environ["CUDA_VISIBLE_DEVICES"] != "", {lr}

        @task
        def search():
            children = [fit.submit("{{ ds }}", lr=lr) for lr in (0.1, 0.2)]
            results = [child.result() for child in children]
            assert results == [("{{ ds }}", True, {0.1}), ("{{ ds }}", True, {0.2})]
            return [[child.task_id, child.map_index, child.metrics()["loss"][0]] for child in children]

        search()
        """
    )
    assert run.wait() == "success"
    assert run.value("search") == [["search.fit", 0, 0.1], ["search.fit", 1, 0.2]]
    children = [one for one in run.instances() if one["parent_task_id"]]
    assert [(one["parent_task_id"], one["parent_map_index"], one["try_number"]) for one in children] == [
        ("search", -1, 1),
        ("search", -1, 2),
    ]
    assert "fitting 0.2" in run.log("search.fit", 2, map_index=1)
    assert [one["gpus"] for one in run.attempts("search.fit", 0)] == [1]


@one_executor
def test_a_failure_is_the_parents_to_handle_and_fails_it_if_nobody_looks(start):
    run = start(
        """
        @task
        def fit(lr):
            raise ValueError(f"diverged at {lr}")

        @task
        def careful():
            try:
                fit.submit(9).result()
            except ChildTaskError as error:
                return str(error)

        @task
        def careless():
            fit.submit(8)

        careful() >> careless()
        """,
        options="fail_fast=True",
    )
    assert run.wait() == "failed"
    assert run.value("careful") == "The child task careful.fit[0] failed: ValueError: diverged at 9"
    assert "careless.fit[0] failed: ValueError: diverged at 8" in run.instance("careless")["error"]


def test_the_first_to_end_is_waited_for_and_the_rest_are_cancelled(start, tmp_path):
    run = start(
        """
        @task
        def fit(name):
            note(name)
            if name == "slow":
                (SCRATCH / "slow").touch()
                time.sleep(600)
            await_file("slow")
            return name

        @task
        def search():
            slow, quick = fit.submit("slow"), fit.submit("quick")
            (first,), (other,) = wait([slow, quick], return_when=FIRST_COMPLETED)
            assert other.cancel() and not first.cancel()
            try:
                other.result()
            except CancelledError:
                return first.result()

        search()
        """,
        before=NOTING,
    )
    assert run.wait() == "success"
    assert run.value("search") == "quick"
    assert run.states() == {"search": "success", "search.fit[0]": "skipped", "search.fit[1]": "success"}
    eventually(lambda: [one["cause"] for one in run.attempts("search.fit", 0)] == ["stopped"])


@pytest.mark.slow
def test_a_killed_parent_finds_its_children_in_any_order_and_repeats_none(start, tmp_path):
    run = start(
        """
        import numpy

        @task
        def fit(name, data, folder):
            note(name)
            if name == "late":
                await_file("retried")
            return [name, float(data.sum()), (folder / "labels").read_text()]

        @task(retries=1, retry_delay=0)
        def search(ti):
            Path("data").mkdir()
            Path("data/labels").write_text("cats")
            names = ["early", "early", "late"] if ti.try_number == 1 else ["late", "new", "early", "early"]
            children = [fit.submit(name, numpy.ones(100_000), Path("data")) for name in names]
            if ti.try_number == 1:
                wait(children[:2])
                os.kill(os.getpid(), signal.SIGKILL)
            (SCRATCH / "retried").touch()
            return [child.result() for child in children]

        search()
        """,
        before=NOTING,
    )
    assert run.wait() == "success"
    assert run.value("search") == [[name, 100_000, "cats"] for name in ("late", "new", "early", "early")]
    assert ran(tmp_path) == ["early", "early", "late", "new"]


@pytest.mark.slow
def test_parents_that_hold_every_cpu_gpu_and_slot_do_not_starve_their_children(rayflow, start):
    rayflow.call("POST", "/pools", {"name": "parents", "slots": 2})
    run = start(
        """
        @task(num_cpus=1, num_gpus=1, pool="parents")
        def fit(n):
            return os.environ["CUDA_VISIBLE_DEVICES"]

        @task(num_cpus=1, num_gpus=1, pool="parents")
        def search(n):
            (SCRATCH / str(n)).touch()
            await_file(str(1 - n))
            own = fit.submit(n).result()
            assert own == os.environ["CUDA_VISIBLE_DEVICES"]
            (SCRATCH / f"done {n}").touch()
            await_file(f"done {1 - n}")
            # This needs what the other parent holds too.
            both = fit.override(num_cpus=2, num_gpus=2, pool_slots=2).submit(n)
            while not both.done():
                time.sleep(0.05)
            return sorted(both.result().split(","))

        search.expand(n=[0, 1])
        """,
        before=NOTING,
        options="max_active_tasks=2",
    )
    assert run.wait() == "success"
    assert [run.value("search", map_index=index) for index in (0, 1)] == [["0", "1"], ["0", "1"]]


def test_stopping_and_clearing_a_parent_cover_its_descendants(rayflow, start, tmp_path):
    run = start(
        """
        @task
        def leaf(name):
            note(name)
            if name == "endless" and not (SCRATCH / "mended").exists():
                time.sleep(600)

        @task
        def middle():
            leaf.submit("endless").result()

        @task
        def search():
            leaf.submit("quick").result()
            if not (SCRATCH / "mended").exists():
                leaf.submit("once").result()
            middle.submit().result()

        search()
        """,
        before=NOTING,
    )
    eventually(lambda: "endless" in ran(tmp_path))
    rayflow.call("PATCH", f"{run.path}/taskInstances/search", {"new_state": "failed"})
    assert run.wait() == "failed"
    assert run.states()["search.middle[0]"] == run.states()["search.middle.leaf[0]"] == "skipped"
    eventually(lambda: [one["cause"] for one in run.attempts("search.middle.leaf", 0)] == ["stopped"])

    (tmp_path / "mended").touch()
    clear = {"dag_run_id": run.run_id, "task_ids": ["search"], "dry_run": False, "only_failed": False}
    rayflow.call("POST", f"/dags/{run.dag_id}/clearTaskInstances", clear)
    assert run.wait() == "success"
    assert ran(tmp_path) == ["endless", "endless", "once", "quick", "quick"]
    assert run.states() == {
        "search": "success",
        "search.leaf[0]": "success",
        "search.leaf[1]": "removed",
        "search.middle[0]": "success",
        "search.middle.leaf[0]": "success",
    }


@one_executor
@pytest.mark.slow
def test_functions_are_found_in_modules_and_closures_or_travel_by_value(rayflow, start):
    rayflow.write(
        "child_library.py",
        textwrap.dedent("""
        from rayflow import task

        @task(cache=True)
        def double(n):
            return 2 * n
        """),
    )
    run = start(
        """
        def scaled(factor):
            @task
            def scale(n):
                return factor * n
            return scale

        thrice, tenfold = scaled(3), scaled(10)

        @task.bash
        def echo(word):
            return f"echo {word}"

        @task
        def search():
            from child_library import double

            children = [thrice.submit(1), tenfold.partial(n=1).submit(), echo.submit("hello"), double.submit(4)]
            children += [scaled(factor).submit(1) for factor in (5, 6)]
            assert len(list(as_completed(children))) == 6
            return [[child.result() for child in children], double.submit(4).result()]

        search()
        """,
        before=NOTING,
    )
    assert run.wait() == "success", run.instance("search")["error"]
    assert run.value("search") == [[3, 10, "hello", 8, 5, 6], 8]
    assert [one["was_cached"] for one in run.attempts("search.double", 1)] == [True]


@pytest.mark.parametrize("killed_in", [2, 0])
@one_executor
@pytest.mark.slow
def test_a_parent_that_goes_on_from_a_checkpoint_never_gets_an_earlier_rounds_result(start, tmp_path, killed_in):
    run = start(
        f"""
        @task
        def prepare(part):
            note(part)

        @task
        def draw(ti):
            note("draw")
            return ti.map_index

        @task(retries=2, retry_delay=0)
        def search(ti, checkpoint):
            drawn = checkpoint.load() or []
            for child in [prepare.submit(part) for part in "ab"]:
                child.result()
            prepare.submit("c").result()
            for number in range(len(drawn), 4):
                checkpoint.save(drawn := [*drawn, draw.submit().result()])
                if (number, ti.try_number) == ({killed_in}, 1):
                    os.kill(os.getpid(), signal.SIGKILL)
            return drawn

        search()
        """,
        before=NOTING,
    )
    assert run.wait() == "success"
    assert (run.value("search"), ran(tmp_path)) == ([0, 1, 2, 3], [*"abc", *["draw"] * 4])


@one_executor
@pytest.mark.slow
def test_nesting_past_the_limit_and_submitting_outside_a_task_are_refused(start):
    run = start(
        """
        @task
        def deeper(level):
            try:
                return deeper.submit(level + 1).result()
            except ChildTaskError as error:
                return [level, str(error)]

        try:
            deeper.submit(0)
        except RuntimeError as error:
            assert "only in the process of a running task" in str(error)
            deeper(0)
        """
    )
    assert run.wait() == "success"
    level, error = run.value("deeper")
    assert level == 8 and "at most 8 levels deep" in error


@pytest.mark.slow
def test_threads_gangs_and_a_run_that_is_edited_meanwhile(rayflow, start, tmp_path):
    run = start(
        """
        @task
        def square(n):
            note(n)
            await_file("edited")
            return n * n

        @task(num_workers=2)
        def search():
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(3) as threads:
                return list(threads.map(lambda n: square.submit(n).result(), range(6)))

        search()
        """,
        before=NOTING,
    )
    eventually(lambda: ran(tmp_path))
    # The scheduler reads the run again, and so forgets what its parents wait for.
    rayflow.call("PATCH", run.path, {"note": "edited"})
    (tmp_path / "edited").touch()
    assert run.wait() == "success"
    assert (run.value("search"), ran(tmp_path)) == ([0, 1, 4, 9, 16, 25], list("012345"))


@one_executor
@pytest.mark.slow
def test_functions_and_objects_among_the_arguments_count_by_what_they_are(start):
    run = start(
        """
        @task
        def apply(functions, folder):
            return functions["f"](len(list(folder.iterdir())))

        def twice(function):
            return lambda n: function(function(n))

        @task(retries=1, retry_delay=0)
        def search(ti):
            import functools, operator

            Path("data").mkdir()
            Path("data/a").touch()
            found = {}
            for k in (2, 3) if ti.try_number == 1 else (3, 2):
                functions = [lambda n, *, k=k: k * n, functools.partial(operator.mul, k), twice(lambda n, k=k: k + n)]
                found[str(k)] = [apply.submit({"f": one}, Path("data")).result() for one in functions]
            Path("data/a").rename(f"data/{ti.try_number}")
            apply.submit({"f": lambda n, folder=Path("data"): n}, Path("/")).result()
            assert ti.try_number == 2
            return found

        search()
        """
    )
    assert run.wait() == "success"
    assert run.value("search") == {"2": [2, 2, 5], "3": [3, 3, 7]}
    # Only the call whose folder had changed was made twice.
    assert len(run.instances()) == 1 + 6 + 2


@one_executor
def test_a_callback_can_wait_for_another_child_and_the_parent_waits_for_it(start, tmp_path):
    run = start(
        """
        @task
        def step(name):
            await_file("attached")
            return name

        @task
        def search():
            step("forgotten")
            step.submit("a").add_done_callback(lambda first: note(step.submit(first.result() + "b").result()))
            (SCRATCH / "attached").touch()

        search()
        """,
        before=NOTING,
    )
    assert (run.wait(), ran(tmp_path)) == ("success", ["ab"])
    assert "Calling <@task step> inside a task runs nothing" in run.log("search")
