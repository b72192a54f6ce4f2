"""Putting the DAGs of a file under the installation's policies, and noting who listens to their runs."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from rayflow.bundles.loading.importer import module_name_of
from rayflow.model.dag_spec import LOCAL_SETTINGS, Extensions
from rayflow.sdk.context.plugins import PLUGINS, POLICIES, installed_targets, load_plugins
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.exceptions import AirflowClusterPolicySkipDag, AirflowClusterPolicyViolation
from rayflow.sdk.unsupported import warn_of_no_effect


class Scope(Protocol):
    """What is needed here of a `CodeScope`."""

    root: Path

    def importing(self, file: Path) -> AbstractContextManager[Any]: ...

    def plugin_files(self) -> tuple[str, ...]: ...


@dataclass
class Admitted:
    """The DAGs of a file that the policies let through, and why they refuse others."""

    dags: dict[str, DAG] = field(default_factory=dict)
    violations: list[str] = field(default_factory=list)


def admit(scope: Scope, file: str, dags: dict[str, DAG]) -> Admitted:
    """Apply the policies to the DAGs that a file has just made. As in Airflow, a violation refuses only its DAG."""
    if not dags:
        return Admitted()
    admitted = Admitted()
    with scope.importing(scope.root / file):
        extensions = _find_extensions(scope)
        for dag_id, dag in dags.items():
            try:
                apply_extensions(dag, extensions)
            except AirflowClusterPolicySkipDag as reason:
                warn_of_no_effect(f"The DAG {dag_id!r}", f"a cluster policy skips it. {reason}".strip())
            except AirflowClusterPolicyViolation as error:
                admitted.violations.append(f"{type(error).__name__}: The DAG {dag_id!r} in {file} is refused: {error}")
            else:
                admitted.dags[dag_id] = dag
    return admitted


def apply_extensions(dag: DAG, extensions: Extensions) -> None:
    if extensions != dag._extensions:
        dag._extensions = extensions
    if extensions.policies:
        from rayflow.sdk.extensions.policies import Policies  # Few installations have any.

        Policies(extensions.policies).apply_to_dag(dag)


def policy_sources() -> tuple[str, ...]:
    sources = installed_targets()[POLICIES]
    if LOCAL_SETTINGS in sys.modules:
        from rayflow.sdk.extensions.policies import HOOKS, local_function

        if any(map(local_function, HOOKS)):
            return (LOCAL_SETTINGS, *sources)
    return sources


def plugin_targets(scope: Scope) -> Iterator[str]:
    """Yield the modules of the bundle's plugins, and then what packages' entry points name."""
    for file in scope.plugin_files():
        # Under its own name if that leads to it, so that code which imports it gets the same module.
        name = file.removeprefix("plugins/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        yield name if " " not in name and _source_of(name) == scope.root / file else module_name_of(file)
    yield from installed_targets()[PLUGINS]


def _source_of(module: str) -> Path | None:
    with suppress(Exception):  # Its packages are imported, and may raise anything.
        return Path(origin) if (spec := find_spec(module)) and (origin := spec.origin) else None
    return None


def _mentions_listeners(target: str) -> bool:
    source = _source_of(target.partition(" ")[0])
    return source is not None and source.is_file() and b"listeners" in source.read_bytes()


def _find_extensions(scope: Scope) -> Extensions:
    plugins, hooks = [], set[str]()
    for target in plugin_targets(scope):
        # Most providers' plugins are pages, and take seconds to import.
        if target.startswith("airflow.providers.") and not _mentions_listeners(target):
            continue
        if found := _hooks_in(target):
            plugins.append(target)
            hooks.update(found)
    return Extensions(policy_sources(), tuple(plugins), tuple(sorted(hooks)))


def _hooks_in(target: str) -> set[str]:
    from rayflow.sdk.extensions.listeners import HOOKS, hooks_of, manager_of

    try:
        listeners = [listener for plugin in load_plugins(target) for listener in plugin.listeners]
        return {hook for listener in listeners for hook in hooks_of(manager_of(listener)) if hook in HOOKS}
    except (Exception, SystemExit):
        # As in Airflow, it stops no DAG. If it has listeners, each attempt tries it again and logs what is wrong.
        return set(HOOKS) if _mentions_listeners(target) else set()
