"""Operators that call a function in another Python environment. Only the function's own source goes there."""

import ast
import fcntl
import hashlib
import inspect
import json
import os
import re
import shlex
import shutil
import site
import sys
import tempfile
from collections.abc import Container, Iterable, Mapping, Sequence
from datetime import datetime
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rayflow.operators.decorators import DecoratedOperator
from rayflow.operators.python import BranchPythonOperator, PythonOperator
from rayflow.operators.shell.subprocesses import project_path, run_command
from rayflow.sdk.context.task_context import AIRFLOW_2, DATED, Context
from rayflow.sdk.definitions.options import as_list
from rayflow.sdk.exceptions import AirflowException
from rayflow.sdk.parameters import parameters_of
from rayflow.sdk.unsupported import refuse_unsupported

SERIALIZERS = ("pickle", "cloudpickle", "dill")
PORTABLE_CONTEXT = {*DATED, *AIRFLOW_2, "run_id", "params", "templates_dict", "task_instance_key_str", "test_mode"}
# The oldest Pythons that are still in use read this protocol.
PICKLE_PROTOCOL = 4

SCRIPT = """\
from __future__ import annotations
import sys as _sys, {serializer} as _serializer
_sys.path += {paths!r}
virtualenv_string_args = {string_args!r}

{source}

with open(_sys.argv[1], "rb") as _file:
    _given = _serializer.load(_file) if _file.peek(1) else dict(args=(), kwargs=dict())
_result = {name}(*_given["args"], **_given["kwargs"])
if type(_result).__name__ == "coroutine":
    _result = __import__("asyncio").run(_result)
with open(_sys.argv[2], "wb") as _file:
    _serializer.dump(_result, _file, {protocol})
"""


def source_of(function: Any) -> str:
    """Return a function's source, without the decorators that make it a task."""
    source = inspect.getsource(function)
    # Not dedented, which would change the strings in it that span lines.
    is_nested = source[0].isspace()
    tree: Any = ast.parse(f"if True:\n{source}" if is_nested else source).body[0]
    definition = tree.body[0] if is_nested else tree
    definition.decorator_list = [
        decorator
        for decorator in definition.decorator_list
        if not re.match(r"(\w+\.)*(task|setup|teardown)\b", ast.unparse(decorator))
    ]
    return ast.unparse(definition)


def _create_environment(folder: Path, python: str, system_site_packages: bool, *, with_pip: bool) -> None:
    command = [sys.executable, "-m", "virtualenv", "--quiet", "--no-periodic-update", f"--python={python}", str(folder)]
    if not with_pip:
        command.append("--no-seed")
    if system_site_packages:
        command.append("--system-site-packages")
    run_command("Making the virtual environment", command)


def _share_our_packages(folder: Path) -> None:
    """When the worker is itself in a virtual environment, the system's packages are not the ones meant."""
    ours = folder / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    if ours.is_dir():
        lines = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
        (ours / "worker.pth").write_text("".join(lines))


def _install(
    folder: Path, requirements: Sequence[str], options: Sequence[str], index_urls: str | Sequence[str] | None
) -> None:
    if not requirements:
        return
    (folder / "requirements.txt").write_text("\n".join(requirements))
    command = [str(folder / "bin" / "python"), "-m", "pip", "install", "--disable-pip-version-check"]
    if index_urls is not None:
        first, *others = as_list(index_urls) or [None]
        command += [f"--index-url={first}" if first else "--no-index", *(f"--extra-index-url={u}" for u in others)]
    run_command("Installing the requirements", [*command, *options, "--requirement", str(folder / "requirements.txt")])


def prepare_virtualenv(
    venv_directory: str,
    python_bin: str | None,
    system_site_packages: bool,
    requirements: Sequence[str] | None = None,
    requirements_file_path: str | None = None,
    pip_install_options: Sequence[str] | None = None,
    index_urls: Sequence[str] | None = None,
) -> str:
    """Make or update a virtual environment, and return its interpreter. Other files in the folder stay."""
    if requirements is not None and requirements_file_path is not None:
        raise ValueError("prepare_virtualenv takes requirements or requirements_file_path, not both")
    if requirements_file_path:
        requirements = [f"--requirement {shlex.quote(str(Path(requirements_file_path).absolute()))}"]
    folder = Path(venv_directory)
    _create_environment(folder, python_bin or sys.executable, system_site_packages, with_pip=True)
    if system_site_packages:
        _share_our_packages(folder)
    _install(folder, requirements or (), pip_install_options or (), index_urls)
    return str(folder / "bin" / "python")


