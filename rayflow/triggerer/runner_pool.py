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
from rayflow.model.deferral import Fired
from rayflow.model.protocol.cluster import NodeConfig
from rayflow.storage.files import Storage
from rayflow.triggerer.messages import Cancel, Ended, Job, Logged, Ready, Recorded, Report, Setup, WatcherEvent
from rayflow.triggerer.runner_process import RunnerProcess
from rayflow.worker.children import describe_exit

log = logging.getLogger(__name__)

IDLE_SECONDS = 60
STOP_SECONDS = 3
RUNNERS_AT_ONCE = 4
# For how long a trigger may keep those of other DAGs waiting.
LONGEST_SHARED_BLOCK_SECONDS = 1
# Each costs a process.
MOST_DAG_RUNNERS = 8
# The first name of a dotted path, or the kind of a value whose class may be one of the bundle's.
_MODULE_NAMES = re.compile(r'(?<![\w.])(\w+)[.:]|"__rayflow__":"(pickle|dataclass)"')
_NOT_INSTALLED = {"dagfile", "pickle", "dataclass"}

JobReport = Ended | WatcherEvent | Logged


class RunnerKey(NamedTuple):
    """What the triggers that share a runner have in common."""

    snapshot_id: str
    # A runner has one token, and its triggers can read each other's memory.
    team: str | None
    # The class whose triggers block, and so are kept to themselves.
    blocking: str = ""
    # Among those, the DAG whose triggers block, and so are kept to themselves.
    dag_id: str = ""
    # Numbers a set of triggers among which one may have crashed a runner.
    suspects: int = 0


