"""Loading the configured bundles' DAG files as the processor would, for a dry run and into its scratch database."""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from queue import SimpleQueue

from rayflow.airflow_import.report import Progress
from rayflow.bundles.configured import Origin, configured_bundles
from rayflow.model.access import Reach
from rayflow.model.dag_spec import DagSpec
from rayflow.model.protocol.planning import Forecast
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.processor.parsing.launcher import Launcher
from rayflow.processor.parsing.parse import Parse, Result
from rayflow.processor.sources.bundles import Bundle, LocalFolder, Repository, Revision, scratch_folder
from rayflow.processor.sources.git import GitMirror
from rayflow.settings import Settings
from rayflow.store.db.database import Database

FETCH_LOOK_SECONDS = 0.1


@dataclass
class Loaded:
    dags: dict[str, DagSpec] = field(default_factory=dict)
    forecasts: dict[str, Forecast] = field(default_factory=dict)
    # By file, as its snapshot names it.
    errors: dict[str, str] = field(default_factory=dict)
    # By bundle.
    unread: dict[str, str] = field(default_factory=dict)


def load_bundles(settings: Settings, database: Database, progress: Progress) -> Loaded:
    loaded = Loaded()
    with closing(Launcher()) as launcher:
        for name, origin in configured_bundles(settings).items():
            store = SecretsStore(database, settings, Reach(origin.team, who="this file"))
            with closing(_open(settings, database, store, name, origin)) as bundle:
                while (revision := bundle.scan()) is None and not bundle.read_error:
                    time.sleep(FETCH_LOOK_SECONDS)
                if bundle.read_error:
                    loaded.unread[name] = bundle.read_error
                if revision is None:
                    continue
                loaded.errors |= revision.problems
                total = len(revision.dag_files)
                for done, (file, result) in enumerate(_parse_all(settings, database, store, launcher, revision), 1):
                    loaded.dags |= {spec.header.dag_id: spec for spec in result.dags}
                    loaded.forecasts |= result.forecasts
                    if result.error:
                        loaded.errors[file] = result.error
                    progress(f"Files of {name}: {done:,} of {total:,}", done == total)
    return loaded


def _open(settings: Settings, database: Database, store: SecretsStore, name: str, origin: Origin) -> Bundle:
    if not origin.is_git:
        return LocalFolder(settings, database, name, origin, lambda: None)
    mirror = GitMirror(origin, scratch_folder(settings) / ".git-bundles" / name, store, lambda: None)
    return Repository(settings, database, name, origin, mirror)


def _parse_all(
    settings: Settings, database: Database, store: SecretsStore, launcher: Launcher, revision: Revision
) -> Iterator[tuple[str, Result]]:
    waiting, running = sorted(revision.dag_files, reverse=True), 0
    ended: SimpleQueue[Parse] = SimpleQueue()
    while waiting or running:
        while waiting and running < (settings.dag_processor.parsing_processes or os.cpu_count() or 1):
            Parse(revision.root, waiting.pop(), settings, store, database).start(launcher, ended.put)
            running += 1
        (parse := ended.get()).release()
        running -= 1
        yield parse.file, parse.result or Result([], "The process that was loading it was ended.")
