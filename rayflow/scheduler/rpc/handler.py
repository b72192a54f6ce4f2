"""Answering what people ask the leader. An answer may look at the whole queue, so they get a share of its time."""

import logging
import math
import time
from collections.abc import Callable
from functools import cache

import msgspec

from rayflow.core.queueing.admission import Admission
from rayflow.model.protocol.cluster import PackageNeed
from rayflow.operations.dags.packages import PACKAGES_QUESTION
from rayflow.operations.monitoring.cluster import CLUSTER_QUESTION
from rayflow.scheduler.rpc import cluster_view, packages
from rayflow.scheduler.rpc.pending_reasons import PendingReasons
from rayflow.scheduler.runs.live_runs import LiveRuns
from rayflow.scheduler.workers.manager import WorkerManager
from rayflow.store.coordination import component_rpc
from rayflow.store.db.database import Database

log = logging.getLogger(__name__)

ROUND_SECONDS = 0.05
# After a round, the passes have this many times as long to themselves.
REST_FACTOR = 3


class RpcHandler:
    def __init__(
        self,
        database: Database,
        runs: LiveRuns,
        admission: Admission,
        manager: WorkerManager,
        default_executor: str,
        dashboard_url: str | None,
    ) -> None:
        self._database = database
        self._runs = runs
        self._admission = admission
        self._manager = manager
        self._default_executor = default_executor
        self._dashboard_url = dashboard_url
        self.is_asked = True
        self._rests_until = 0.0

    def seconds_to_next_round(self) -> float:
        return self._rests_until - time.monotonic() if self.is_asked else math.inf

    def answer_some(self) -> None:
        if self.seconds_to_next_round() > 0:
            return
        began, answer, answers = time.monotonic(), self.of_this_moment(), dict[int, str]()
        with self._database.read() as reader:
            asked = component_rpc.unanswered(reader, "scheduler")
        self.is_asked = False
        for request_id, question in asked.items():
            if answers and time.monotonic() - began > ROUND_SECONDS:
                self.is_asked = True
                break
            try:
                answers[request_id] = answer(question)
            except Exception:  # It has changed nothing, so a person's question is no reason to stop scheduling.
                log.exception("Cannot answer the question %.200s", question)
        if answers:
            with self._database.write() as conn:
                component_rpc.answer(conn, answers)
        now = time.monotonic()
        self._rests_until = now + REST_FACTOR * (now - began)

    def of_this_moment(self) -> Callable[[str], str]:
        runs, placement = self._runs.loaded, self._manager.placement
        reasons = PendingReasons(runs, self._admission, placement, self._manager.autoscaling)

        @cache
        def answer(question: str) -> str:
            if question.startswith(PACKAGES_QUESTION):
                needs = msgspec.json.decode(question.removeprefix(PACKAGES_QUESTION), type=list[PackageNeed])
                return msgspec.json.encode(packages.answer(self._manager, self._default_executor, needs)).decode()
            if question == CLUSTER_QUESTION:
                return msgspec.json.encode(cluster_view.view(runs, reasons, placement, self._dashboard_url)).decode()
            run_id, task_id, map_index = msgspec.json.decode(question)
            return self._runs.why_unavailable(run_id) or reasons.explain(run_id, task_id, map_index)

        return answer
