"""The parts of `DAG` that need layers above the SDK. `rayflow/__init__.py`, which is above them all, sets both."""

from collections.abc import Callable
from typing import Any

# `dag.task`, which needs the operators.
task_decorator: Callable[[Any], Any]
# `dag.test()`, which needs a scheduler.
run_test: Callable[..., Any]
