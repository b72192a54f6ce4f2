"""Airflow's handles on the `with` blocks that are open as a file loads."""

from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.definitions.task_group import TaskGroup


class DagContext:
    @staticmethod
    def get_current() -> DAG | None:
        return definition_context.current_dag()

    @staticmethod
    def push(dag: DAG) -> None:
        dag.__enter__()

    @staticmethod
    def pop() -> DAG | None:
        if dag := definition_context.current_dag():
            dag.__exit__()
        return dag

    get_current_dag, push_context_managed_dag, pop_context_managed_dag = get_current, push, pop


class TaskGroupContext:
    @staticmethod
    def get_current(dag: DAG | None = None) -> TaskGroup | None:
        """Return the innermost open group, or else the root group of the DAG."""
        dag = dag or definition_context.current_dag()
        return definition_context.current_group(dag) if dag else None

    @staticmethod
    def push(task_group: TaskGroup) -> None:
        task_group.__enter__()

    @staticmethod
    def pop() -> TaskGroup | None:
        groups = definition_context.groups
        # A root group stands for its DAG's block.
        return groups.pop() if groups and not groups[-1].is_root else None

    get_current_task_group, push_context_managed_task_group, pop_context_managed_task_group = get_current, push, pop
