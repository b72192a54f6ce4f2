"""The arguments that every operator takes, for editors, type checkers and whoever reads a signature."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict

from rayflow.sdk.definitions.options import RENAMED, Callbacks, Hook, PriorityWeightStrategy, TaskOptions

Span = timedelta | float | None
Size = int | str | None


class TaskArguments(TypedDict, total=False):
    dag: Any
    task_group: Any
    default_args: Mapping[str, Any] | None
    params: Mapping[str, Any] | None
    owner: str
    email: str | Sequence[str] | None
    email_on_retry: bool
    email_on_failure: bool
    retries: int | None
    retry_delay: Span
    retry_exponential_backoff: float
    max_retry_delay: Span
    retry_policy: Any
    execution_timeout: Span
    start_date: datetime | None
    end_date: datetime | None
    depends_on_past: bool
    ignore_first_depends_on_past: bool
    wait_for_past_depends_before_skipping: bool
    wait_for_downstream: bool
    trigger_rule: str
    priority_weight: int
    weight_rule: str | PriorityWeightStrategy
    queue: str
    pool: str | None
    pool_slots: int
    max_active_tis_per_dag: int | None
    max_active_tis_per_dagrun: int | None
    executor: str | None
    executor_config: Mapping[str, Any] | None
    resources: Mapping[str, float] | None
    run_as_user: str | None
    sla: timedelta | None
    on_execute_callback: Callbacks
    on_success_callback: Callbacks
    on_failure_callback: Callbacks
    on_retry_callback: Callbacks
    on_skipped_callback: Callbacks
    pre_execute: Hook | None
    post_execute: Hook | None
    do_xcom_push: bool
    multiple_outputs: bool | None
    map_index_template: str | None
    render_template_as_native_obj: bool | None
    inlets: Any
    outlets: Any
    task_display_name: str | None
    doc: str | None
    doc_md: str | None
    doc_json: str | None
    doc_yaml: str | None
    doc_rst: str | None
    logger_name: str | None
    allow_nested_operators: bool

    # Rayflow's own.
    num_cpus: float | None
    num_gpus: float | None
    gpu_memory: Size
    memory: Size
    accelerator_type: str | Sequence[str] | None
    label_selector: Mapping[str, str] | None
    runtime_env: Mapping[str, Any] | None
    isolated: bool | None
    lend: Literal["nothing", "cpus", "all"] | None
    num_workers: int | None
    placement_strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"] | None
    max_memory: Size
    max_reruns: int | None
    queue_timeout: Span
    progress_timeout: Span
    cache: bool | None
    cache_version: object
    keep_checkpoints: int | None
    preemptible: bool | None


KEYWORD = inspect.Parameter.KEYWORD_ONLY
COMMON_PARAMETERS = [
    inspect.Parameter(name, KEYWORD, default=getattr(TaskOptions, name, None), annotation=kind)
    for name, kind in TaskArguments.__annotations__.items()
]


def show_parameters(function: Callable[..., Any], further: Iterable[inspect.Parameter]) -> None:
    """Put into a function's signature the arguments that it takes through `**`, with their older names.

    Factories pass on only what they find there, and drop the rest without a word.
    """
    signature = inspect.signature(function)
    own = signature.parameters.values()
    shown = {one.name: one for one in own if one.kind is not one.VAR_KEYWORD}
    for one in further:
        shown.setdefault(one.name, one.replace(kind=KEYWORD))
    for old, new in RENAMED.items():
        if new in shown and old != "xcom_push":  # That one was gone by Airflow 2.
            shown.setdefault(old, inspect.Parameter(old, KEYWORD, default=None))
    rest = [one for one in own if one.kind is one.VAR_KEYWORD]
    vars(function)["__signature__"] = signature.replace(parameters=[*shown.values(), *rest])
