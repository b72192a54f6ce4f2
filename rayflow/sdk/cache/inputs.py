"""The present state of each thing that a result can depend on, and what to call it."""

import json
from typing import assert_never

from rayflow.sdk.cache.state import outside_files, packages
from rayflow.sdk.cache.state.environment import Environment
from rayflow.sdk.cache.state.fingerprints import Fingerprint, Uncacheable
from rayflow.sdk.cache.state.loaded_modules import LoadedModules, members_used
from rayflow.sdk.cache.state.object_state import version_of
from rayflow.sdk.cache.state.outside_files import OUTSIDE
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.files.data import Dir, File
from rayflow.sdk.read_notes import Kind, state_of
from rayflow.sdk.secrets import connections, variables

# As the name of a set of environment variables: those that count whether or not the task is seen to read them.
READ_UNSEEN = "that libraries read as they load"


class Inputs:
    """Looks up states as they are before the task runs. A state is empty for what does not exist."""

    def __init__(self, context: Context, project: Project, loaded: LoadedModules) -> None:
        self._project, self._loaded = project, loaded
        ti, request = context.ti, context.ti.task._resource_request
        self.this_instance = (ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
        self.environment = Environment(context.dag_run.runtime.run_environment, is_gang=bool(request.num_workers))
        self._states: dict[tuple[Kind, str], str] = {}

    def state(self, kind: Kind, name: str, fingerprint: Fingerprint) -> str:
        if kind is Kind.MEMBER:
            # Not remembered, since a digest may depend on which were taken before it.
            return self._member_state(name, fingerprint)
        if (kind, name) not in self._states:
            self._states[kind, name] = self._look_up(kind, name)
        return self._states[kind, name]

    def present_state(self, kind: Kind, name: str) -> str:
        """Look up a state anew, for something that the task itself may have changed."""
        return self._look_up(kind, name)

    def _member_state(self, name: str, fingerprint: Fingerprint) -> str:
        module, _, member = name.rpartition(":")
        if (namespace := self._loaded.namespaces.get(module)) is None:
            return ""
        if not member:
            return repr(members_used(namespace, None))
        return fingerprint.of_member(module, member).hex() if member in namespace else ""

    def _look_up(self, kind: Kind, name: str) -> str:
        project, environment = self._project, self.environment
        match kind:
            case Kind.FILE:
                return project.file_state(name)
            case Kind.LISTING:
                return project.listing_state(name)
            case Kind.TREE:
                return project.tree_state(name)
            case Kind.PROJECT:
                return project.tree_state("")
            case Kind.INSTALLATION:
                return repr(sorted(packages.installed().items()))
            case Kind.MODULE:
                return project.module_state(name) + self._how_loaded(name)
            case Kind.PACKAGE:
                return "" if project.module_state(name) else packages.version_of(name)
            case Kind.OUTSIDE_CONTENTS | Kind.OUTSIDE_VERSION | Kind.OUTSIDE_PRESENCE | Kind.OUTSIDE_LISTING:
                return OUTSIDE[kind](name)
            case Kind.OUTSIDE_TREE:
                return self._tree_state(name)
            case Kind.DATA:
                is_folder, url, conn_id = json.loads(name)
                return version_of((Dir if is_folder else File)(url, conn_id))
            case Kind.VARIABLE:
                return state_of(variables.look_up(name))
            case Kind.CONNECTION:
                return state_of(connections.look_up(name))
            case Kind.SETTING:
                from rayflow.sdk.context.configuration import conf  # Few tasks need it.

                section, _, key = name.rpartition(" ")
                return state_of(conf.get(section, key, None))
            case Kind.ENVIRONMENT:
                return project.relocate(state_of(environment.found.get(name)))
            case Kind.GIVEN_ENVIRONMENT:
                return project.relocate(state_of(environment.given.get(name)))
            case Kind.ENVIRONMENT_NAMES:
                return repr(environment.read_unseen() if name == READ_UNSEEN else sorted(environment.given))
            case Kind.UNSEEN_ENVIRONMENT:
                return project.relocate(repr([(one, environment.given[one]) for one in environment.read_unseen()]))
            case Kind.RUN:
                return repr(self.this_instance)
            case Kind.MEMBER:
                raise ValueError("A member's state needs a fingerprint")
            case _:
                assert_never(kind)

    def _tree_state(self, path: str) -> str:
        try:
            return outside_files.tree(path, outside_files.HashBudget()) if outside_files.presence(path) else ""
        except (outside_files.TooManyFiles, OSError) as error:
            raise Uncacheable(str(error)) from None

    def _how_loaded(self, name: str) -> str:
        """Return a mark for a module that was loaded before the task.

        A module that is loaded before the task may be changed before it, as may what it has.
        """
        module, _, member = name.rpartition(".")
        is_loaded = name in self._loaded.namespaces or member in self._loaded.namespaces.get(module, ())
        return " loaded" if is_loaded else ""

    def subject(self, kind: Kind, name: str) -> str:
        """Name a dependency for people, never with its value, which may be a secret."""
        match kind:
            case Kind.FILE | Kind.TREE:
                return self._project.shown(name)
            case Kind.LISTING:
                return f"the list of files in {self._project.shown(name)}"
            case Kind.OUTSIDE_LISTING:
                return f"the list of files in {name}"
            case Kind.PROJECT:
                return f"the project, all of which counts since {name},"
            case Kind.INSTALLATION:
                return f"the set of installed packages, all of which count since {name},"
            case Kind.MEMBER:
                module, _, member = name.rpartition(":")
                return self._loaded.label(self._loaded.namespaces.get(module, {}), member or "the list of names")
            case Kind.DATA:
                return str(json.loads(name)[1]).partition("?")[0]
            case Kind.MODULE | Kind.PACKAGE:
                return f"the {kind} {name}"
            case Kind.VARIABLE | Kind.CONNECTION:
                return f"the {kind.capitalize()} {name}"
            case Kind.SETTING:
                return "the setting [{}] {}".format(*name.rsplit(" ", 1))
            case Kind.ENVIRONMENT | Kind.GIVEN_ENVIRONMENT:
                return f"the environment variable {name}"
            case Kind.ENVIRONMENT_NAMES:
                return f"the set of environment variables {name}".strip()
            case Kind.UNSEEN_ENVIRONMENT:
                return "an environment variable that always counts, such as TZ,"
            case Kind.RUN:
                return "its run, which it can read,"
            case _:
                return name
