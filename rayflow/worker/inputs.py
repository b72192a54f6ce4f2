"""Fetching a mapped task's large inputs once for a worker, where each of its forks would otherwise fetch them all."""

from contextlib import suppress

from cachetools import FIFOCache

from rayflow.client.execution_api import ExecutionApi
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.envelopes import is_envelope, is_sealed, read_envelope, shown
from rayflow.model.protocol.work import Assignment, Input, RunInfo
from rayflow.sdk.values.encoding import inlined, is_stored_json
from rayflow.storage.files import Storage
from rayflow.storage.spills import spilled_name, unspilled

KEPT_INPUTS = 4

InputKey = tuple[int, str, str, int]


def input_key(run: RunInfo, sent: Input) -> InputKey:
    return run.id, sent.task_id, sent.key, sent.stamp


def _is_in_storage(text: str) -> bool:
    return bool(spilled_name(text)) or is_stored_json(shown(text))


class LargeInputs:
    def __init__(self, api_url: str, storage: Storage) -> None:
        self._api = ExecutionApi(api_url)
        self._storage = storage
        self._kept = FIFOCache[InputKey, Input](KEPT_INPUTS)

    def of(self, assignment: Assignment) -> dict[InputKey, Input]:
        if assignment.orders[0].map_index == UNMAPPED:
            return {}
        found = {}
        for sent in assignment.inputs:
            if sent.values is None or _is_in_storage(sent.values.get(UNMAPPED, "")):
                key = input_key(assignment.run, sent)
                with suppress(Exception):  # The attempt will ask for it itself, and report what goes wrong.
                    found[key] = self._kept.get(key) or self._fetch(key, assignment, sent)
        return found

    def _fetch(self, key: InputKey, assignment: Assignment, sent: Input) -> Input:
        run, self._api.token = assignment.run, assignment.orders[0].token
        values = dict(sent.values or self._api.pull(run.dag_id, run.run_id, sent.task_id, sent.key, None))
        if UNMAPPED in values:
            values[UNMAPPED] = unspilled(self._storage, values[UNMAPPED])
        if UNMAPPED in values and not is_envelope(text := values[UNMAPPED]):
            values[UNMAPPED] = inlined(text, self._storage)
        elif UNMAPPED in values and not is_sealed(text):
            envelope, inner = read_envelope(text)
            values[UNMAPPED] = envelope.around(inlined(inner, self._storage))
        self._kept[key] = Input(sent.task_id, sent.key, sent.stamp, values)
        return self._kept[key]
