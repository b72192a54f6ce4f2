"""Airflow DAGs that people and assets start."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from releases import DAG, Alias, Asset, EmptyOperator, task, task_group

START = datetime(2024, 1, 1, tzinfo=UTC)
orders, refunds = Asset("s3://lake/orders"), Asset("s3://lake/refunds")


@dataclass
class Point:
    x: int
    y: int


VALUES = {
    "plain": {"text": 'é\t"\\\n', "numbers": [1, 2.5, 2**62], "nothing": None},
    "tuple": (1, ("a", 2)),
    "set": {3},
    "moment": START,
    "day": date(2024, 2, 29),
    "span": timedelta(days=1, seconds=1.5),
    "decimal": Decimal("1.10"),
    "lookalike": {"__rayflow__": "pickle", "value": "AAAA"},
    "login": {"user": "ann", "password": "hunter2-in-a-value"},
}

with DAG("shapes", schedule=None, start_date=START):

    @task(outlets=[orders, Alias("latest")] if Alias else [orders])
    def produce(ti=None, outlet_events=None):
        for key, value in VALUES.items():
            ti.xcom_push(key, value)
        ti.xcom_push("point", Point(1, 2))
        if Alias:
            outlet_events[orders].extra = {"rows": 7}
            outlet_events[Alias("latest")].add(Asset("s3://lake/today"))
        return [1, 2]

    @task_group
    def each(number):
        @task
        def double(number):
            return 2 * number

        return double(number)

    @task(retries=1, retry_delay=timedelta(0))
    def total(doubled, ti=None):
        print("this is try", ti.try_number)
        if ti.try_number == 1:
            raise RuntimeError("the first try fails")
        return sum(doubled)

    @task.branch
    def choose():
        return "taken"

    total(each.expand(number=produce())) >> choose() >> [EmptyOperator(task_id=name) for name in ("taken", "left")]

with DAG("reader", schedule=None, start_date=START):

    @task
    def compare(ti=None):
        """Return the keys of the values that do not come back as they were pushed."""
        wanted, run_id = VALUES | {"point": Point(1, 2)}, "by_hand"
        found = {key: ti.xcom_pull("produce", key=key, dag_id="shapes", run_id=run_id) for key in wanted}
        return {key: repr(found[key]) for key in wanted if found[key] != wanted[key]}

    compare()

with DAG("on_orders", schedule=[orders], start_date=START):
    EmptyOperator(task_id="only")

with DAG("on_both", schedule=[orders, refunds], start_date=START):
    EmptyOperator(task_id="only")

with DAG("stuck", schedule=None, start_date=START):
    EmptyOperator(task_id="only")
