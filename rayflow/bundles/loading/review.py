"""Trying a project's backends, policies and plugins, to say what is wrong with them and which parts have no effect.

It runs their code, so it is a program of its own. Its argument is the project's root, and it prints a `Review`.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.bundles.loading.extensions import plugin_targets, policy_sources
from rayflow.bundles.loading.importer import FILE_PREFIX, file_of_module
from rayflow.model.bundles import Review
from rayflow.model.dag_spec import LOCAL_SETTINGS
from rayflow.model.errors import RayflowError
from rayflow.sdk.context.plugins import AirflowPlugin, load_plugins, load_target
from rayflow.sdk.exceptions import AirflowException
from rayflow.sdk.extensions import listeners, policies
from rayflow.sdk.secrets import backend_lookup
from rayflow.sdk.secrets.backends import LocalFilesystemBackend
from rayflow.sdk.values.xcom_backends import BaseXCom, resolve_xcom_backend
from rayflow.settings import raw_settings

PLUGIN_PARTS = {
    "Rayflow's web server runs no plugin's code": """
        admin_views appbuilder_menu_items appbuilder_views external_views fastapi_apps fastapi_root_middlewares
        flask_blueprints menu_links react_apps
    """,
    "only the links that an operator lists itself are shown": "global_operator_extra_links operator_extra_links",
    "Rayflow's scheduler runs no plugin's code": "deadline_references executors partition_mappers ti_deps",
    "DAG files import those from their own modules": "hooks operators sensors",
}
LOCAL_SETTINGS_WITHOUT_EFFECT = (
    *("get_dagbag_import_timeout", "policy", "json", "DASHBOARD_UIALERTS", "LOGGING_CONFIG", "STATE_COLORS"),
    *("create_metadata_engine", "create_async_metadata_engine"),
)
XCOM_METHODS_NEVER_CALLED = (
    *("purge", "delete", "clear", "set", "get_one", "get_many", "get_all", "get_value", "orm_deserialize_value"),
)
ASSET_HOOKS = ("on_asset_changed", "on_dataset_changed", "on_asset_event_emitted")


class Reviewer:
    def __init__(self, scope: CodeScope) -> None:
        self._scope = scope
        self._review = Review()
        self._has_openlineage = False

    def review(self) -> Review:
        with self._refusing(f"{LOCAL_SETTINGS}.py cannot be imported"):
            self._scope.import_local_settings()
        with self._refusing("A cluster policy cannot be loaded"):
            self._policies()
        for backend in backend_lookup.configured():
            with self._refusing(f"[{backend.section}] {backend.key} cannot be used"):
                self._secrets_backend(backend)
        with self._refusing("[core] xcom_backend cannot be used"):
            self._xcom_backend()
        for target in plugin_targets(self._scope):
            self._plugins(target)
        if not self._has_openlineage and wants_openlineage():
            self._warn(
                "The settings of OpenLineage have no effect: apache-airflow-providers-openlineage is not loaded."
            )
        return self._review

    def _warn(self, warning: str) -> None:
        if warning not in self._review.warnings:
            self._review.warnings.append(warning)

    @contextmanager
    def _refusing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (AirflowException, RayflowError) as error:
            self._review.errors.append(str(error) if str(error).startswith("[") else f"{what}: {error}")
        except (Exception, SystemExit) as error:
            self._review.errors.append(f"{what}:\n{self._scope.describe(error)}")

    def _policies(self) -> None:
        for name in LOCAL_SETTINGS_WITHOUT_EFFECT:
            # To import the standard one is not to choose another.
            found: object = policies.local_function(name)
            if found is not None and found is not sys.modules.get("json"):
                self._warn(f"{name} in {LOCAL_SETTINGS}.py has no effect.")
        manager = policies.Policies(policy_sources()).manager
        for hook, caller in vars(manager.hook).items():
            for one in () if hook in policies.HOOKS else caller.get_hookimpls():
                self._warn(f"{hook} of the policy {_shown(one.plugin_name)} is never called.")

    def _secrets_backend(self, backend: backend_lookup.Backend) -> None:
        """Nothing is looked up, so that no request leaves the machine."""
        if isinstance(instance := backend.instance(), LocalFilesystemBackend):
            try:
                instance.check_files()
            except AirflowException as error:
                self._warn(f"The secrets backend will fail its lookups: {error}")

    def _xcom_backend(self) -> None:
        if (backend := resolve_xcom_backend()) is BaseXCom:
            return
        own = {name for base in backend.__mro__ if not base.__module__.startswith("rayflow.") for name in vars(base)}
        if unused := [name for name in XCOM_METHODS_NEVER_CALLED if name in own]:
            advice = " What it has stored stays until something else removes it." if "purge" in unused else ""
            self._warn(
                f"These methods of the XCom backend {backend.__name__} are never called: {', '.join(unused)}.{advice}"
            )

    def _plugins(self, target: str) -> None:
        try:
            found = load_plugins(target)
        except (Exception, SystemExit) as error:
            self._warn(
                f"The plugin {_shown(target)} has no effect, since it cannot be loaded:\n{self._scope.describe(error)}"
            )
            return
        for nameless in _without_a_name(target):
            self._warn(f"The plugin {nameless} in {_shown(target)} has no effect, since it has no name.")
        for plugin in found:
            self._has_openlineage |= plugin.__module__.startswith("airflow.providers.openlineage.")
            for reason, parts in PLUGIN_PARTS.items():
                if used := [part for part in parts.split() if getattr(plugin, part, None)]:
                    self._warn(
                        f"These parts of the plugin {plugin.name} have no effect, since {reason}: {', '.join(used)}."
                    )
            for listener in plugin.listeners:
                self._listener(plugin, listener)

    def _listener(self, plugin: type[AirflowPlugin], listener: Any) -> None:
        try:
            hooks = listeners.hooks_of(listeners.manager_of(listener))
        except Exception as error:
            self._warn(f"A listener of the plugin {plugin.name} is never called: {error}")
            return
        if not hooks:
            self._warn(f"A listener of the plugin {plugin.name} is never called, since nothing in it has @hookimpl.")
        if never := [hook for hook in hooks if hook not in listeners.HOOKS]:
            self._warn(f"These hooks of the plugin {plugin.name} are never called: {', '.join(never)}.")
        if partly := [hook for hook in hooks if hook in ASSET_HOOKS]:
            self._warn(
                f"These hooks of the plugin {plugin.name} are called only for tasks' events: {', '.join(partly)}."
            )


def _without_a_name(target: str) -> list[str]:
    """Return the plugins that Airflow would pass over, other than bases of others."""
    members = getattr(module := load_target(target), "__dict__", {}).values()
    plugins = (one for one in members if isinstance(one, type) and issubclass(one, AirflowPlugin))
    return [
        one.__name__ for one in plugins if not (one.name or one.__subclasses__()) and one.__module__ == module.__name__
    ]


def _shown(target: str) -> str:
    return file_of_module(target) if target.startswith(FILE_PREFIX) else target.replace(" ", ":")


def wants_openlineage() -> bool:
    given = raw_settings().get("openlineage", {})
    if str(given.get("disabled")).lower() in ("true", "t", "1"):
        return False
    return any(map(given.get, ("transport", "config_path", "config_conn_id")))


def main() -> None:
    # What the code prints is not part of the review.
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    root = Path(sys.argv[1])
    with CodeScope(root) as scope, scope.importing(root), results:
        results.write(msgspec.json.encode(Reviewer(scope).review()))
    os._exit(0)  # It may have started threads.


if __name__ == "__main__":
    main()
