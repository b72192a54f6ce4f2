"""Sharing the server's threads, connections and memory between clients, so that none of them can take it all.

Requests are grouped in three levels: by client, then by route, then by subject, which is usually a DAG. The last is a
flow. The next request to work is one of the client, the route and the flow that have lately had the least time.
All of this runs on the event loop, and so needs no locks.
"""

import asyncio
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from starlette.exceptions import HTTPException

# Fewer than the database's pool has connections, so that no thread waits for one and the health check finds one.
MOST_WORKING, MOST_WORKING_OF_A_CLIENT = 12, 8
# Threads share one interpreter, so more of a backlog at once would slow all the rest and end no sooner itself.
MOST_OF_BACKLOGS, MOST_OF_A_CLIENTS_BACKLOG = 4, 2
# A flow whose last request took less always gets one place.
QUICK_SECONDS = 0.25
HALF_LIFE_SECONDS = 2
LONGEST_WAIT_SECONDS = 60
# Open requests include those that wait for a run. Past the second number, only flows that have few get another.
MOST_OPEN_IN_A_FLOW, CROWDED, FEW_OPEN, MOST_OPEN = 2000, 4000, 4, 6000
REMEMBERED_REQUESTS = 2000


def busy(cause: str) -> HTTPException:
    return HTTPException(429, f"{cause}. Try again shortly, with fewer requests at once.", {"Retry-After": "1"})


class FlowKey(NamedTuple):
    client: str
    route: str
    subject: str


@dataclass(eq=False)
class _Share:
    """What a client, one of its routes or one of its flows has of the server."""

    open: int = 0
    # Waiting for a turn, or having one.
    active: int = 0
    working: int = 0
    working_from_backlog: int = 0
    # Of its last request.
    is_quick: bool = False
    had_small_reply: bool = False
    seconds: float = 0
    as_of: float = 0
    queue: deque["Turn"] = field(default_factory=deque)

    def recent_seconds(self, now: float) -> float:
        return float(self.seconds * 0.5 ** ((now - self.as_of) / HALF_LIFE_SECONDS))


@dataclass(eq=False)
class Turn:
    """A request's claim to work. It gives that up whenever it waits for its client, or for a run."""

    client: _Share
    route: _Share
    flow: _Share
    is_read: bool
    # Only one request with a large body works at a time, since that takes many times its size in memory.
    is_bulky: bool = False
    # Whether its client had no other request for the route when it came.
    came_alone: bool = False
    is_from_backlog: bool = False
    began: float | None = None
    granted: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def shares(self) -> tuple[_Share, ...]:
        return self.client, self.route, self.flow


class Admission:
    def __init__(self) -> None:
        self._all = _Share()
        self._shares: WeakValueDictionary[tuple[str, ...], _Share] = WeakValueDictionary()
        # These keep the shares of recent requests alive.
        self._recent: deque[tuple[_Share, ...]] = deque(maxlen=REMEMBERED_REQUESTS)
        self._waiting_flows: dict[_Share, None] = {}
        self._has_bulky = False

    def open(self, key: FlowKey, *, is_read: bool = False) -> Turn:
        client, route, flow = (self._shares.setdefault(key[:level], _Share()) for level in (1, 2, 3))
        most = 0 if self._all.open >= MOST_OPEN else FEW_OPEN if self._all.open >= CROWDED else MOST_OPEN_IN_A_FLOW
        if flow.open >= most:
            raise busy("Too many requests like this one are open")
        self._all.open += 1
        flow.open += 1
        return Turn(client, route, flow, is_read)

    def close(self, turn: Turn) -> None:
        self.release(turn)
        self._all.open -= 1
        turn.flow.open -= 1
        self._recent.append(turn.shares)

    async def acquire(self, turn: Turn, patience: float | None = LONGEST_WAIT_SECONDS) -> None:
        if turn.began is not None:
            return
        turn.came_alone = not turn.route.active
        turn.route.active += 1
        turn.granted.clear()
        turn.flow.queue.append(turn)
        self._waiting_flows[turn.flow] = None
        self._grant([turn.flow])
        try:
            async with asyncio.timeout(patience):
                await turn.granted.wait()
        except TimeoutError:
            raise busy(f"The request waited {patience:g} s behind others") from None
        finally:
            if turn.began is None:
                turn.route.active -= 1
                self._leave_queue(turn)

    def release(self, turn: Turn) -> None:
        if turn.began is None:
            return
        now = time.monotonic()
        seconds, turn.began = now - turn.began, None
        self._count(turn, -1)
        turn.route.active -= 1
        turn.flow.is_quick = seconds < QUICK_SECONDS
        for share in turn.shares:
            share.seconds, share.as_of = share.recent_seconds(now) + seconds, now
        turn.is_bulky = False  # Its body has been dealt with.
        self._grant(list(self._waiting_flows))

    def _grant(self, flows: list[_Share]) -> None:
        now = time.monotonic()
        while ready := [flow.queue[0] for flow in flows if flow.queue and self._may_start(flow.queue[0])]:
            turn = min(ready, key=lambda turn: [share.recent_seconds(now) + share.working for share in turn.shares])
            self._leave_queue(turn)
            turn.is_from_backlog, turn.began = _is_backlog(turn), now
            self._count(turn, 1)
            turn.granted.set()

    def _may_start(self, turn: Turn) -> bool:
        if self._all.working >= MOST_WORKING or turn.client.working >= MOST_WORKING_OF_A_CLIENT:
            return False
        if turn.is_bulky and self._has_bulky:
            return False
        # A large reply takes many times its size to make, and nothing in a request tells that it will have one.
        if turn.is_read and turn.flow.working and not turn.flow.had_small_reply:
            return False
        return not _is_backlog(turn) or (
            self._all.working_from_backlog < MOST_OF_BACKLOGS
            and turn.client.working_from_backlog < MOST_OF_A_CLIENTS_BACKLOG
        )

    def _count(self, turn: Turn, change: int) -> None:
        for share in (self._all, *turn.shares):
            share.working += change
            share.working_from_backlog += change * turn.is_from_backlog
        if turn.is_bulky:
            self._has_bulky = change > 0

    def _leave_queue(self, turn: Turn) -> None:
        turn.flow.queue.remove(turn)
        if not turn.flow.queue:
            del self._waiting_flows[turn.flow]


def _is_backlog(turn: Turn) -> bool:
    return bool(turn.flow.working) or not (turn.came_alone or turn.flow.is_quick)


class ByteBudget:
    """Bytes that are held for clients. One that holds none may take more than its part, so any size fits at last."""

    def __init__(self, most: int, most_of_a_client: int) -> None:
        self._most, self._most_of_a_client = most, most_of_a_client
        self._held: Counter[str] = Counter()

    def take(self, client: str, size: int, own: int) -> bool:
        """`own` is what the same request has taken already."""
        others = self._held[client] - own
        if self._held.total() - own >= self._most or (others and others + own + size > self._most_of_a_client):
            return False
        self._held[client] += size
        return True

    def give_back(self, client: str, size: int) -> None:
        self._held[client] -= size
        if not self._held[client]:
            del self._held[client]
