"""The parts of `DAG` that need layers above the SDK. `rayflow/__init__.py`, which is above them all, sets them."""

from collections.abc import Callable
from typing import Any

# `dag.task`, which needs the operators.
task_decorator: Callable[[Any], Any]
# `dag.test()`, which needs a scheduler.
run_test: Callable[..., Any]
# Gives the module of runs as tasks see them, for `dag.get_last_dagrun()` and its kin.
history: Callable[[], Any]
