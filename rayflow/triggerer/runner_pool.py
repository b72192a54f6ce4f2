"""Which runner each trigger is in. Nearly all share one; those with code of their own, or that do harm, do not."""

import itertools
import logging
import re
import time
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import NamedTuple

from rayflow.bundles.snapshots.manifests import read_manifest
from rayflow.model.bundles import PROJECT
from rayflow.model.protocol.cluster import NodeConfig
from rayflow.model.protocol.deferral import Fired
from rayflow.storage.files import Storage
from rayflow.triggerer.messages import Cancel, Ended, Job, Logged, Ready, Recorded, Report, Saw, Setup
from rayflow.triggerer.runner_process import RunnerProcess
from rayflow.worker.children import describe_exit

log = logging.getLogger(__name__)

IDLE_SECONDS = 60
STOP_SECONDS = 3
LANES_AT_ONCE = 4
# For how long a trigger may keep those of other DAGs waiting.
SHARED_PATIENCE_SECONDS = 1
# Each costs a process.
MOST_DAG_LANES = 8
# The first name of a dotted path, or the kind of a value whose class may be one of the bundle's.
_MODULE_NAMES = re.compile(r'(?<![\w.])(\w+)[.:]|"__rayflow__":"(pickle|dataclass)"')
_NOT_INSTALLED = {"dagfile", "pickle", "dataclass"}

News = Ended | Saw | Logged


class Lane(NamedTuple):
    snapshot_id: str
    # The class whose triggers block, and so are kept to themselves.
    blocking: str = ""
    # Among those, the DAG whose triggers block, and so are kept to themselves.
    dag_id: str = ""
    # Numbers a set of triggers among which one may have crashed a runner.
    suspects: int = 0


