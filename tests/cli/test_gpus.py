from datetime import UTC, datetime

from tests.cli.running import as_json
from tests.server.history import add_try


def test_usage_totals_the_part_of_each_attempt_that_is_in_the_span(site, rayflow):
    if not site.dag("costly"):
        site.add_dag("costly", body="[EmptyOperator(task_id=name, owner=name) for name in ('ann', 'bo')]")
        run = site.trigger("costly")
        for task, gpus, load in (("ann", 2, 0.25), ("bo", 0.5, 1)):
            span = {"start_date": datetime(2020, 1, 1, 22, tzinfo=UTC), "end_date": datetime(2020, 1, 2, 4, tzinfo=UTC)}
            add_try(site, run, task, "success", gpus=gpus, gpu_utilization=load, **span)

    def hours(by, end="2020-02-01"):
        totals = as_json(rayflow("usage", "--by", by, "-s", "2020-01-01", "-e", end, "-o", "json"))
        return [(total["name"], total["gpu_hours"]) for total in totals]

    assert hours("owner") == [("ann", 12), ("bo", 3)]
    assert hours("day") == [("2020-01-01", 5), ("2020-01-02", 10)]
    assert hours("pool", end="2020-01-01T23:00") == [("default_pool", 2.5)]
    row = rayflow("usage", "-s", "2020-01-01").stdout.splitlines()[1]
    assert row.split() == ["costly", "15.00", "2", "40%", "9.00"]


def test_pool_of_gpus_counts_them_as_its_slots(site, rayflow):
    if not site.dag("team"):
        site.add_dag("team", body="EmptyOperator(task_id='train', pool='vision', num_gpus=2, num_workers=3)")
        add_try(site, site.trigger("team"), "train", "running")
    for flag, occupied in (("--gpus", 6), ("--no-gpus", 1)):
        (pool,) = as_json(rayflow("pools", "set", "vision", "8", flag, "-o", "json"))
        assert (pool["occupied_slots"], pool["open_slots"]) == (occupied, 8 - occupied)
