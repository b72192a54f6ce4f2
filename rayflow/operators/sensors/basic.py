"""Sensors for a function, a command and a file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rayflow.operators.bash import BashOperator
from rayflow.operators.decorators import DecoratedOperator
from rayflow.operators.hooks import FSHook, SubprocessHook
from rayflow.operators.python import PythonOperator
from rayflow.operators.triggers import FileTrigger, has_file
from rayflow.sdk.bases.sensor import BaseSensorOperator, PokeReturnValue, deferrable_or_default
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.exceptions import AirflowFailException


class PythonSensor(BaseSensorOperator, PythonOperator):
    """Waits until a function returns something true, or a `PokeReturnValue` that is done."""

    def __init__(self, *, python_callable: Callable[..., Any], **kwargs: Any) -> None:
        super().__init__(python_callable=python_callable, **kwargs)

    def poke(self, context: Context) -> PokeReturnValue:
        result = PythonOperator.execute(self, context)
        return result if isinstance(result, PokeReturnValue) else PokeReturnValue(bool(result))


class DecoratedSensor(PythonSensor, DecoratedOperator):
    custom_operator_name = "@task.sensor"


class BashSensor(BaseSensorOperator, BashOperator):
    """Waits until a command exits with 0. With `retry_exit_code`, any other code but that one fails the task."""

    template_fields: Sequence[str] = ("bash_command", "env")
    template_ext: Sequence[str] = ()

    def __init__(self, *, retry_exit_code: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.retry_exit_code = retry_exit_code

    def poke(self, context: Context) -> bool:
        self._check_command()
        command = ["bash", "-c", self.bash_command]
        code, _ = SubprocessHook().run_command(command, self.get_env(context), self.output_encoding, self.cwd)
        if code and self.retry_exit_code not in (None, code):
            raise AirflowFailException(f"The command exited with code {code}, and only {self.retry_exit_code} waits")
        return code == 0


class FileSensor(BaseSensorOperator):
    """Waits until a pattern matches a file, or a folder with a file in it, under the path of a connection."""

    template_fields: Sequence[str] = ("filepath", "fs_conn_id")
    ui_color = "#91818a"

    def __init__(
        self,
        *,
        filepath: str,
        fs_conn_id: str = "fs_default",
        recursive: bool = False,
        deferrable: bool | None = None,
        start_from_trigger: bool = False,
        trigger_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filepath, self.fs_conn_id, self.recursive = filepath, fs_conn_id, recursive
        self.deferrable, self.start_from_trigger = deferrable_or_default(deferrable), start_from_trigger

    @property
    def path(self) -> str:
        return str(Path(FSHook(self.fs_conn_id).get_path(), self.filepath))

    def poke(self, context: Context) -> bool:
        self.log.info("Looking for %s", path := self.path)
        return has_file(path, self.recursive)

    def execute(self, context: Context) -> Any:
        if not self.deferrable:
            return super().execute(context)
        if not self._poke_once(context):
            trigger = FileTrigger(str(Path(self.path).absolute()), self.recursive, self.poke_interval)
            self.defer(trigger=trigger, method_name="execute_complete")
        return None

    def execute_complete(self, context: Context, event: Any = None) -> None:
        self.log.info("Found %s", self.filepath)
