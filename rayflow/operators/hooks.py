"""The hooks for the worker's own machine."""

from collections.abc import Mapping, Sequence

from rayflow.operators.shell.subprocesses import SubprocessResult, folder_for_commands, run_logged
from rayflow.sdk.exceptions import AirflowNotFoundException
from rayflow.sdk.secrets.connections import BaseHook


class SubprocessHook(BaseHook):
    def run_command(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        output_encoding: str = "utf-8",
        cwd: str | None = None,
    ) -> SubprocessResult:
        with folder_for_commands() as folder:
            return run_logged(command, env, cwd or folder, output_encoding)

    def send_sigterm(self) -> None:
        """Do nothing: by the time of an operator's `on_kill`, `run_command` has already stopped the process."""


class FSHook(BaseHook):
    """The folder that a connection has as `path` in its extra."""

    conn_name_attr = "fs_conn_id"

    def __init__(self, fs_conn_id: str = "fs_default") -> None:
        super().__init__()
        try:
            self.basepath: str = self.get_connection(fs_conn_id).extra_dejson.get("path", "")
        except AirflowNotFoundException:
            if fs_conn_id != "fs_default":
                raise
            # What Airflow's default connections have.
            self.basepath = "/"

    def get_path(self) -> str:
        return self.basepath
