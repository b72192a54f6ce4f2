"""A worker: the process that holds one resource request, and runs batches of attempts, one after another.

It runs no DAG code. Its runners do, and it finishes what they leave to it: long logs, and attempts whose process ended.
"""

import os
import signal
import socket
import time
from collections.abc import Generator
from contextlib import suppress
from datetime import UTC, datetime
from enum import Enum, auto
from pathlib import Path
from types import FrameType

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from rayflow.model.dag_spec import instance_name
from rayflow.model.errors import RayflowError, WorkerError
from rayflow.model.protocol.children import RESPONSE_MARK, ChildResponse
from rayflow.model.protocol.cluster import EncodedReply, NodeConfig, WorkerReady, WorkerSpec
from rayflow.model.protocol.ports import reserve_port
from rayflow.model.protocol.work import REPLY_BYTES, Assignment, Outcome, Rank
from rayflow.model.states import Cause, TaskState
from rayflow.settings import adopt_environment
from rayflow.storage.files import Storage
from rayflow.worker import children
from rayflow.worker.agent.memory import shares
from rayflow.worker.agent.memory.limits import NodeMemory
from rayflow.worker.agent.memory.oom import OomKills
from rayflow.worker.child_requests import ChildRequests
from rayflow.worker.executor_context import ExecutorContext
from rayflow.worker.folders import Identity, NodeFolder
from rayflow.worker.inputs import LargeInputs
from rayflow.worker.journal import Journal, JournalState, read_journal
from rayflow.worker.load_slots import NoLoadSlot
from rayflow.worker.messages import Done, FileProfile, Result, RunnerMode, RunnerSpec, Work, task_key
from rayflow.worker.process import rendezvous
from rayflow.worker.reachability import version_problem, what_is_wrong
from rayflow.worker.reporting.gpu_sharing import GpuSharing
from rayflow.worker.reporting.output import Capture, recorded_secrets, storable
from rayflow.worker.reporting.usage import GpuMeter
from rayflow.worker.run_environments import RunEnvironments
from rayflow.worker.runners import RunnerLink, Runners
from rayflow.worker.template_pool import TemplatePool
from rayflow.worker.working_folders import WorkingFolders, describe_removal

# A machine that goes down kills its processes one by one. So an attempt is blamed only if its worker outlives it.
OUTLIVING_SECONDS = 0.5
MOST_FAILED_RUNNERS = 4
DEVICES = "CUDA_VISIBLE_DEVICES"
FORGOTTEN = msgspec.msgpack.encode(ChildResponse(is_forgotten=True))

decode_batch = msgspec.msgpack.Decoder(list[Assignment]).decode


class Next(Enum):
    """What follows once a runner has answered."""

    CONTINUE = auto()
    # The next attempt is in the journal already, but none of its task's code has run. It moves to another process.
    RESTART = auto()
    # The rest of the batch is revoked, or does not fit the reply.
    STOP = auto()


