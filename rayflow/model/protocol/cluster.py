"""Nodes, the workers that run attempts on them, and what the scheduler asks of a node's agent."""

from typing import NamedTuple

from msgspec import Raw, Struct

from rayflow.model.cards import GPU_MEMORY_LABEL, card_memory
from rayflow.model.protocol.work import Outcome, Progress, Usage
from rayflow.model.resources import ResourceRequest
from rayflow.model.states import Cause
from rayflow.version import __version__

DEFAULT_QUEUE = "default"
ACCELERATOR_LABEL = "ray.io/accelerator-type"


class DeathReason(NamedTuple):
    """Why an attempt died, and what to tell its user."""

    cause: Cause
    error: str


# On an attempt that nothing shows to have exceeded its share.
EVICTED = DeathReason(Cause.EVICTED, "The attempt's worker was killed, since its node ran out of memory.")


class NodeInfo(Struct, frozen=True):
    """A node, as its executor lists it."""

    id: str
    # By Ray's names, such as CPU, GPU and memory.
    resources: dict[str, float]
    labels: dict[str, str] = {}
    name: str = ""
    # What other users of the cluster have left free, where that is known.
    available: dict[str, float] | None = None
    is_draining: bool = False
    # On an installation of one machine there is nowhere else to send a task.
    serves_every_queue: bool = False
    # An autoscaler started it, and gives it back once nothing runs there.
    is_removable: bool = False
    # Whether a worker can be put in a container there, which it cannot in a pod.
    runs_containers: bool = True
    # In bytes, of the smallest of its GPUs, where its driver has said.
    gpu_memory: int | None = None

    @property
    def cpus(self) -> float:
        return self.resources.get("CPU", 0)

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0))

    @property
    def accelerator_type(self) -> str | None:
        named = (name.partition(":")[2] for name in self.resources if name.startswith("accelerator_type:"))
        return self.labels.get(ACCELERATOR_LABEL) or next(named, None)

    @property
    def card_memory(self) -> int | None:
        """The memory by which its GPUs are shared out. None if nothing tells."""
        return card_memory(self.gpu_memory, self.labels.get(GPU_MEMORY_LABEL), self.accelerator_type)


class Tenant(Struct, frozen=True, cache_hash=True):
    """Whose work holds a worker's resources, and on what terms."""

    team: str | None = None
    # Set only for GPUs. At all else users take turns within the same workers.
    user: str | None = None
    # That of the run.
    priority: int = 0
    is_preemptible: bool = False
    execution_timeout: float | None = None


class SchedulingClass(Struct, frozen=True, cache_hash=True):
    """What a worker is for: an executor, a resource request and a queue. Attempts of one class can share a worker."""

    executor: str
    request: ResourceRequest = ResourceRequest()
    queue: str = DEFAULT_QUEUE
    # Set for an actor's replicas, which keep their code and variables. Only runs that have the same share them.
    replica_key: str | None = None
    # Its workers are kept for DAGs that have none, while others keep all the usual ones busy.
    is_spare: bool = False
    # Set for child tasks whose ancestors hold resources, which they may use while those wait.
    family: str | None = None
    # Set if the request reserves something.
    tenant: Tenant = Tenant()

    @property
    def spare(self) -> "SchedulingClass":
        return SchedulingClass(self.executor, self.request, self.queue, is_spare=True)

    @property
    def is_plain(self) -> bool:
        return self.request == ResourceRequest()

    @property
    def is_single_use(self) -> bool:
        """Whether a worker ends with its first attempt, as those of a gang do."""
        return bool(self.request.num_workers)


class Shortage(Struct, frozen=True):
    """The workers, or gangs, of one scheduling class for which the cluster should grow."""

    sched_class: SchedulingClass
    count: int
    # The nodes that have room for some of a gang's ranks.
    nodes_with_room: frozenset[str] = frozenset()


class Outlook(Struct, frozen=True):
    """Whether a node is coming for a shortage, as a sentence."""

    text: str
    # None ever will, so the tasks fail.
    is_final: bool = False


class NodeConfig(Struct, frozen=True):
    """All that a node's agent and workers are told. There are no credentials in it."""

    # The installation's, which keeps its files and actors apart from any other's.
    name: str
    storage_url: str
    api_url: str
    # The scheduler's settings as environment variables, for nodes that do not inherit them.
    environment: dict[str, str] = {}
    # Whether nodes may be other machines than the scheduler's.
    is_remote: bool = False
    # The scheduler's release of Rayflow.
    version: str = __version__

    @property
    def storage_marker(self) -> str:
        """A file that the scheduler writes, by which a node can tell that it sees the same storage."""
        return f"installations/{self.name}"


