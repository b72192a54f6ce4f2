"""A DAG file that the released code runs up to its waits, and the present code runs to its end."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy

from rayflow import (
    DAG,
    ApprovalOperator,
    Asset,
    AssetAlias,
    Connection,
    ExternalTaskSensor,
    Param,
    RetryDecision,
    TriggerRule,
    Variable,
    request_input,
    task,
)
from rayflow.timetables import CronTriggerTimetable, DataInterval

MOMENT = datetime(2024, 1, 1, tzinfo=UTC)


@dataclass
class Point:
    x: int


def objects():
    return {
        "asset": Asset("orders", uri="s3://lake/orders"),
        "alias": AssetAlias("latest"),
        "decision": RetryDecision.retry(timedelta(seconds=5)),
        "rule": TriggerRule.ALL_DONE,
        "interval": DataInterval.exact(MOMENT),
        "timetable": CronTriggerTimetable("0 3 * * *", timezone="UTC"),
        "point": Point(1),
    }


def as_tensor(array):
    try:
        import torch
    except ImportError:
        return array
    return torch.from_numpy(array)


with DAG("gate"):
    task(lambda: None, task_id="open")()

with DAG("stored", schedule=CronTriggerTimetable("0 0 29 2 *", timezone="UTC"), start_date=datetime(2090, 1, 1)):

    @task
    def small():
        print("A line from before the upgrade")
        return objects() | {"param": Param(3, type="integer")}

    @task
    def big():
        return {"asset": Asset("big"), "array": as_tensor(numpy.arange(100_000))}

    @task
    def long_text():
        print(*(f"line {number:0100}" for number in range(2000)), sep="\n")
        return ["x" * 1000] * 2000

    @task(cache=True)
    def cached():
        return Asset("cached")

    # It runs again from its start once it has an answer.
    @task
    def resumes(checkpoint):
        if (saved := checkpoint.load()) is None:
            checkpoint.save({"step": 7, "asset": Asset("saved")})
            saved = {"step": 0, "asset": Asset("unsaved")}
        request_input(subject="Go on?", options=["yes"])
        return [saved["step"], saved["asset"].name]

    @task
    def reads(small, big, long_text, cached):
        param = small.pop("param")
        assert small == objects(), small
        assert (param.value, param.schema) == (3, {"type": "integer"})
        assert big["asset"] == Asset("big") and int(big["array"].sum()) == 4_999_950_000
        assert type(big["array"]) is type(as_tensor(numpy.arange(1)))
        assert long_text == ["x" * 1000] * 2000 and cached == Asset("cached")
        assert (Variable.get("api_secret"), Connection.get("db").password) == ("variable-secret", "connection-secret")
        return "all read"

    waits = [
        ExternalTaskSensor(task_id="deferred", external_dag_id="gate", deferrable=True, poke_interval=0.2),
        ApprovalOperator(task_id="approval", subject="Ship?"),
    ]
    waits >> reads(small(), big(), long_text(), cached())
    resumes()
