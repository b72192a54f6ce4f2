"""What mapped tasks, `.map`, `.zip` and `.concat` go over."""

import json

from tests.sdk.harness import states, value


def test_in_a_mapped_group_they_go_over_the_value_of_the_same_index(bundle):
    finished = bundle.test("""
        @task
        def sizes(n):
            return [n, n * 10]
        @task
        def show(*lists):
            return [list(one) for one in lists]
        shared = sizes.override(task_id="shared")(5)
        @task_group
        def each(n):
            own = sizes(n)
            show(own.map(str), own.zip(shared), own.concat(shared))
        each.expand(n=[2, 3])
    """)
    assert value(finished, "each.show") == [
        [["2", "20"], [(2, 5), (20, 50)], [2, 20, 5, 50]],
        [["3", "30"], [(3, 5), (30, 50)], [3, 30, 5, 50]],
    ]


def test_a_skipped_source_has_no_items_and_one_that_returned_nothing_is_an_error(bundle):
    finished = bundle.test("""
        @task
        def skipped():
            raise AirflowSkipException
        @task(trigger_rule="none_failed")
        def load(item):
            return item
        none, found, silent = skipped(), task(lambda: ["b"], task_id="found")(), task(lambda: None, task_id="silent")()
        load.expand(item=none.concat(found))
        load.override(task_id="padded").expand(item=none.zip(found, fillvalue=0))
        load.override(task_id="whole")(none.map(str).concat(found))
        load.override(task_id="wrong")(silent.concat(found))
    """)
    assert [value(finished, name) for name in ("load", "padded", "whole")] == [["b"], [(0, "b")], ["b"]]
    assert states(finished)["wrong"] == "failed"


def test_a_key_that_holds_a_secret_still_finds_its_value(bundle):
    finished = bundle.test("""
        @task
        def count(ti):
            mask_secret("dev_db")
            ti.xcom_push("dev_db_rows", 7)
        count() >> task(lambda ti: ti.xcom_pull("count", key="dev_db_rows"), task_id="read")()
    """)
    assert value(finished, "read") == 7


def test_items_that_share_an_object_are_stored_apart_so_that_each_instance_loads_its_own(bundle):
    run = bundle.run("""
        shared = bytearray(10**5)
        items = task(lambda: [{"lr": lr, "data": shared} for lr in (1, 2)], task_id="items")()
        task(lambda item: item["lr"], task_id="fit").expand(item=items)
    """)
    stored = json.loads(run.runtime.values["items", "return_value"][-1])
    assert ([item["lr"] for item in stored], run["fit"]) == ([1, 2], [1, 2])
