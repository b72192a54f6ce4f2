"""`BashOperator` and `@task.bash`."""

import inspect
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayflow.operators.decorators import DecoratedOperator
from rayflow.operators.hooks import SubprocessHook
from rayflow.operators.shell.injection import JINJA_TAG, constants_of, find_authored, refuse_injection
from rayflow.operators.shell.subprocesses import folder_for_commands, project_path, run_command
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.context.task_context import Context, context_to_airflow_vars, get_current_context
from rayflow.sdk.context.trigger_input import TriggerText
from rayflow.sdk.definitions.templating import Renderer, as_template, has_markers, strings_in
from rayflow.sdk.definitions.xcom_arg import literal
from rayflow.sdk.exceptions import AirflowException
from rayflow.sdk.runtime import running
from rayflow.storage.spills import unspilled

if TYPE_CHECKING:
    from jinja2 import Environment

# Linux takes at most 128 KiB in one argument, and a character may be four bytes.
LONGEST_INLINE_COMMAND = 30_000


class BashOperator(BaseOperator):
    """Runs a command or a script. Its value is the last line of the output, and exit code 99 skips it."""

    template_fields: Sequence[str] = ("bash_command", "env", "cwd")
    template_ext: Sequence[str] = (".sh", ".bash")
    ui_color = "#f0ede4"
    runs_shell = True
    # The command as it was rendered: pieces, each with whether the author wrote it.
    _command_pieces: Sequence[tuple[str, bool]] = ()
    _trigger_texts: Sequence[TriggerText] = ()
    _is_script = False

    def __init__(
        self,
        *,
        bash_command: Any,
        env: Mapping[str, str] | None = None,
        append_env: bool = False,
        output_encoding: str = "utf-8",
        skip_on_exit_code: int | Container[int] | None = 99,
        cwd: str | None = None,
        output_processor: Callable[[str], Any] | None = None,
        allow_shell_from_trigger: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.bash_command = bash_command
        self.env = env
        self.append_env = append_env
        self.output_encoding = output_encoding
        self.skip_on_exit_code = skip_on_exit_code
        self.cwd = cwd
        self.output_processor = output_processor
        self.allow_shell_from_trigger = allow_shell_from_trigger

    @cached_property
    def subprocess_hook(self) -> SubprocessHook:
        """For subclasses that run the command themselves."""
        return SubprocessHook()

    def render_template_fields(self, context: Mapping[str, Any], jinja_env: "Environment | None" = None) -> None:
        # The command goes first, so that what only `env` reads of the conf is not held against it.
        if self.bash_command is not None and "bash_command" in self.template_fields:
            self.bash_command = literal(self._render_command(self.bash_command, context))
        elif self.bash_command is not None:
            self._command_pieces = [(str(self.bash_command), True)]
        super().render_template_fields(context, jinja_env)

    def _render_command(self, command: Any, context: Mapping[str, Any]) -> str:
        endings = self._script_endings()
        renderer = Renderer(self, context, template_ext=endings)
        self._is_script = isinstance(command, str) and command.endswith(endings)
        self._command_pieces = renderer.render_command(command)
        self._trigger_texts = list(get_current_context().dag_run.trigger_input.texts()) if running else []
        return "".join(piece for piece, _ in self._command_pieces)

    def _script_endings(self) -> tuple[str, ...]:
        return tuple(self.template_ext)

    def get_env(self, context: Context) -> dict[str, str]:
        inherited = os.environ if self.env is None or self.append_env else project_path()
        own = {name: str(value) for name, value in (self.env or {}).items()}
        of_task = context_to_airflow_vars(context, in_env_var_format=True) if "ti" in context else {}
        return {**inherited, **own, **of_task}

    def execute(self, context: Context) -> Any:
        self._check_command()
        return self._run_bash(context)

    def _check_command(self) -> None:
        if not self.allow_shell_from_trigger and running:
            self._refuse_injection(get_current_context())

    def _refuse_injection(self, context: Context) -> None:
        if self.bash_command != "".join(piece for piece, _ in self._command_pieces):
            # A subclass, or the task that made this operator, has built the command itself.
            makers = (type(self).execute, type(self).pre_execute, getattr(context.ti.task, "python_callable", None))
            written = [text for maker in makers for text in constants_of(maker)]
            self._refuse_built(context, [*written, *(piece for piece, by_author in self._command_pieces if by_author)])
        elif self._trigger_texts:
            by_author = [is_written for piece, is_written in self._command_pieces for _ in piece]
            refuse_injection(self.bash_command, by_author, self._trigger_texts)

    def _refuse_built(self, context: Context, constants: Iterable[str]) -> None:
        if texts := list(context.dag_run.trigger_input.texts()):
            refuse_injection(self.bash_command, find_authored(self.bash_command, constants, texts), texts)

    def _run_bash(self, context: Context) -> Any:
        if self.cwd is not None and not Path(self.cwd).is_dir():
            raise AirflowException(f"The working folder {str(self.cwd)!r} does not exist, or is not a folder")
        self.log.info("Running: %s", self.bash_command)
        with ExitStack() as stack:
            arguments = ["-c", self.bash_command]
            if self._is_script or len(self.bash_command) > LONGEST_INLINE_COMMAND:
                script = stack.enter_context(tempfile.NamedTemporaryFile("w", suffix=".sh", encoding="utf-8"))
                script.write(self.bash_command)
                script.flush()
                arguments = [script.name]
            last_line = run_command(
                "The Bash command",
                [shutil.which("bash") or "bash", *arguments],
                self.get_env(context),
                self.cwd or stack.enter_context(folder_for_commands()),
                self.output_encoding,
                self.skip_on_exit_code,
            )
        return self.output_processor(last_line) if self.output_processor else last_line


class DecoratedBash(DecoratedOperator, BashOperator):
    """Runs the command that a function returns, which may itself be a template or the name of a script."""

    custom_operator_name = "@task.bash"
    template_fields = ("op_args", "op_kwargs", "bash_command", "env", "cwd")
    # An argument that names a script is for the function to use, not a template to load.
    template_ext = ()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(bash_command=None, **kwargs)

    def execute(self, context: Context) -> Any:
        arguments = [self.op_args, self.op_kwargs]
        command = super().execute(context)
        if not (isinstance(command, str) and command.strip()):
            raise TypeError(f"A @task.bash function must return the command to run, not {command!r:.80}")
        written = list(constants_of(inspect.unwrap(self.python_callable)))
        self.bash_command = self._render_command(self._shield(command, written, arguments, context), context)
        context.report_rendered({"bash_command": self.bash_command})
        if not self.allow_shell_from_trigger:
            from_script = [piece for piece, by_author in self._command_pieces if by_author and self._is_script]
            self._refuse_built(context, [*written, *from_script])
        return self._run_bash(context)

    def _script_endings(self) -> tuple[str, ...]:
        return tuple(BashOperator.template_ext)

    @staticmethod
    def _shield(command: str, written: list[str], arguments: list[Any], context: Context) -> str:
        """Escape all but the author's own tags, if data that looks like a template may be in the command."""
        run = context.dag_run
        pulled = [unspilled(run.runtime.storage, text) for texts in context.ti.pulled for text in texts.values()]
        given = [*strings_in([arguments, json.loads(run.conf_text)]), run.run_id]
        given += filter(None, (one.text for one in run.trigger_input.texts()))
        if not (any("{" in text for text in given) or any(map(has_markers, pulled))):
            return command
        own_tags = {tag for text in written for tag in JINJA_TAG.findall(text)}
        own_tags -= {tag for text in (*given, *pulled) for tag in JINJA_TAG.findall(text)}
        tags = "".join(f"({re.escape(tag)})|" for tag in own_tags)
        return re.sub(tags + r"\{", lambda match: match[0] if match.lastindex else as_template("{"), command)
