"""Taking over a task instance's result from the run that this one resumes, or else its checkpoint."""

from msgspec.structs import replace

from rayflow.model.errors import ConflictError, NotFoundError
from rayflow.model.protocol.resume import NOT_TAKEN_OVER, TAKEN_OVER, EarlierResult, EarlierRun
from rayflow.model.protocol.work import Pushed, Reused
from rayflow.model.states import TaskState
from rayflow.sdk.cache import miss_reasons, outputs, resumed_checkpoints, shared_data
from rayflow.sdk.cache.miss_reasons import Parts
from rayflow.sdk.cache.proved import ProvedTracker
from rayflow.sdk.cache.records import Record, with_options_as_one
from rayflow.sdk.cache.tracker import Tracker
from rayflow.sdk.context.task_context import Context


def not_taken_over(why: str) -> str:
    return f"{NOT_TAKEN_OVER}: {why}"


class TakeOver:
    """Looks for one attempt's result in the runs that its run resumes."""

    def __init__(self, tracker: Tracker | ProvedTracker, context: Context, parts: Parts) -> None:
        self._tracker, self._context, self._parts = tracker, context, parts
        self._runtime = context.dag_run.runtime
        # For people.
        self.reason = ""
        # Of a result that is taken over, for a run that resumes this one in turn.
        self.record: Record | None = None

    def find(self) -> Reused | None:
        order = self._context.ti.order
        if order.cache == "refresh":
            self.reason = not_taken_over("it was cleared, which computes a result again.")
            return None
        if order.resumption:
            self.reason = not_taken_over("it waited for a trigger or a person.")
            return None
        runs = self._runtime.earlier_runs(self._tracker.key.name)
        if runs and runs[-1].result:
            if isinstance(found := self._check(runs[-1].run_id, runs[-1].result), Reused):
                return found
            self.reason = not_taken_over(found)
        else:
            self.reason = not_taken_over(self._why_none(runs[0] if runs else None))
        if isinstance(self._tracker, Tracker):
            self.reason += resumed_checkpoints.adopt(self._tracker, self._context, runs)
        return None

    def _check(self, run_id: str, result: EarlierResult) -> Reused | str:
        """Return the result, or else why it cannot be taken over."""
        storage, ti = self._runtime.storage, self._context.ti
        records = [Record.from_text(storage, text) for text in result.records]
        if refusal := next((one.refusal for one in records if one.refusal), None):
            return f"in {run_id}, {refusal}."
        own, reads = records[0], [digests for record in records for digests in record.reads]
        if change := self._tracker.change_since(reads):
            return f"{change} since {run_id}."
        source = next((one.unseen_source for one in records if one.unseen_source), "")
        if doubt := shared_data.possible_change(source, self._context, run_id):
            return f"{doubt}."
        if ti.order.rank:
            # The ranks of a gang must all run or none, so only its probe may end it early.
            return "it had no result to take over when its gang was placed."
        try:
            values = own.own_values([self._opened(one) for one in result.values])
        except (NotFoundError, ConflictError):
            return f"its result in {run_id} can no longer be read."
        if values is None:
            return f"a person has changed its values in {run_id}."
        if not outputs.pin_stored(values, storage):
            return f"its result in {run_id} has been removed from storage."
        self.reason = f"{TAKEN_OVER} from {run_id}, since {miss_reasons.unchanged(reads)}."
        self.record = replace(own, reads=reads, unseen_source=source)
        return Reused(values, own.skip, f"{ti.dag_id}.{ti.task_id} in {run_id}", result.attempt_id)

    def _opened(self, value: Pushed) -> Pushed:
        return replace(value, data=self._context.dag_run.sealer.unseal(value.data))

    def _why_none(self, run: EarlierRun | None) -> str:
        """Say why a run has no result under this key, going by its task instance at the same index."""
        if run is None:
            return f"the run {self._context.dag_run.info.resumed_from} has been deleted."
        if (same := run.instance) is None:
            return f"{run.run_id} did not have it."
        if same.was_marked:
            return f"in {run.run_id} it was only marked a success."
        if same.state is not TaskState.SUCCESS:
            how = {TaskState.FAILED: "failed", TaskState.SKIPPED: "was skipped"}.get(same.state, "did not run")  # type: ignore[arg-type]
            return f"it {how} in {run.run_id}."
        if same.record is None:
            return f"{run.run_id} kept no record of its code and inputs. Only code from a client or `rayflow run` does."
        if (record := Record.from_text(self._runtime.storage, same.record)).refusal:
            return f"in {run.run_id}, {record.refusal}."
        if same.has_key:
            return f"an equal item has taken over its result from {run.run_id}."
        return miss_reasons.how_key_differs(with_options_as_one(self._parts), record.key_parts(run.run_id))
