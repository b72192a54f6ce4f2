"""One attempt's use of the cache: looking a result up, and keeping what the task returns."""

from collections.abc import Iterable

from msgspec.structs import replace

from rayflow.model.errors import ConflictError, ForbiddenError, NotFoundError
from rayflow.model.protocol.work import Pushed, Reused
from rayflow.sdk.cache import miss_reasons, outputs
from rayflow.sdk.cache.entries import Digests, Entries, Entry
from rayflow.sdk.cache.state.fingerprints import Uncacheable
from rayflow.sdk.cache.tracker import Tracker
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.logs import attempt_log as log


class TaskCache:
    def __init__(self, tracker: Tracker, context: Context) -> None:
        ti, self._context, self._tracker = context.ti, context, tracker
        self._storage, self._sealer = context.dag_run.runtime.storage, context.dag_run.sealer
        self._entries, self._key = Entries(self._storage, context.dag_run.info.team), tracker.key
        self._task = repr((ti.dag_id, ti.task_id, ti.map_index))
        # Why a result was or was not reused, for people.
        self.reason = ""
        # What the result that it has found depends on.
        self.reads: list[Digests] = []

    def find(self) -> Reused | None:
        order = self._context.ti.order
        if order.cache == "refresh":
            self.reason = "Missed: it was cleared, which computes a result again."
            return None
        for entry in self._entries.under(self._key.name):
            reads = [entry.dependencies, *map(self._entries.read_rank, entry.marks)]
            if change := self._tracker.change_since(reads):
                self.reason = self.reason or f"Missed: {change} since {entry.result.origin}."
            elif order.rank:
                # The ranks of a gang must all run or none, so only its probe may end it early.
                self.reason = "Missed: it had no result to reuse when its gang was placed."
                return None
            elif (reused := self._opened(entry.result)) is None:
                self.reason = "Missed: its result holds a secret, which this installation has no key for."
            elif not outputs.pin_stored(reused.values, self._storage):
                self.reason = f"Missed: the result of {entry.result.origin} has been removed from storage."
            else:
                self.reads = list(filter(None, reads))
                self.reason = f"Reused the result of {entry.result.origin}, since {miss_reasons.unchanged(self.reads)}."
                return reused
        if not self.reason:
            parts = miss_reasons.Parts.of(self._key, self._tracker.read_at_import())
            self.reason = f"Missed: {miss_reasons.how_key_differs(parts, self._entries.read_parts(self._task))}"
        return None

    def _opened(self, result: Reused) -> Reused | None:
        try:
            values = tuple(replace(one, data=self._sealer.unseal(one.data)) for one in result.values)
        except (NotFoundError, ConflictError, ForbiddenError):
            return None
        return replace(result, values=values)

    def keep(self, values: Iterable[Pushed]) -> None:
        ti, values = self._context.ti, tuple(values)
        try:
            (reads,) = self._tracker.reads(values)
        except Uncacheable as error:
            self._remark(f"Its result was not kept, because {error}.")
            return
        if reads.unseen:
            self._remark(f"Its result depends on the whole project, since {reads.unseen}.")
        rank, processes = (ti.order.rank.rank, ti.task._resource_request.processes) if ti.order.rank else (0, 1)
        gang = f"cache/ranks/{self._context.dag_run.id}-{ti.order.lead_id}"
        marks = [f"{gang}-{other}.json" for other in range(1, processes)]
        if rank:
            self._entries.write_rank(marks[rank - 1], reads)
            return
        result = Reused(
            tuple(map(self._sealer.seal_value, values)),
            tuple(ti.skipped),
            f"{ti.dag_id}.{ti.task_id} in {ti.run_id}",
            ti.order.attempt_id,
            self._context.dag_run.runtime.installation,
        )
        self._entries.add(self._key.name, Entry(result, reads, marks))
        parts = miss_reasons.Parts.of(self._key, self._tracker.read_at_import())
        self._entries.write_parts(self._task, result.origin, parts.explaining())

    def _remark(self, sentence: str) -> None:
        self.reason += f" {sentence}"
        log.info("Cache: %s", sentence)
