"""The params, last metrics and artifacts of task instances."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any

import msgspec

from rayflow.model.api.experiments import Artifact, InstanceRecords, TaskRecords
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.records import Records, StoredArtifact
from rayflow.operations.lookups import find_instance, find_run, is_expanded
from rayflow.operations.monitoring import curves, lineages
from rayflow.operations.monitoring.lineages import Lineage
from rayflow.operations.specs import SpecReader
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.runs import trials
from rayflow.store.runs.trials import Attempt

INSTANCES_AT_ONCE = 250
_decode = msgspec.json.Decoder(Records).decode


@dataclass(slots=True)
class Recorded:
    """What one task instance shows. Of what several ranks of a gang have under one name, it has the lowest rank's."""

    lineages: list[Lineage]
    params: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    # Each with the attempt that stored it.
    artifacts: dict[str, tuple[int, StoredArtifact]] = field(default_factory=dict)

    @property
    def attempt(self) -> Attempt:
        return self.lineages[0].attempt

    def listed_artifacts(self) -> list[Artifact]:
        return [Artifact(name, stored.kind, stored.size) for name, (_, stored) in self.artifacts.items()]


def of_attempts(conn: Connection, attempts: Sequence[Attempt], try_number: int | None = None) -> Iterator[Recorded]:
    """Yield what each task instance shows. `attempts` are all that they have, those of one together and in order."""
    by_instance = (list(same) for _, same in groupby(attempts, lambda one: one.key))
    while batch := [one for same in islice(by_instance, INSTANCES_AT_ONCE) for one in same]:
        yield from _gathered(conn, lineages.of_latest(conn, batch, try_number))


def _gathered(conn: Connection, shown: list[Lineage]) -> Iterator[Recorded]:
    stored: dict[int, Records] = {}
    for attempt_id, text in trials.records_of(conn, [attempt_id for one in shown for attempt_id in one.ids]):
        with suppress(msgspec.DecodeError):  # A task can write what it likes into its report.
            stored[attempt_id] = _decode(text)
    for _, same in groupby(curves.stretches_of(conn, shown), lambda pair: pair[0].attempt.key):
        ranks = list(same)
        recorded = Recorded([lineage for lineage, _ in ranks])
        for lineage, by_name in reversed(ranks):
            recorded.metrics |= {name: stretches[-1].value for name, stretches in by_name.items()}
            for attempt_id in filter(stored.__contains__, _in_order_of_precedence(lineage)):
                recorded.params |= stored[attempt_id].params
                recorded.artifacts |= {name: (attempt_id, one) for name, one in stored[attempt_id].artifacts.items()}
        yield recorded


def _in_order_of_precedence(lineage: Lineage) -> Iterator[int]:
    """Order attempts so that the last one counts. A hit has only arguments, over which its origin has logged."""
    return reversed([*lineage.ids[lineage.hits :], *lineage.ids[: lineage.hits]])


def of_instance(conn: Connection, instance: Record, try_number: int | None = None) -> Recorded:
    attempts = trials.attempts_of(conn, instance.run, instance.task_id, instance.map_index)
    return next(of_attempts(conn, attempts, try_number), Recorded([]))


def of_task(
    conn: Connection, dag_id: str, run_id: str, task_id: str, map_index: int | None, try_number: int | None
) -> TaskRecords:
    """Return the records of one task instance or, with no map index, of all that a task has."""
    run = find_run(conn, dag_id, run_id)
    is_mapped = map_index is None and (
        is_expanded(conn, run, task_id) or SpecReader(conn).task(run.version_id, task_id, run.id).has_indexes
    )
    if is_mapped:
        indexes = trials.map_indexes(conn, run.id, task_id)
    else:
        indexes = [find_instance(conn, dag_id, run_id, task_id, UNMAPPED if map_index is None else map_index).map_index]
    attempts = trials.attempts_of(conn, run.id, task_id, map_index)
    found = {
        one.attempt.map_index: InstanceRecords(one.attempt.map_index, one.params, one.metrics, one.listed_artifacts())
        for one in of_attempts(conn, attempts, try_number)
    }
    return TaskRecords(is_mapped, [found.get(index) or InstanceRecords(index, {}, {}, []) for index in indexes])
