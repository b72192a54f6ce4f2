"""A worker's runners: which one takes an assignment, and the worker's end of each."""

import fcntl
import os
import socket
import time
from collections import OrderedDict, deque
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rayflow.model.errors import RayflowError
from rayflow.model.protocol.work import Assignment
from rayflow.settings import settings
from rayflow.worker.child_requests import ChildRequests
from rayflow.worker.folders import NodeFolder, TemplateFolder, WorkerFolder
from rayflow.worker.inputs import KEPT_INPUTS, InputKey
from rayflow.worker.load_slots import load_slot
from rayflow.worker.messages import Done, FileProfile, Imports, Loaded, RunnerSpec, Work, task_key
from rayflow.worker.preload import profiles
from rayflow.worker.template_pool import TemplatePool, digest
from rayflow.worker.working_folders import WorkingFolders

KEPT_RUNNERS = 8
# A template gives up each slow import by itself, but several may add up.
TEMPLATE_SECONDS = 120
ENDING_SECONDS = 30
# How many times as long a load may take while it is studied.
STUDY_SLOWNESS = 6
# A file whose Variables keep changing is studied no more often than this.
RESTUDY_SECONDS = 60

# A file's profile, the libraries of the template, and whether attempts were meant to share a load.
LinkKey = tuple[Path, Imports, bool]

decode_done = msgspec.msgpack.Decoder(Done).decode


