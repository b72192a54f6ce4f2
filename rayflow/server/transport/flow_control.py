"""Flow control: sharing the server's threads, connections and memory, so that no client can take them all.

A request works only while it has one of a few slots. Requests are grouped in three levels: by client, then by route,
then by subject, which is usually a DAG. The last is a flow. The next slot goes to the client, the route and the flow
that have lately had the least time. All of this runs on the event loop, and so needs no locks.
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
    # Waiting for a slot, or having one.
    active: int = 0
    working: int = 0
    working_from_backlog: int = 0
    # Of its last request.
    is_quick: bool = False
    had_small_reply: bool = False
    seconds: float = 0
    as_of: float = 0
    queue: deque["Ticket"] = field(default_factory=deque)

    def recent_seconds(self, now: float) -> float:
        return float(self.seconds * 0.5 ** ((now - self.as_of) / HALF_LIFE_SECONDS))


@dataclass(eq=False)
class Ticket:
    """An open request's place in flow control. It gives up its slot whenever it waits for its client, or for a run."""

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


class FlowControl:
    """Grants slots to requests, fairly between clients, routes and flows."""

    def __init__(self) -> None:
        self._all = _Share()
        self._shares: WeakValueDictionary[tuple[str, ...], _Share] = WeakValueDictionary()
        # These keep the shares of recent requests alive.
        self._recent: deque[tuple[_Share, ...]] = deque(maxlen=REMEMBERED_REQUESTS)
        self._waiting_flows: dict[_Share, None] = {}
        self._has_bulky = False

    def open(self, key: FlowKey, *, is_read: bool = False) -> Ticket:
        client, route, flow = (self._shares.setdefault(key[:level], _Share()) for level in (1, 2, 3))
        most = FEW_OPEN if self._all.open >= CROWDED else MOST_OPEN_IN_A_FLOW
        if self._all.open >= MOST_OPEN or flow.open >= most:
            raise busy("Too many requests like this one are open")
        self._all.open += 1
        flow.open += 1
        return Ticket(client, route, flow, is_read)

    def close(self, ticket: Ticket) -> None:
        self.release(ticket)
        self._all.open -= 1
        ticket.flow.open -= 1
        self._recent.append(ticket.shares)

    async def acquire(self, ticket: Ticket, timeout: float | None = LONGEST_WAIT_SECONDS) -> None:
        if ticket.began is not None:
            return
        ticket.came_alone = not ticket.route.active
        ticket.route.active += 1
        ticket.granted.clear()
        ticket.flow.queue.append(ticket)
        self._waiting_flows[ticket.flow] = None
        self._grant([ticket.flow])
        try:
            async with asyncio.timeout(timeout):
                await ticket.granted.wait()
        except TimeoutError:
            raise busy(f"The request waited {timeout:g} s behind others") from None
        finally:
            if ticket.began is None:
                ticket.route.active -= 1
                self._leave_queue(ticket)

    def release(self, ticket: Ticket) -> None:
        if ticket.began is None:
            return
        now = time.monotonic()
        seconds, ticket.began = now - ticket.began, None
        self._count(ticket, -1)
        ticket.route.active -= 1
        ticket.flow.is_quick = seconds < QUICK_SECONDS
        for share in ticket.shares:
            share.seconds, share.as_of = share.recent_seconds(now) + seconds, now
        ticket.is_bulky = False  # Its body has been dealt with.
        self._grant(list(self._waiting_flows))

    def _grant(self, flows: list[_Share]) -> None:
        now = time.monotonic()
        while ready := [flow.queue[0] for flow in flows if flow.queue and self._may_start(flow.queue[0])]:
            ticket = min(
                ready, key=lambda ticket: [share.recent_seconds(now) + share.working for share in ticket.shares]
            )
            self._leave_queue(ticket)
            ticket.is_from_backlog, ticket.began = _is_backlog(ticket), now
            self._count(ticket, 1)
            ticket.granted.set()

    def _may_start(self, ticket: Ticket) -> bool:
        if self._all.working >= MOST_WORKING or ticket.client.working >= MOST_WORKING_OF_A_CLIENT:
            return False
        if ticket.is_bulky and self._has_bulky:
            return False
        # A large reply takes many times its size to make, and nothing in a request tells that it will have one.
        if ticket.is_read and ticket.flow.working and not ticket.flow.had_small_reply:
            return False
        return not _is_backlog(ticket) or (
            self._all.working_from_backlog < MOST_OF_BACKLOGS
            and ticket.client.working_from_backlog < MOST_OF_A_CLIENTS_BACKLOG
        )

    def _count(self, ticket: Ticket, change: int) -> None:
        for share in (self._all, *ticket.shares):
            share.working += change
            if ticket.is_from_backlog:
                share.working_from_backlog += change
        if ticket.is_bulky:
            self._has_bulky = change > 0

    def _leave_queue(self, ticket: Ticket) -> None:
        ticket.flow.queue.remove(ticket)
        if not ticket.flow.queue:
            del self._waiting_flows[ticket.flow]


def _is_backlog(ticket: Ticket) -> bool:
    return bool(ticket.flow.working) or not (ticket.came_alone or ticket.flow.is_quick)


class ByteBudget:
    """Counts the bytes that are held for clients. One that holds none may take more than its part, so any size fits at
    last.
    """

    def __init__(self, most: int, most_of_a_client: int) -> None:
        self._most, self._most_of_a_client = most, most_of_a_client
        self._held: Counter[str] = Counter()

    def take(self, client: str, size: int, own: int) -> bool:
        """Take bytes for a client, and return False if there is no room. `own` is what the same request has already."""
        others = self._held[client] - own
        if self._held.total() - own >= self._most or (others and others + own + size > self._most_of_a_client):
            return False
        self._held[client] += size
        return True

    def give_back(self, client: str, size: int) -> None:
        self._held[client] -= size
        if not self._held[client]:
            del self._held[client]
