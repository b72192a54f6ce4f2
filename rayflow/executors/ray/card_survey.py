"""Asking each node that has GPUs, once, how much memory they have. Ray does not record that."""

import time
from contextlib import suppress
from typing import Any

import ray
from msgspec.structs import replace
from ray._private import worker
from ray.exceptions import RayError

from rayflow.executors.ray.start_probes import on_node
from rayflow.model.protocol.cluster import NodeInfo
from rayflow.worker.reporting.cards import smallest_memory, visible_devices

# For how long after a question a list of nodes waits for its answer, so that a new node's first tasks get their share.
PATIENCE_SECONDS = 2


def _measure() -> int | None:
    # Ray may have hidden every GPU from this task, which holds none.
    return smallest_memory(worker.global_worker.original_visible_accelerator_ids.get("GPU"))


class CardSurvey:
    def __init__(self, *, is_remote: bool) -> None:
        self._is_remote = is_remote
        self._questions: dict[str, Any] = {}
        self._asked_at = 0.0
        # None for a node that could not tell.
        self._answers: dict[str, int | None] = {}

    def ask(self, live: list[NodeInfo]) -> None:
        ids = {node.id for node in live if node.gpus}
        self._questions = {node_id: ref for node_id, ref in self._questions.items() if node_id in ids}
        self._answers = {node_id: memory for node_id, memory in self._answers.items() if node_id in ids}
        for node_id in ids - self._questions.keys() - self._answers.keys():
            if self._is_remote:
                self._questions[node_id] = on_node(_measure, node_id, max_calls=1).remote()
                self._asked_at = time.monotonic()
            else:
                self._answers[node_id] = smallest_memory(visible_devices())

    def with_answers(self, nodes: list[NodeInfo]) -> list[NodeInfo]:
        if asked := {self._questions[node.id]: node.id for node in nodes if node.id in self._questions}:
            patience = max(self._asked_at + PATIENCE_SECONDS - time.monotonic(), 0)
            for ref in ray.wait(list(asked), num_returns=len(asked), timeout=patience)[0]:
                del self._questions[asked[ref]]
                self._answers[asked[ref]] = None
                with suppress(RayError):  # It may have another Rayflow, which its workers will report.
                    self._answers[asked[ref]] = ray.get(ref)
        return [replace(node, gpu_memory=memory) if (memory := self._answers.get(node.id)) else node for node in nodes]