class RunnerLink:
    """The worker's end of one runner."""

    def __init__(self, template: TemplateFolder, requests: socket.socket, liveness_lock: int, spec: RunnerSpec) -> None:
        """Have a template fork a runner. Raises `EOFError` or `OSError` if the template is gone or silent."""
        self.template, self.watched = template, spec.watched
        # The large inputs that it has been sent.
        self.inputs: deque[InputKey] = deque(maxlen=KEPT_INPUTS)
        self._used_at = 0.0
        (self._connection, their_connection), (self._control, their_control) = Pipe(), Pipe()
        with requests, their_connection, their_control:
            requests.settimeout(TEMPLATE_SECONDS)
            socket.send_fds(requests, [b"."], [their_connection.fileno(), liveness_lock, their_control.fileno()])
        self._connection.send_bytes(msgspec.msgpack.encode(spec))
        self.pid = int(_receive(self._control, TEMPLATE_SECONDS))

    def await_load(self, slowness: float = 1) -> Loaded:
        try:
            answer = _receive(self._connection, slowness * settings().core.dagbag_import_timeout)
        except (EOFError, OSError):
            return Loaded(is_shared=False)
        return msgspec.msgpack.decode(answer, type=Loaded)

    def is_retired(self) -> bool:
        """Whether its template is retired. Asking also counts as a use of the template."""
        if time.monotonic() - self._used_at < 1:
            return False
        self._used_at = time.monotonic()
        return not self.template.touch()

    def call(self, work: Work, requests: ChildRequests) -> Generator[bytes, None, Done | None]:
        """Give the runner work, yield its requests about child tasks, and return what it did. None if it has ended."""
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(work))
            while (request := requests.next_before(self._connection.fileno())) is not None:
                yield request
            return decode_done(self._connection.recv_bytes())
        except (EOFError, OSError):
            return None

    def end(self) -> int | None:
        """End the runner and its descendants, and return its exit code. None if its template is not there to tell."""
        with self._connection, self._control, suppress(EOFError, OSError):
            if not self._control.poll():
                with socket.fromfd(self._control.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as control:
                    control.shutdown(socket.SHUT_WR)
            return int(_receive(self._control, ENDING_SECONDS))
        return None


def _receive(connection: Connection, seconds: float) -> bytes:
    if not connection.poll(seconds):
        raise TimeoutError(f"no answer came for {seconds:g} s")
    return connection.recv_bytes()


class Runners:
    """Keeps a worker's few most recent runners, and finds or starts the one for each assignment."""

    def __init__(
        self, node: NodeFolder, folder: WorkerFolder, code: WorkingFolders, pool: TemplatePool, spec: RunnerSpec
    ) -> None:
        """`spec` has what is the same for all of them. Its mode is `share`, or else the only one allowed."""
        self._node, self._folder, self._code, self._spec = node, folder, code, spec
        # The second is that of the latest assignment, whose run may have variables of its own.
        self._plain_pool = self._pool = pool
        self._links: OrderedDict[LinkKey, RunnerLink] = OrderedDict()
        self._never_preloaded: set[Imports] = set()
        # Templates keep this open, and so locked, for as long as any process of this worker's attempts lives.
        self._liveness_lock = folder.liveness_lock.open("a")
        fcntl.flock(self._liveness_lock, fcntl.LOCK_SH)
        self._place: tuple[tuple[str, str, str, str], Path] | None = None

    def warm_up(self, imports: Imports = ()) -> None:
        if requests := self._pool.connect(self._pool.key(), imports):
            requests.close()

    def find(
        self, assignment: Assignment, env: dict[str, str], *, preload: bool, may_hand_back: bool
    ) -> tuple[RunnerLink, FileProfile]:
        """The runner for an assignment, which is started if need be, and the profile of its file.

        Without `preload`, its attempts and all later ones with the same libraries do their own importing. With
        `may_hand_back`, it raises `NoLoadSlot` in place of loading a slow file that enough other workers are loading.
        """
        if env != self._spec.run_environment:
            self._pool, self._spec = self._plain_pool.with_variables(env), replace(self._spec, run_environment=env)

        def slot(name: str, *, is_needed: bool = True) -> AbstractContextManager[None]:
            return load_slot(self._node.load_slots, name) if may_hand_back and is_needed else nullcontext()

        # Even for a runner that has loaded it, since its copy may have gone to another snapshot meanwhile.
        with slot(assignment.run.snapshot_id, is_needed=not self._code.has(assignment.run.snapshot_id)):
            self._code.prepare(assignment)
        key = self._pool.key()
        if self._spec.mode == "replica":
            link = next(iter(self._links.values()), None) or self._add(key, (Path(), (), False), assignment, self._spec)
            return link, FileProfile()
        path = self._profile_path(key, assignment)

        if (profile := profiles.read_profile(path)) is None:
            with slot(path.name):
                profile = profiles.read_profile(path) or self._study(key, path, assignment)
        imports = profile.imports_for(task_key(assignment.run.dag_id, assignment.task_id))
        if not preload:
            self._never_preloaded.add(imports)
        if imports in self._never_preloaded:
            imports = ()
        # A cached task has to see for itself what its file reads.
        must_see_load = profile.watched and assignment.orders[0].cache
        may_share = profile.is_load_proved and self._spec.mode == "share" and not must_see_load
        place = path, imports, may_share
        if (known := self._links.get(place)) and not known.is_retired():
            self._links.move_to_end(place)
            return known, profile
        if may_share:
            with slot(path.name):
                link = self._add(key, place, assignment, replace(self._spec, watched=profile.watched))
                if link.await_load().is_shared:
                    return link, profile
            self._abandon(link)
        return self._add(key, place, assignment, replace(self._spec, mode="reload")), profile

    def learn(self, assignment: Assignment, imports: Imports) -> None:
        """Add to a task's profile what an attempt has imported besides what its template had."""
        path = self._profile_path(self._pool.key(), assignment)
        if (profile := profiles.read_profile(path)) is None:
            return
        task = task_key(assignment.run.dag_id, assignment.task_id)
        known = profile.imports_for(task)
        if new := tuple(one for one in imports if one not in known):
            first = profile.twins.get(task, task)
            task_imports = profile.task_imports | {first: profile.task_imports.get(first, ()) + new}
            profiles.write_profile(path, replace(profile, task_imports=task_imports))
            self.warm_up(known + new)

    def unlearn(self, assignment: Assignment) -> None:
        """Reset a file's profile, since its loading has turned out not to do the same each time."""
        first = profiles.first_profile(self._code.prepare(assignment), assignment.run.file)
        profiles.write_profile(self._profile_path(self._pool.key(), assignment), first)

    def outdate(self, assignment: Assignment, link: RunnerLink, profile: FileProfile) -> None:
        """End a runner whose load read a Variable that has changed. Attempts load the file until its next study."""
        self.end(link)
        expired = replace(profile, is_load_proved=False, watched=None, expires_at=profile.studied_at + RESTUDY_SECONDS)
        if link.watched == profile.watched:
            profiles.write_profile(self._profile_path(self._pool.key(), assignment), expired)

    def end(self, link: RunnerLink) -> int | None:
        self._links = OrderedDict((key, other) for key, other in self._links.items() if other is not link)
        code = link.end()
        self._folder.stubs(link.pid).unlink(missing_ok=True)
        return code

    def _abandon(self, link: RunnerLink) -> None:
        """End a runner, and discard what its loading printed or wrote, which belongs to no attempt."""
        self.end(link)
        self._code.reset()
        if self._folder.output.stat().st_size:
            os.truncate(self._folder.output, 0)

    def _profile_path(self, key: str, assignment: Assignment) -> Path:
        subject = key, assignment.run.snapshot_id, assignment.run.file, assignment.run.team or ""
        if self._place is None or self._place[0] != subject:
            self._place = subject, self._node.profiles / digest(subject)
        return self._place[1]

    def _study(self, key: str, path: Path, assignment: Assignment) -> FileProfile:
        first = profiles.first_profile(self._code.prepare(assignment), assignment.run.file)
        link = self._add(key, (path, first.load_imports, True), assignment, replace(self._spec, mode="study"))
        loaded = link.await_load(STUDY_SLOWNESS)
        if not (loaded.is_shared and self._spec.mode == "share"):
            self._abandon(link)
        # The cause may pass, such as an attempt that was revoked while its file read a Variable.
        profile = replace(first, expires_at=time.time() + RESTUDY_SECONDS)
        if loaded.profile:
            imports = dict.fromkeys(first.load_imports + loaded.profile.load_imports)
            profile = replace(loaded.profile, load_imports=tuple(imports), studied_at=time.time())
            link.watched = profile.watched
        profiles.write_profile(path, profile)
        return profile

    def _add(self, key: str, place: LinkKey, assignment: Assignment, spec: RunnerSpec) -> RunnerLink:
        if replaced := self._links.get(place):
            self.end(replaced)
        if len(self._links) >= KEPT_RUNNERS:
            self.end(next(iter(self._links.values())))
        root = self._code.prepare(assignment)
        spec = replace(spec, root=str(root), file=assignment.run.file, token=assignment.orders[0].token)
        # A template may end just as it is asked. Failing that, one with no libraries does as well, only slower.
        for preloaded in (place[1], (), ()):
            template = self._pool.find(key, preloaded)
            with suppress(EOFError, OSError):
                if requests := self._pool.connect(key, preloaded):
                    link = self._links[place] = RunnerLink(template, requests, self._liveness_lock.fileno(), spec)
                    return link
        raise RayflowError(f"Its Python process failed as it started:\n{template.last_output()}")