class WorkerSpec(Struct, frozen=True):
    """A worker to start."""

    id: str
    sched_class: SchedulingClass
    # That of the leader which starts it. Each leader has a higher one than all before it.
    term: int
    devices: tuple[int, ...] = ()
    # Its resources are held by another worker, whose attempt waits for a child task.
    is_borrowing: bool = False
    # How much of its devices it has, in all.
    gpus: float = 0


class WorkerReady(Struct, frozen=True):
    """What a worker says once it has started."""

    ray_actor_id: str | None = None
    # Why it is of no use.
    problem: str | None = None
    # Its CUDA_VISIBLE_DEVICES.
    devices: str = ""
    # For a rank of a gang: where the others can reach it, and a port that it has kept free.
    address: str = ""
    port: int = 0
    # Those of its GPUs that Ray has given to someone else. With any, it is of no use.
    taken_devices: tuple[int, ...] = ()


class Reply(Struct, array_like=True):
    """A worker's answer to a batch. An attempt without an outcome did not start, and never will."""

    outcomes: list[Outcome]
    is_reusable: bool
    # Among those without one: the attempts whose file other workers are busy loading.
    handed_back: list[int] = []
    is_draining: bool = False
    # An encoded `ChildRequest`. With one, the batch is not over, and the rest of the reply says nothing.
    child_request: bytes | None = None


class EncodedReply(Struct, array_like=True):
    """A `Reply` whose outcomes were already encoded for the journal."""

    outcomes: list[Raw]
    is_reusable: bool
    handed_back: list[int]
    is_draining: bool
    child_request: bytes | None = None


class WorkerQuery(Struct):
    """Asks what became of a worker's attempts. Those behind a running one are revoked, to run elsewhere."""

    worker: str
    attempt_ids: list[int]
    # The `journal_size` of the last answer, which spares repeating what it said.
    known_size: int | None = None
    # Revoke whatever has not started, even if nothing has.
    revoke: bool = False
    # Send SIGTERM if one of these is running.
    stop: list[int] = []
    kill: bool = False
    # Tell the running attempt that it is preempted, in these words, and start no other.
    notice: str | None = None


class Notice(Struct):
    """That a worker is preempted: the sentence for its user, and how long ago its node was told."""

    text: str
    seconds: float


class Saves(Struct, frozen=True):
    """Of an attempt that uses its checkpoint."""

    # Since it last saved, or first used its checkpoint.
    seconds: float
    # How long the last save took to come. None before the first.
    interval: float | None


class WorkerStatus(Struct):
    """A node agent's answer to a `WorkerQuery`."""

    worker: str
    is_alive: bool
    is_stopped: bool = False
    is_sleeping: bool = False
    was_signalled: bool = False
    journal_size: int = 0
    progress: Progress | None = None
    # How much of its `execution_timeout` that attempt has used, perhaps under earlier leaders.
    timed_seconds: float = 0
    outcomes: list[Outcome] = []
    revoked: list[int] = []
    # For a dead worker: the outcome of the attempt that it was running, and how it ended, where that is known.
    interrupted: Outcome | None = None
    exit: str | None = None
    was_out_of_memory: bool = False
    # What follows if it died for lack of memory.
    memory_reason: DeathReason = EVICTED
    # Set while the running attempt is filling its node: what follows if the whole node dies now.
    suspicion: DeathReason | None = None
    # Its node agent is newer than it is, so they may have been killed together.
    predates_agent: bool = False
    # Of the running attempt: how long ago it last showed progress, and what its process has used in all.
    quiet_seconds: float = 0
    usage: Usage | None = None
    saves: Saves | None = None
    notice: Notice | None = None


class AgentRequest(Struct):
    queries: list[WorkerQuery] = []
    # Workers whose outcomes are all committed: end them and delete their files.
    release: list[str] = []
    list_workers: bool = False
    packages: list[str] = []


class AgentReply(Struct):
    statuses: list[WorkerStatus]
    # If they were asked for: the term of each worker on the node, by its id.
    workers: dict[str, int]
    is_short_of_memory: bool
    # Whether the node has each that was asked about.
    packages: dict[str, bool] = {}
    is_draining: bool = False


class PackageNeed(Struct, frozen=True):
    """What a task surely imports. Its scheduling class names no executor if the task is for the default one."""

    task_id: str
    sched_class: SchedulingClass
    packages: tuple[str, ...]


class PackageAnswer(Struct):
    # A sentence for each task that could be sent to a node which lacks something.
    problems: list[str]
    # Some nodes have yet to say, so the question is to be put again.
    is_pending: bool