class RunnerPool:
    """Starts runners, places each trigger in one, and moves the triggers that block or crash theirs."""

    def __init__(
        self, config: NodeConfig, token_for: Callable[[str | None], str], post: Callable[[Callable[[], None]], None]
    ) -> None:
        """`token_for` makes a team's token, and `post` has the supervisor's own thread call something."""
        self.reports: list[JobReport] = []
        self._config, self._token_for, self._post = config, token_for, post
        self._runners: dict[RunnerKey, RunnerProcess] = {}
        self._runner_key_of: dict[int, RunnerKey] = {}
        # The runners that have been made for triggers that block.
        self._blocking: set[RunnerKey] = set()
        # Started a few runners at a time, so that many crashes do not make as many processes at once.
        self._postponed: dict[int, tuple[RunnerKey, Job]] = {}
        self._numbers = itertools.count(1)
        self._own_modules = lru_cache(256)(self._read_own_modules)

    def code_of(self, job: Job) -> str:
        """Return the job's snapshot, or "" if neither its class nor its arguments can come from there."""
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
        shared = RunnerKey(self.code_of(job), job.team)
        of_class = shared._replace(blocking=job.trigger.classpath)
        apart = (of_class._replace(dag_id=job.dag_id), of_class)
        self._place([job], next((runner_key for runner_key in apart if runner_key in self._blocking), shared))

    def cancel(self, key: int, *, is_killed: bool = False) -> None:
        self._postponed.pop(key, None)
        if runner_key := self._runner_key_of.pop(key, None):
            del self._runners[runner_key].jobs[key]
            self._runners[runner_key].send(Cancel(key, is_killed))

    def acknowledge(self, key: int) -> None:
        if runner_key := self._runner_key_of.get(key):
            self._runners[runner_key].send(Recorded(key))

    def flush(self) -> None:
        for runner in self._runners.values():
            runner.flush()

    @property
    def has_jobs(self) -> bool:
        return bool(self._runner_key_of)

    def unblock(self, threshold: float) -> None:
        """Free the runners that one trigger has held for too long. `threshold` is for those that serve one DAG."""
        for runner_key, runner in list(self._runners.items()):
            key, seconds = runner.loop_holder.read()
            if key and seconds > min(threshold, LONGEST_SHARED_BLOCK_SECONDS):
                is_shared = len({job.dag_id for job in runner.jobs.values()}) > 1
                if is_shared or seconds > threshold:
                    self._unblock(runner_key, key, seconds, is_shared=is_shared)

    def maintain(self) -> None:
        """Start postponed triggers, and end the runners that nothing needs."""
        due = list(dict.fromkeys(runner_key for runner_key, _ in self._postponed.values()))[:RUNNERS_AT_ONCE]
        for runner_key, job in list(self._postponed.values()):
            if runner_key in due:
                self._place([self._postponed.pop(job.key)[1]], runner_key)
        for runner_key, runner in list(self._runners.items()):
            if runner.jobs:
                runner.last_needed = time.monotonic()
            elif time.monotonic() - runner.last_needed > IDLE_SECONDS:
                self._runners.pop(runner_key).stop()
                self._blocking.discard(runner_key)

    def close(self) -> None:
        """Stop all runners. Their last reports are still delivered."""
        runners, self._runners, self._runner_key_of = list(self._runners.values()), {}, {}
        for runner in runners:
            runner.stop()
        deadline = time.monotonic() + STOP_SECONDS
        for runner in runners:
            runner.wait(deadline - time.monotonic())

    def _place(self, jobs: Iterable[Job], runner_key: RunnerKey) -> None:
        for job in jobs:
            if runner_key not in self._runners:
                setup = Setup(self._config, self._token_for(runner_key.team), runner_key.snapshot_id)
                self._runners[runner_key] = RunnerProcess(
                    setup, lambda *reported: self._post(partial(self._on_report, runner_key, *reported))
                )
            self._runner_key_of[job.key] = runner_key
            self._runners[runner_key].jobs[job.key] = job
            self._runners[runner_key].send(job)

    def _on_report(self, runner_key: RunnerKey, runner: RunnerProcess, report: Report | None) -> None:
        if isinstance(report, Ready):
            runner.is_ready = True
        elif report is None:
            if self._runners.get(runner_key) is runner:
                self._after_crash(runner_key)
        else:
            self.reports.append(report)
            if isinstance(report, Ended):
                runner.jobs.pop(report.key, None)
                if self._runners.get(runner_key) is runner:
                    self._runner_key_of.pop(report.key, None)

    def _kill_runner(self, runner_key: RunnerKey) -> dict[int, Job]:
        runner = self._runners.pop(runner_key)
        runner.kill()
        for key in runner.jobs:
            del self._runner_key_of[key]
        return runner.jobs

    def _unblock(self, runner_key: RunnerKey, key: int, seconds: float, *, is_shared: bool) -> None:
        culprit = self._runners[runner_key].jobs.get(key)
        may_divide = is_shared and sum(bool(other.dag_id) for other in self._runners) < MOST_DAG_RUNNERS
        if culprit and runner_key.blocking and not may_divide:
            return
        jobs = self._kill_runner(runner_key)
        if culprit:
            sharers = "DAG" if runner_key.blocking else "class"
            message = (
                f"The trigger {culprit} has blocked the event loop for {seconds:.0f} s. "
                f"It starts again in a process that only triggers of its {sharers} share."
            )
            log.warning("%s", message)
            if culprit.waiter:
                self.reports.append(Logged(key, f"{message}\n"))
            self._blocking.add(
                RunnerKey(
                    runner_key.snapshot_id,
                    runner_key.team,
                    culprit.trigger.classpath,
                    culprit.dag_id if runner_key.blocking else "",
                )
            )
        for job in jobs.values():
            self.start(job)

    def _after_crash(self, runner_key: RunnerKey) -> None:
        """Place the triggers of a runner that has died, so as to isolate the one that crashed it.

        A runner can also be killed from outside, so a trigger is failed only once it has crashed one alone.
        """
        runner = self._runners[runner_key]
        how, jobs = describe_exit(runner.exit_code), self._kill_runner(runner_key)
        culprit = jobs.get(runner.loop_holder.read()[0])
        log.warning("A runner has died%s: %s", f" in the trigger {culprit}" if culprit else "", how)
        if not runner.is_ready:
            self._postponed |= {key: (runner_key, job) for key, job in jobs.items()}
        elif runner_key.suspects and len(jobs) == 1:
            self.reports.append(Ended(min(jobs), Fired(error=f"It crashed the process that ran it: {how}")))
        elif culprit:
            # Its whole class moves, so that a thousand of them cannot crash the shared runner one after another.
            kind = culprit.trigger.classpath
            apart = (
                [culprit] if runner_key.suspects else [job for job in jobs.values() if job.trigger.classpath == kind]
            )
            self._place([jobs.pop(job.key) for job in apart], self._new_suspects(runner_key))
            self._place(jobs.values(), runner_key)
        else:
            # It was a thread, or the memory ran out. Halving the suspects finds the one.
            self._place([jobs.pop(key) for key in list(jobs)[::2]], self._new_suspects(runner_key))
            later = self._new_suspects(runner_key)
            self._postponed |= {key: (later, job) for key, job in jobs.items()}

    def _new_suspects(self, runner_key: RunnerKey) -> RunnerKey:
        return runner_key._replace(suspects=next(self._numbers))

    def _read_own_modules(self, snapshot_id: str) -> set[str]:
        files = read_manifest(Storage(self._config.storage_url), snapshot_id)
        return {part.partition(".")[0] for file in files if file.endswith(".py") for part in _importable(file)}


def _importable(file: str) -> list[str]:
    """List the parts of a file's path by which it may be imported. A project may have its modules at any depth."""
    return file.split("/")[: None if file.startswith(f"{PROJECT}/") else 2]
