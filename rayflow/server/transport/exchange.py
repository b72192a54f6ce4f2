"""One request's traffic with its client. A client that sends or reads slowly holds no thread, and little memory."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from io import BytesIO
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import IO, ParamSpec, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Send

from rayflow.server.transport.flow_control import ByteBudget, FlowControl, FlowKey, busy

P = ParamSpec("P")
T = TypeVar("T")

# A body or a reply of this size is not worth counting.
SMALL_BYTES = 32 << 10
BULKY_BYTES = 1 << 20
WRITTEN_AT_ONCE = 256 << 10
LONGEST_SILENCE_SECONDS = 60
ROOM_PAUSE_SECONDS, ROOM_TRIES = 0.05, 100

current: ContextVar["Exchange"] = ContextVar("exchange")


class Capacity:
    """What all requests share."""

    def __init__(self) -> None:
        self.flow_control = FlowControl()
        # On disk.
        self.bodies = ByteBudget(8 << 30, 4 << 30)
        # In memory.
        self.replies = ByteBudget(128 << 20, 64 << 20)


class Exchange:
    """Reads one request's body and sends its reply, holding a slot only while the request works."""

    def __init__(self, capacity: Capacity, key: FlowKey, send: Send, *, is_read: bool, is_repeatable: bool) -> None:
        """Only a request that `is_repeatable` is refused for the size of its reply, since by then it has run."""
        self._capacity, self._client, self._send, self._is_repeatable = capacity, key.client, send, is_repeatable
        self._ticket = capacity.flow_control.open(key, is_read=is_read)
        self._reply_bytes = 0
        # It is held back until there is room for what follows.
        self._head: Message | None = None
        self._last_piece = b""
        self.has_replied = False
        # Of its body and of the pieces of its reply.
        self.longest_text = 0

    def close(self) -> None:
        self._capacity.flow_control.close(self._ticket)
        self._capacity.replies.give_back(self._client, self._reply_bytes)

    @asynccontextmanager
    async def body(
        self, request: Request, limit: int, setting: str, *, is_zip: bool = False
    ) -> AsyncIterator[IO[bytes]]:
        """Take in the whole body, and then wait for a slot. A zip always counts as bulky, since a small one may hold
        much.
        """
        flow_control, budget = self._capacity.flow_control, self._capacity.bodies
        size = on_disk = 0
        flow_control.release(self._ticket)
        with SpooledTemporaryFile(SMALL_BYTES) as file:
            try:
                async for chunk in _with_timeout(request.stream()):
                    if size + len(chunk) > limit:
                        too_large = f"The request's body is larger than the {limit:,} bytes that {setting} allows"
                        raise HTTPException(413, too_large)
                    if (size := size + len(chunk)) > SMALL_BYTES:
                        if not budget.take(self._client, size - on_disk, on_disk):
                            raise busy("Too many large bodies are being sent")
                        on_disk = size
                    file.write(chunk)
                file.seek(0)
                self.longest_text = size
                self._ticket.is_bulky = is_zip or size > BULKY_BYTES
                await flow_control.acquire(self._ticket)
                yield file
            finally:
                budget.give_back(self._client, on_disk)

    async def wait_for_slot(self) -> None:
        await self._capacity.flow_control.acquire(self._ticket)

    async def run_in_slot(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run one piece of work in a thread, within a slot. It is for a streamed reply, which may go on for days."""
        await self._capacity.flow_control.acquire(self._ticket, timeout=None)
        try:
            return await run_in_threadpool(work, *args, **kwargs)
        finally:
            self._capacity.flow_control.release(self._ticket)

    async def stream_in_slots(self, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Make each piece of a reply in a thread, within a slot. Sending the piece frees the slot."""
        while True:
            await self._capacity.flow_control.acquire(self._ticket, timeout=None)
            if (piece := await run_in_threadpool(next, pieces, None)) is None:
                return
            yield piece

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._head = message
            return
        body, has_more = message.get("body", b""), message.get("more_body", False)
        self.longest_text = max(self.longest_text, len(body))
        self._ticket.flow.had_small_reply = len(body) <= BULKY_BYTES
        if len(body) > SMALL_BYTES and not has_more:
            self._last_piece = body
            return
        # Whatever makes a stream's pieces holds about as much again.
        if len(body) > SMALL_BYTES and not await self._make_room(2 * len(body)) and self._is_repeatable:
            raise ReplyAbortedError
        await self._write(BytesIO(body), has_more=has_more)

    async def finish(self) -> None:
        """Send a large reply, now that its route has returned and has let go of all that it was made from."""
        body, self._last_piece = self._last_piece, b""
        if not body:
            return
        if await self._make_room(len(body)):
            await self._write(BytesIO(body), has_more=False)
            return
        if self._is_repeatable:
            raise ReplyAbortedError
        with TemporaryFile() as file:
            file.write(body)
            file.seek(0)
            del body
            await self._write(file, has_more=False)

    async def _make_room(self, size: int) -> bool:
        """Wait until a reply fits the memory budget, and return False if it does not in time.

        The request keeps its slot meanwhile, so that no more replies are made than can be sent.
        """
        for _ in range(ROOM_TRIES):
            more = size - self._reply_bytes
            if more <= 0 or self._capacity.replies.take(self._client, more, self._reply_bytes):
                self._reply_bytes = max(size, self._reply_bytes)
                return True
            await asyncio.sleep(ROOM_PAUSE_SECONDS)
        return False

    async def _write(self, source: IO[bytes], *, has_more: bool) -> None:
        self._capacity.flow_control.release(self._ticket)
        if head := self._head:
            self._head, self.has_replied = None, True
            await self._send(head)
        # The web server takes whatever it is given into its buffer, and waits for the client only before the next.
        is_full = True
        while is_full:
            is_full = len(piece := source.read(WRITTEN_AT_ONCE)) == WRITTEN_AT_ONCE
            try:
                async with asyncio.timeout(LONGEST_SILENCE_SECONDS):
                    await self._send({"type": "http.response.body", "body": piece, "more_body": has_more or is_full})
            except TimeoutError:
                raise ReplyAbortedError from None


class ReplyAbortedError(Exception):
    """The reply cannot be sent: its client does not read it, or has too many others that it has not read."""


async def _with_timeout(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    while True:
        try:
            async with asyncio.timeout(LONGEST_SILENCE_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise HTTPException(408, f"No more of the body came for {LONGEST_SILENCE_SECONDS} s") from None
        if chunk is None:
            return
        yield chunk