class _OtherPythonOperator(PythonOperator):
    def __init__(
        self,
        *,
        serializer: str | None = None,
        use_dill: bool = False,
        string_args: Iterable[str] | None = None,
        expect_airflow: bool = True,
        skip_on_exit_code: int | Container[int] | None = None,
        env_vars: Mapping[str, str] | None = None,
        inherit_env: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not inspect.isfunction(self.python_callable) or self.python_callable.__name__ == "<lambda>":
            raise ValueError(f"Task {self.task_id!r} runs in another Python, so it needs a function made with def")
        self.serializer = "dill" if use_dill else serializer or "pickle"
        if self.serializer not in SERIALIZERS:
            raise ValueError(f"Task {self.task_id!r}: serializer must be one of {', '.join(SERIALIZERS)}")
        self.string_args = list(string_args or ())
        self.skip_on_exit_code = skip_on_exit_code
        self.env_vars = env_vars
        self.inherit_env = inherit_env

    def _interpreter(self, scratch: Path) -> str:
        raise NotImplementedError

    def _has_pendulum(self) -> bool:
        raise NotImplementedError

    def determine_kwargs(self, context: Context) -> dict[str, Any]:
        """Return the function's arguments. Of the context, only plain data can leave this process."""
        names, _, takes_all = parameters_of(self.python_callable)
        portable = {}
        for name in PORTABLE_CONTEXT.intersection(context) - {"conf", *names[: len(self.op_args)]}:
            if takes_all or name in names:
                value = context[name]
                is_foreign = isinstance(value, datetime) and not self._has_pendulum()
                portable[name] = datetime.fromisoformat(value.isoformat()) if is_foreign else value
        return portable | dict(self.op_kwargs)

    def get_python_source(self) -> str:
        return source_of(self.python_callable)

    def execute_callable(self) -> Any:
        serializer = import_module(self.serializer)
        with tempfile.TemporaryDirectory(prefix="rayflow-") as folder:
            script, given, result = (Path(folder, name) for name in ("script.py", "arguments", "result"))
            given.write_bytes(serializer.dumps({"args": list(self.op_args), "kwargs": self.op_kwargs}, PICKLE_PROTOCOL))
            text = SCRIPT.format(
                serializer=self.serializer,
                paths=list(self.dag.import_paths),
                string_args=[str(argument) for argument in self.string_args],
                source=self.get_python_source(),
                name=self.python_callable.__name__,
                protocol=PICKLE_PROTOCOL,
            )
            script.write_text(text, encoding="utf-8")
            command = [self._interpreter(Path(folder)), "-Bu", str(script), str(given), str(result)]
            # The worker's own module path would let its packages into the other environment.
            inherited = {name: value for name, value in os.environ.items() if self.inherit_env and name != "PYTHONPATH"}
            env = inherited | project_path() | dict(self.env_vars or {})
            run_command("The function's process", command, env, skip_on_exit_code=self.skip_on_exit_code)
            return serializer.loads(result.read_bytes()) if result.exists() else None


class ExternalPythonOperator(_OtherPythonOperator):
    """Calls the function with an interpreter that is installed already."""

    template_fields: Sequence[str] = (*PythonOperator.template_fields, "python")

    def __init__(self, *, python: str, expect_pendulum: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.python = python
        self.expect_pendulum = expect_pendulum

    def _has_pendulum(self) -> bool:
        return self.expect_pendulum or self.python == sys.executable

    def _interpreter(self, scratch: Path) -> str:
        if found := shutil.which(self.python):
            return found
        raise AirflowException(f"There is no Python interpreter at {self.python!r}")


class PythonVirtualenvOperator(_OtherPythonOperator):
    """Calls the function in a new virtual environment, which is kept only if there is a `venv_cache_path`."""

    template_fields: Sequence[str] = (*PythonOperator.template_fields, "requirements", "index_urls", "venv_cache_path")
    template_ext: Sequence[str] = (".txt",)

    def __init__(
        self,
        *,
        requirements: str | Iterable[str] | None = None,
        python_version: str | float | None = None,
        system_site_packages: bool = True,
        pip_install_options: Sequence[str] | None = None,
        index_urls: str | Sequence[str] | None = None,
        index_urls_from_connection_ids: Any = None,
        venv_cache_path: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        refuse_unsupported(f"Task {self.task_id!r}", {"index_urls_from_connection_ids": index_urls_from_connection_ids})
        self.requirements = as_list(requirements)
        self.python_version = python_version
        self.system_site_packages = system_site_packages
        self.pip_install_options = list(pip_install_options or ())
        self.index_urls = index_urls
        self.venv_cache_path = venv_cache_path

    def _sees_our_packages(self) -> bool:
        ours = ".".join(map(str, sys.version_info[:3])) + "."
        return self.system_site_packages and ours.startswith(f"{self.python_version or 3}.")

    def _has_pendulum(self) -> bool:
        return self._sees_our_packages() or any("pendulum" in line for line in self.requirements)

    def _interpreter(self, scratch: Path) -> str:
        recipe = [self.requirements, self.python_version, self.system_site_packages, self.pip_install_options]
        digest = hashlib.sha256(json.dumps([*recipe, self.index_urls, self.serializer, sys.executable]).encode())
        folder = Path(self.venv_cache_path or scratch, f"venv-{digest.hexdigest()[:16]}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "complete").exists():
                self._build(folder)
                (folder / "complete").touch()
        return str(folder / "bin" / "python")

    def _build(self, folder: Path) -> None:
        requirements = list(self.requirements)
        if self.serializer != "pickle" and not self._sees_our_packages():
            requirements.append(self.serializer)
        shutil.rmtree(folder, ignore_errors=True)
        python = str(self.python_version or sys.executable)
        _create_environment(folder, python, self.system_site_packages, with_pip=bool(requirements))
        if self._sees_our_packages():
            _share_our_packages(folder)
        _install(folder, requirements, self.pip_install_options, self.index_urls)


class BranchPythonVirtualenvOperator(BranchPythonOperator, PythonVirtualenvOperator):
    pass


class BranchExternalPythonOperator(BranchPythonOperator, ExternalPythonOperator):
    pass


class DecoratedVirtualenv(DecoratedOperator, PythonVirtualenvOperator):
    custom_operator_name = "@task.virtualenv"


class DecoratedBranchVirtualenv(DecoratedOperator, BranchPythonVirtualenvOperator):
    custom_operator_name = "@task.branch_virtualenv"


class DecoratedExternalPython(DecoratedOperator, ExternalPythonOperator):
    custom_operator_name = "@task.external_python"


class DecoratedBranchExternalPython(DecoratedOperator, BranchExternalPythonOperator):
    custom_operator_name = "@task.branch_external_python"


def is_venv_installed() -> bool:
    """Return whether virtualenv is there, which Airflow 2 files ask before they use these operators."""
    return find_spec("virtualenv") is not None