class Worker:
    """Takes batches from the scheduler, hands each attempt to a runner, and replies with the outcomes."""

    def __init__(self, spec: WorkerSpec, config: NodeConfig, context: ExecutorContext) -> None:
        if spec.sched_class.request.image and (problem := version_problem(config)):
            raise WorkerError(problem)  # Another node of the same image would be no better.
        adopt_environment(config.environment)
        self._node = NodeFolder(config, context.node_id)
        self.folder = self._node.worker(spec.id)
        self.folder.create(spec.term)
        # What a node reaches says nothing of a container on it.
        checked = self.folder.path / "checked" if context.is_in_container else self._node.checked
        self._problem = what_is_wrong(config, checked)
        self._spec, self._config, self._context = spec, config, context
        self._request = spec.sched_class.request
        self._kept_port: socket.socket | None = None
        self._is_reusable = True
        self._storage = Storage.for_attempts(config.storage_url)
        self._journal, self._capture = Journal(self.folder), Capture(self.folder)
        self._inputs = LargeInputs(config.api_url, self._storage)
        runtime_env = self._request.read_runtime_env()
        self._tasks_variables: dict[str, str] = runtime_env.get("env_vars", {})
        self._environment = self._attempts_environment()
        self._run_environments = RunEnvironments(config.api_url, self._tasks_variables)
        # Ray starts a worker in its `working_dir`.
        extra_files = Path.cwd() if "working_dir" in runtime_env else None
        self._working_folders = WorkingFolders(self._node, self.folder, self._storage, extra_files)
        self._gpus = GpuMeter(self._environment[DEVICES].split(",")) if spec.devices else None
        self._sharing = self._watch_share() if spec.devices and self._request.shares_a_gpu else None
        self._oom_kills = OomKills(NodeMemory())
        # Proved tasks that have turned out to run more than their proof covers.
        self._forked_tasks: set[str] = set()
        self._busy_runner: RunnerLink | None = None
        self._child_requests = ChildRequests(self.folder)
        # The batch, while its attempt waits for the scheduler's response.
        self._suspended: Generator[bytes, None, EncodedReply] | None = None
        self._runners = self._new_runners(None)
        if not (self._request.num_workers or self._problem):
            self._runners.warm_up()
        signal.signal(signal.SIGTERM, self._on_sigterm)
        self.folder.write_identity(Identity.of_this_process(self._request.memory))

    def get_ready(self) -> bytes:
        address, port = self._context.address, 0
        if self._request.num_workers:
            self._kept_port = reserve_port()
            port = self._kept_port.getsockname()[1]
        taken = self._context.await_devices(self.folder)
        actor_id, devices = self._context.ray_actor_id, self._environment[DEVICES]
        return msgspec.msgpack.encode(WorkerReady(actor_id, self._problem, devices, address, port, taken))

    def run(self, call: bytes) -> bytes:
        """Run a batch, or go on with one whose attempt has made a request, and return the encoded `Reply`.

        An empty batch is how a new leader takes over the last one.
        """
        is_response = call.startswith(RESPONSE_MARK)
        batch, self._suspended = self._suspended, None
        if batch:
            self._child_requests.respond(call.removeprefix(RESPONSE_MARK) if is_response else FORGOTTEN)
        else:
            batch = self._run_batch([] if is_response else decode_batch(call))
        try:
            reply = EncodedReply([], True, [], False, child_request=next(batch))
            self._suspended = batch
        except StopIteration as end:
            reply = end.value
        return msgspec.msgpack.encode(reply)

    def _run_batch(self, assignments: list[Assignment]) -> Generator[bytes, None, EncodedReply]:
        """Run a batch. Like the methods that it calls, it yields each request about child tasks."""
        outcomes: list[Raw] = []
        self._handed_back: list[int] = []
        if assignments:
            self._journal.make_room()
        for assignment in assignments:
            if (rank := assignment.orders[0].rank) and self._kept_port:
                self._kept_port.close()
                self._runners = self._new_runners(rank)
            if not (yield from self._run_assignment(assignment, outcomes)):
                break
        self._context.show_work(None)
        return EncodedReply(outcomes, self._is_reusable, self._handed_back, self._node.draining.exists())

    def _attempts_environment(self) -> dict[str, str]:
        request, environment = self._request, self._context.environment()
        # The node's GPUs are numbered within those that it was given.
        visible = environment.get(DEVICES)
        names = (visible.split(",")[device] if visible else str(device) for device in self._spec.devices)
        if request.num_cpus or request.num_workers:
            environment["OMP_NUM_THREADS"] = str(max(int(request.num_cpus), 1))
        if self._spec.devices:
            # NVML's order. By itself, CUDA would number the fastest card first.
            environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        return environment | self._tasks_variables | {DEVICES: ",".join(names)}

    def _watch_share(self) -> GpuSharing:
        folder = self._node.shared_gpus / str(self._spec.devices[0])
        return GpuSharing(folder, self._spec.id, self._environment[DEVICES], self._request, self._write_line)

    def _write_line(self, text: str) -> None:
        self._capture.write(storable(f"{text}\n"))

    def _new_runners(self, rank: Rank | None) -> Runners:
        variables = {children.WORKER_VARIABLE: str(self.folder.path), **(rank.environment if rank else {})}
        environment = self._environment | {DEVICES: variables.pop(DEVICES, self._environment[DEVICES])}
        pool = TemplatePool(self._node, environment, sorted(variables), self._context.anchor)
        hooks = (self._context.import_hook(self.folder, environment[DEVICES]), rendezvous.HOOK if rank else None)
        mode: RunnerMode = "reload" if rank else "share"
        if self._request.replicas:
            mode = "replica"
        spec = RunnerSpec(
            self._config,
            self._context.node_id,
            self._spec.id,
            mode,
            variables,
            tuple(filter(None, hooks)),
        )
        return Runners(self._node, self.folder, self._working_folders, pool, spec)

    def _run_assignment(self, assignment: Assignment, outcomes: list[Raw]) -> Generator[bytes, None, bool]:
        """Run an assignment's attempts and add their outcomes. False if none may follow: by a revocation, or a full
        reply.
        """
        is_restart, failed_runners = False, 0
        while assignment.orders and self._is_reusable:
            self._context.show_work(assignment)
            try:
                if failed_runners >= MOST_FAILED_RUNNERS:
                    raise RayflowError("Each process that was started for the attempt ended before it could begin")
                env = self._run_environments.of(assignment)
                # A template is of no use if one of its libraries has read a file that keeps changing, or one that the
                # snapshot has its own version of.
                preload = failed_runners < MOST_FAILED_RUNNERS - 1
                # A worker with a request of its own keeps no other DAG waiting by being slow to load.
                may_hand_back = self._spec.sched_class.is_plain and not is_restart
                link, profile = self._runners.find(assignment, env, preload=preload, may_hand_back=may_hand_back)
            except NoLoadSlot:
                self._handed_back += (order.attempt_id for order in assignment.orders)
                break
            except Exception as error:
                finished = self._fail_unstarted(assignment, error, is_restart=is_restart)
                step = Next.CONTINUE if finished else Next.STOP
            else:
                finished, step = yield from self._call(link, profile, assignment, is_restart=is_restart)
            outcomes += finished
            if step is Next.STOP or sum(map(len, outcomes)) >= REPLY_BYTES:
                return False
            is_restart = step is Next.RESTART
            failed_runners = 0 if finished else failed_runners + 1
            assignment = replace(assignment, orders=assignment.orders[len(finished) :])
        return self._is_reusable

    def _call(
        self, link: RunnerLink, profile: FileProfile, assignment: Assignment, *, is_restart: bool
    ) -> Generator[bytes, None, tuple[list[Raw], Next]]:
        """Give a runner the assignment, and finish whatever attempt it leaves to the worker."""
        fetched = {key: sent for key, sent in self._inputs.of(assignment).items() if key not in link.inputs}
        link.inputs.extend(fetched)
        must_fork = task_key(assignment.run.dag_id, assignment.task_id) in self._forked_tasks
        if self._gpus:
            self._gpus.reset()
        if self._sharing:
            name = instance_name(assignment.task_id or "", assignment.orders[0].map_index)
            self._sharing.begin(f"{assignment.run.dag_id}.{name} ({assignment.run.run_id})", link.pid)
        self._oom_kills.forget_earlier()
        self._busy_runner = link
        work = Work(assignment, list(fetched.values()), must_fork, is_restart, profile.variables)
        done = yield from link.call(work, self._child_requests)
        self._busy_runner = None
        if done and done.is_outdated:
            self._runners.outdate(assignment, link, profile)
            return done.outcomes, Next.RESTART if is_restart and not done.outcomes else Next.CONTINUE
        if done and not done.has_unfinished_attempt:
            return done.outcomes, Next.CONTINUE if len(done.outcomes) == len(assignment.orders) else Next.STOP
        exit_code = done.exit_code if done else self._runners.end(link)
        journaled = read_journal(self.folder)
        started = (order.attempt_id for order in assignment.orders)
        finished = [Raw(journaled.finished[attempt_id]) for attempt_id in started if attempt_id in journaled.finished]
        if journaled.running and done is None and exit_code is None:
            children.kill_orphans(journaled.processes(), str(self.folder.path))
        has_process_ended = done is None or exit_code is not None
        written = self._working_folders.reset() if has_process_ended else []
        if journaled.running is None:
            return finished, Next.CONTINUE
        if (outcome := self._outcome_left(assignment, journaled, exit_code, done)) is None:
            return finished, Next.RESTART
        if written:
            self._capture.write(storable(describe_removal(written)))
        return [*finished, self._finish(outcome)], Next.CONTINUE

    def _outcome_left(
        self, assignment: Assignment, journaled: JournalState, exit_code: int | None, done: Done | None
    ) -> Outcome | None:
        """The outcome of the attempt that a runner has left in the journal. None if its task was not begun."""
        if journaled.result is None:
            return self._outcome_of_death(journaled, exit_code, done.peak_growth if done else 0)
        result = msgspec.msgpack.decode(journaled.result, type=Result)
        if result.outcome is None:
            self._runners.unlearn(assignment)
            self._capture.clear()
        elif exit_code:
            self._capture.write(
                f"The task had returned, but its process did not end by itself: {children.describe_exit(exit_code)}. "
                "Its threads and exit handlers get [core] task_success_overtime seconds to finish.\n"
            )
        if result.imports:
            with suppress(OSError):  # It is only about speed.
                self._runners.learn(assignment, result.imports)
        if result.needs_fork:
            self._forked_tasks.add(task_key(assignment.run.dag_id, assignment.task_id))
        return result.outcome

    def _outcome_of_death(self, journaled: JournalState, exit_code: int | None, peak_growth: int) -> Outcome:
        outcome = journaled.outcome_if_died()
        how = "it was killed or crashed" if exit_code is None else children.describe_exit(exit_code)
        outcome.error = f"The worker died: {how}."
        if exit_code not in (None, -signal.SIGKILL, -signal.SIGTERM):
            return outcome
        holding = shares.recorded_holding(self.folder, outcome.attempt_id)
        if holding and holding.is_victim:
            outcome.cause, outcome.error = holding.death_reason()
            return outcome
        if exit_code != -signal.SIGTERM and self._oom_kills.has_risen():
            request = self._request.memory
            holding = holding or shares.Holding(outcome.attempt_id, 0, request, request or shares.SMALLEST_SHARE)
            # The kernel came first, so the attempt has grown since the node agent last looked, if that ever did.
            holding.held = max(holding.held, peak_growth)
            outcome.cause, outcome.error = holding.death_reason()
        time.sleep(OUTLIVING_SECONDS)
        return outcome

    def _fail_unstarted(self, assignment: Assignment, error: Exception, *, is_restart: bool) -> list[Raw]:
        """Fail the next attempt, since its code could not be fetched or no process could be started for it."""
        attempt_id, now = assignment.orders[0].attempt_id, datetime.now(UTC)
        if not (is_restart or self._journal.try_start(attempt_id, now.timestamp())):
            return []
        cause = error if isinstance(error, RayflowError) else f"{type(error).__name__}: {error}"
        summary = storable(f"The attempt could not be started on {socket.gethostname()}. {cause}")
        self._capture.write(f"{summary}\n")
        outcome = Outcome(attempt_id, TaskState.FAILED, cause=Cause.EXCEPTION, error=summary, notified=False)
        outcome.started_at = now
        return [self._finish(outcome)]

    def _finish(self, outcome: Outcome) -> Raw:
        # The scheduler may not know yet that the node is going, and would send the task straight back.
        self._is_reusable &= outcome.cause is not Cause.PREEMPTED
        if self._gpus and outcome.usage:
            outcome.usage.gpu_utilization, outcome.usage.peak_gpu_memory = self._gpus.read()
        if self._sharing and (finding := self._sharing.end(outcome.error)):
            self._write_line(finding)
            outcome.error = storable(f"{outcome.error}\n{finding}")
        masker = recorded_secrets(self.folder)
        outcome.log = self._capture.publish(outcome.attempt_id, masker, self._storage)
        finished = self._journal.finish(outcome)
        self._capture.clear()
        # A replica may print a secret that an earlier attempt fetched.
        if not self._request.replicas:
            self.folder.secrets.unlink(missing_ok=True)
        return finished

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._is_reusable = False
        if self._busy_runner:
            with suppress(ProcessLookupError):
                os.kill(self._busy_runner.pid, number)
