"""Answering the requests that only DAG code can: about custom timetables, and whether shipped code loads."""

import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from rayflow.bundles.snapshots.checkouts import Checkouts
from rayflow.model.bundles import DEPLOYED, Trial, split_key
from rayflow.model.protocol.planning import Plan, ProcessorRequest
from rayflow.processor.copies import Copies
from rayflow.processor.parse_queue import MOST_PARSES, SLOW_ROUTINE_PARSE_SECONDS
from rayflow.processor.parsing.parse import Parse
from rayflow.store.coordination import component_rpc
from rayflow.store.db.database import Database
from rayflow.store.definitions import dags, schedules

# Of parses that have just begun. A slower parse gives up its slot, since it may hang.
MOST_AT_ONCE = 8

decode_request = msgspec.json.Decoder(ProcessorRequest).decode


class RpcHandler:
    """Starts a parse for each request that waits for the processor, and writes the answers."""

    def __init__(
        self,
        database: Database,
        checkouts: Checkouts,
        start: Callable[[Path, str, str | None, ProcessorRequest | None], Parse],
        wake: Callable[[], None],
        extend: Callable[[str], str],
    ) -> None:
        """`wake` is called from another thread when there is more to serve.

        `extend` gives the snapshot that has a shipped one's files and the installation's policies.
        """
        self._database, self._extend = database, extend
        self._copies = Copies(checkouts, wake, MOST_AT_ONCE)
        # Some request waits for a slot, which time alone may free.
        self.is_full = False
        self._start = start
        self.running: dict[Parse, tuple[int, ProcessorRequest]] = {}
        self._answers: dict[int, Plan | Trial] = {}
        # For deployed DAGs, whose files no bundle parses again.
        self._forecasts: dict[int, Trial] = {}

    def finish(self, parse: Parse) -> None:
        """Take a parse's result as the answer to its request. A parse that was cut short has none, and is started
        again.
        """
        request_id, request = self.running.pop(parse)
        parse.release()
        if (result := parse.result) and request.query:
            gone = None if result.planned is not None else f"{parse.file} no longer defines the DAG"
            self._answers[request_id] = Plan(result.planned or [], result.error or gone)
        elif result:
            trial = Trial(
                result.dags, result.error, result.forecasts, result.warnings, result.packages, parse.root.name
            )
            (self._answers if request.trial else self._forecasts)[request_id] = trial

    def serve(self) -> set[str]:
        """Start parses for new requests and save the answers that are ready.

        Return the files to parse again, since the scheduler has run out of their forecasts.
        """
        with self._database.read() as conn:
            asked = component_rpc.unanswered(conn, "processor")
            taken = {*(id for id, _ in self.running.values()), *self._answers, *self._forecasts}
            new = {
                id: msgspec.json.decode(text, type=ProcessorRequest) for id, text in asked.items() if id not in taken
            }
            known = {id: dags.launchable(conn, request.dag_id) for id, request in new.items() if not request.trial}
        reminders: dict[int, str] = {}
        self._copies.release_all_but({parse.root.name for parse in self.running})
        self.is_full = False
        for request_id, request in sorted(new.items()):
            found = known.get(request_id)
            bundle, file = split_key(found.file if found else "")
            code = request.trial or ((found.snapshot_id, file) if found and found.snapshot_id else None)
            if not (request.query or request.trial or (code and bundle == DEPLOYED)):
                reminders[request_id] = found.file if found else ""
            elif code is None:
                self._answers[request_id] = Plan(error="Its file is gone")
            elif self._has_room():
                self._start_parse(request_id, request, *code, found.team if found else request.team)
            else:
                self.is_full = True
        if self._answers or self._forecasts or reminders:
            self._save(list(reminders))
        self._copies.drop_unwanted()
        return set(reminders.values())

    def close(self) -> None:
        self._copies.close()

    def _has_room(self) -> bool:
        young = sum(time.monotonic() - parse.started < SLOW_ROUTINE_PARSE_SECONDS for parse in self.running)
        return young < MOST_AT_ONCE and len(self.running) < MOST_PARSES

    def _start_parse(
        self, request_id: int, request: ProcessorRequest, snapshot_id: str, file: str, team: str | None
    ) -> None:
        try:
            root = self._copies.take(self._extend(snapshot_id) if request.trial else snapshot_id)
        except Exception as error:  # Each kind of storage has errors of its own.
            self._answers[request_id] = Plan(error=f"The DAG processor cannot read the code: {error}")
            return
        if root:
            parse = self._start(root, file, team, request if request.query or request.trial else None)
            self.running[parse] = request_id, request

    def _save(self, reminders: list[int]) -> None:
        with self._database.write() as conn:
            component_rpc.answer(conn, {id: msgspec.json.encode(one).decode() for id, one in self._answers.items()})
            component_rpc.remove(conn, [*reminders, *self._forecasts])
            for trial in self._forecasts.values():
                for dag_id, forecast in trial.forecasts.items():
                    schedules.save_forecast(conn, dag_id, forecast)
        self._answers.clear()
        self._forecasts.clear()
