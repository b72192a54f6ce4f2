"""Breaks trainings off under `dag.test()`, and prints what their retries did. It is a program, so that pytest's own
process imports no PyTorch.
"""

import contextlib
import json
import sys
import tempfile
from datetime import timedelta

from rayflow import DAG, task
from rayflow.inprocess.sandbox import Sandbox
from tests.integrations.trainings import with_lightning, with_transformers

BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch"}
# By name: the callback's options, the trainer's, and the step at which it fails or, if negative, its node drains.
CASES = {
    "lightning": {
        "after an epoch": ({}, {}, 6),
        "in the first epoch": ({"every_n_steps": 1}, {}, 2),
        "own generator": ({"every_n_steps": 3}, {"loader": {"has_generator": True}}, 7),
        "loader with workers": ({"every_n_steps": 3}, {"loader": {"num_workers": 1}}, 7),
        "accumulating": ({"every_n_steps": 1}, {"accumulate_grad_batches": 2, "val_check_interval": 2}, 3),
        "by steps": ({"every_n_steps": 5}, {"max_steps": 11, "max_epochs": -1}, 7),
        "by steps, after an epoch": ({}, {"max_steps": 11, "max_epochs": -1}, 5),
        "draining": ({}, {"package": "pytorch_lightning", "logger": False}, -5),
        "after stopping early": ({}, {"patience": 1}, "end"),
    },
    "transformers": {
        "its own saves": ({}, {"save_steps": 5}, 6),
        "after an epoch": ({"every_n_steps": 4}, {"eval_strategy": "epoch"}, 6),
        "best and early": ({}, BEST | BY_EPOCH | {"patience": 2, "num_train_epochs": 9}, 9),
        "draining": ({}, {"save_strategy": "no", "gradient_accumulation_steps": 2}, -2),
    },
}


def attempts_of(body):
    """Return what a task with a retry returns. Each attempt has a new working folder, as on a worker."""

    @task(retries=1, retry_delay=timedelta(0))
    def fit(ti):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            return body(is_first=ti.id == 1)

    with DAG("training") as dag:
        fit()
    return dag.test().get_task_instance("fit").xcom_pull("fit")


def broken_off(train, options, settings, stop):
    retried = []

    def body(is_first):
        def on_step(step):
            if not is_first:
                retried.append(step)
            elif step == stop:
                raise RuntimeError("broken off")
            Sandbox.is_draining = lambda _: is_first and -step == stop

        result = train(options, on_step, **settings)
        assert not is_first
        return result

    result = attempts_of(body)
    return {"is_same": result == train(None, lambda _: None, **settings), "first_retried": min(retried, default=None)}


def two_folds(second_rate):
    """Each fold has to end with its own weights, and a retry may give the second another rate."""
    retried = []

    def body(is_first):
        def on_step(step):
            assert not (is_first and step == 9)
            retried.extend([] if is_first else [step])

        first = with_lightning({"prefix": "a/"}, lambda _: None, lr=0.01)
        return [first, with_lightning({"prefix": "b/"}, on_step, lr=0.02 if is_first else second_rate)]

    expected = [with_lightning({}, lambda _: None, lr=rate) for rate in (0.01, second_rate)]
    return {"is_same": attempts_of(body) == expected, "first_retried": min(retried, default=None)}


if __name__ == "__main__":
    library = sys.argv[1]
    train = {"lightning": with_lightning, "transformers": with_transformers}[library]
    found = {name: broken_off(train, *case) for name, case in CASES[library].items()}
    if library == "lightning":
        found |= {"two folds": two_folds(0.02), "another rate": two_folds(0.03)}
    print(json.dumps(found))
