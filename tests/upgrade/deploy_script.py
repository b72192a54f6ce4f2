"""A script that deploys its DAG, which so travels as a pickle with the script's own functions and classes in it."""

import sys
from datetime import datetime, timedelta

import rayflow
from rayflow import (
    DAG,
    ApprovalOperator,
    Asset,
    BaseOperator,
    BashOperator,
    Callback,
    Client,
    DeadlineAlert,
    DeadlineReference,
    ExceptionRetryPolicy,
    Label,
    Param,
    RetryRule,
    WaitSensor,
    actor,
    get_current_context,
    literal,
    task,
    task_group,
)
from rayflow.timetables import CronTriggerTimetable


class Scale(BaseOperator):
    def __init__(self, number, factor, **kwargs):
        super().__init__(**kwargs)
        self.number, self.factor = number, factor

    def execute(self, context):
        return self.number * self.factor


@actor(idle_timeout=1)
class Model:
    def predict(self, text):
        return text.upper()


@task(retry_policy=ExceptionRetryPolicy([RetryRule(ValueError)]), outlets=[Asset("numbers")])
def numbers():
    return [1, 2]


@task.run_if(lambda context: context["params"]["size"] == 3)
@task(num_cpus=0.5, keep_checkpoints=1)
def policy():
    checkpoint = get_current_context()["checkpoint"]
    checkpoint.save(1)
    return [rayflow.get_current_context()["task"].task_id, checkpoint._keep]


@task_group
def pairs(pair):
    task(lambda pair: sum(pair), task_id="add")(pair)


with DAG(
    "deployed",
    schedule=CronTriggerTimetable("0 0 29 2 *", timezone="UTC"),
    start_date=datetime(2090, 1, 1),
    params={"size": Param(3, type="integer")},
    default_args={"factor": 10},
    deadline=DeadlineAlert(DeadlineReference.DAGRUN_QUEUED_AT, timedelta(days=1), Callback(print)),
) as dag:
    given = numbers()
    scaled = Scale.partial(task_id="scale").expand(number=given)
    group = pairs.expand(pair=given.zip(given.map(lambda number: -2 * number)))
    echo = BashOperator(task_id="echo", bash_command="echo {{ params.size }}", env={"A": literal("{{")})
    pause = WaitSensor(task_id="pause", time_to_wait=timedelta(seconds=0.5), deferrable=True)
    ApprovalOperator(task_id="approval", subject="Ship?") >> Label("approved") >> echo
    echo >> [scaled, group, pause, policy(), Model().predict("a")]

if __name__ == "__main__":
    Client(sys.argv[1], password=sys.argv[2]).deploy(dag)