class Lanes:
    def __init__(self, config: NodeConfig, token: str, post: Callable[[Callable[[], None]], None]) -> None:
        """`post` has the supervisor's own thread call something."""
        self.news: list[News] = []
        self._config, self._token, self._post = config, token, post
        self._runners: dict[Lane, RunnerProcess] = {}
        self._lane_of: dict[int, Lane] = {}
        # The lanes that have been made for triggers that block.
        self._blocking: set[Lane] = set()
        # Started a few lanes at a time, so that many crashes do not make as many processes at once.
        self._postponed: dict[int, tuple[Lane, Job]] = {}
        self._numbers = itertools.count(1)
        self._own_modules = lru_cache(256)(self._read_own_modules)

    def code_of(self, job: Job) -> str:
        """The job's snapshot, unless neither its class nor its arguments can come from there."""
        classpath, kwargs = job.trigger.classpath, job.trigger.kwargs
        named = {name for pair in _MODULE_NAMES.findall(f"{classpath} {kwargs}") for name in pair}
        if named.isdisjoint(_NOT_INSTALLED):
            try:
                if classpath.startswith("rayflow.") or named.isdisjoint(self._own_modules(job.snapshot_id)):
                    return ""
            except Exception as error:
                log.warning("Cannot read the code of %s: %s", job, error)
        return job.snapshot_id

    def start(self, job: Job) -> None:
        shared = Lane(self.code_of(job))
        of_class = shared._replace(blocking=job.trigger.classpath)
        apart = (of_class._replace(dag_id=job.dag_id), of_class)
        self._place([job], next((lane for lane in apart if lane in self._blocking), shared))

    def cancel(self, key: int, *, is_killed: bool = False) -> None:
        self._postponed.pop(key, None)
        if lane := self._lane_of.pop(key, None):
            del self._runners[lane].jobs[key]
            self._runners[lane].tell(Cancel(key, is_killed))

    def acknowledge(self, key: int) -> None:
        if lane := self._lane_of.get(key):
            self._runners[lane].tell(Recorded(key))

    def flush(self) -> None:
        for runner in self._runners.values():
            runner.flush()

    @property
    def has_jobs(self) -> bool:
        return bool(self._lane_of)

    def unblock(self, patience: float) -> None:
        """Free the runners that one trigger has held for too long. `patience` is for those that serve one DAG."""
        for lane, runner in list(self._runners.items()):
            key, seconds = runner.turn.read()
            if key and seconds > min(patience, SHARED_PATIENCE_SECONDS):
                is_shared = len({job.dag_id for job in runner.jobs.values()}) > 1
                if is_shared or seconds > patience:
                    self._unblock(lane, key, seconds, is_shared=is_shared)

    def tend(self) -> None:
        """Start postponed triggers, and end the runners that nothing needs."""
        due = list(dict.fromkeys(lane for lane, _ in self._postponed.values()))[:LANES_AT_ONCE]
        for lane, job in list(self._postponed.values()):
            if lane in due:
                self._place([self._postponed.pop(job.key)[1]], lane)
        for lane, runner in list(self._runners.items()):
            if runner.jobs:
                runner.last_needed = time.monotonic()
            elif time.monotonic() - runner.last_needed > IDLE_SECONDS:
                self._runners.pop(lane).dismiss()
                self._blocking.discard(lane)

    def close(self) -> None:
        """The runners' last reports still become news."""
        runners, self._runners, self._lane_of = list(self._runners.values()), {}, {}
        for runner in runners:
            runner.dismiss()
        deadline = time.monotonic() + STOP_SECONDS
        for runner in runners:
            runner.wait(deadline - time.monotonic())

    def _place(self, jobs: Iterable[Job], lane: Lane) -> None:
        for job in jobs:
            if lane not in self._runners:
                setup = Setup(self._config, self._token, lane.snapshot_id)
                self._runners[lane] = RunnerProcess(setup, lambda *heard: self._post(partial(self._hear, lane, *heard)))
            self._lane_of[job.key] = lane
            self._runners[lane].jobs[job.key] = job
            self._runners[lane].tell(job)

    def _hear(self, lane: Lane, runner: RunnerProcess, report: Report | None) -> None:
        if isinstance(report, Ready):
            runner.is_ready = True
        elif report is None:
            if self._runners.get(lane) is runner:
                self._after_crash(lane)
        else:
            self.news.append(report)
            if isinstance(report, Ended):
                runner.jobs.pop(report.key, None)
                if self._runners.get(lane) is runner:
                    self._lane_of.pop(report.key, None)

    def _take_apart(self, lane: Lane) -> dict[int, Job]:
        runner = self._runners.pop(lane)
        runner.kill()
        for key in runner.jobs:
            del self._lane_of[key]
        return runner.jobs

    def _unblock(self, lane: Lane, key: int, seconds: float, *, is_shared: bool) -> None:
        culprit = self._runners[lane].jobs.get(key)
        may_divide = is_shared and sum(bool(other.dag_id) for other in self._runners) < MOST_DAG_LANES
        if culprit and lane.blocking and not may_divide:
            return
        jobs = self._take_apart(lane)
        if culprit:
            message = (
                f"The trigger {culprit} has blocked the event loop for {seconds:.0f} s. "
                f"It starts again in a process that only triggers of its {'DAG' if lane.blocking else 'class'} share."
            )
            log.warning("%s", message)
            self.news += [Logged(key, f"{message}\n")] * bool(culprit.waiter)
            self._blocking.add(
                Lane(lane.snapshot_id, culprit.trigger.classpath, culprit.dag_id if lane.blocking else "")
            )
        for job in jobs.values():
            self.start(job)

    def _after_crash(self, lane: Lane) -> None:
        """A runner can also be killed from outside, so a trigger is failed only once it has crashed one alone."""
        runner = self._runners[lane]
        how, jobs = describe_exit(runner.exit_code), self._take_apart(lane)
        culprit = jobs.get(runner.turn.read()[0])
        log.warning("A runner has died%s: %s", f" in the trigger {culprit}" if culprit else "", how)
        if not runner.is_ready:
            self._postponed |= {key: (lane, job) for key, job in jobs.items()}
        elif lane.suspects and len(jobs) == 1:
            self.news.append(Ended(min(jobs), Fired(error=f"It crashed the process that ran it: {how}")))
        elif culprit:
            # Its whole class moves, so that a thousand of them cannot crash the shared runner one after another.
            kind = culprit.trigger.classpath
            apart = [culprit] if lane.suspects else [job for job in jobs.values() if job.trigger.classpath == kind]
            self._place([jobs.pop(job.key) for job in apart], self._new_suspects(lane))
            self._place(jobs.values(), lane)
        else:
            # It was a thread, or the memory ran out. Halving the suspects finds the one.
            self._place([jobs.pop(key) for key in list(jobs)[::2]], self._new_suspects(lane))
            later = self._new_suspects(lane)
            self._postponed |= {key: (later, job) for key, job in jobs.items()}

    def _new_suspects(self, lane: Lane) -> Lane:
        return lane._replace(suspects=next(self._numbers))

    def _read_own_modules(self, snapshot_id: str) -> set[str]:
        files = read_manifest(Storage(self._config.storage_url), snapshot_id)
        return {part.partition(".")[0] for file in files if file.endswith(".py") for part in _importable(file)}


def _importable(file: str) -> list[str]:
    """The parts of its path by which it may be imported. A project may have its modules at any depth."""
    return file.split("/")[: None if file.startswith(f"{PROJECT}/") else 2]
