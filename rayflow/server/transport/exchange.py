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

from rayflow.server.transport.flow_control import Admission, ByteBudget, FlowKey, busy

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
        self.admission = Admission()
        # On disk.
        self.bodies = ByteBudget(8 << 30, 4 << 30)
        # In memory.
        self.replies = ByteBudget(128 << 20, 64 << 20)


class Exchange:
    def __init__(self, capacity: Capacity, key: FlowKey, send: Send, *, is_read: bool, is_repeatable: bool) -> None:
        """Only a request that `is_repeatable` is refused for the size of its reply, since by then it has run."""
        self._capacity, self._client, self._send, self._is_repeatable = capacity, key.client, send, is_repeatable
        self._turn = capacity.admission.open(key, is_read=is_read)
        self._reply_bytes = 0
        # It is held back until there is room for what follows.
        self._head: Message | None = None
        self._last_piece = b""
        self.has_replied = False
        # Of its body and of the pieces of its reply.
        self.longest_text = 0

    def close(self) -> None:
        self._capacity.admission.close(self._turn)
        self._capacity.replies.give_back(self._client, self._reply_bytes)

    @asynccontextmanager
    async def body(
        self, request: Request, limit: int, setting: str, *, is_zip: bool = False
    ) -> AsyncIterator[IO[bytes]]:
        """Take in the whole body, and then wait for the request's turn. Even a small zip may hold much."""
        admission, budget = self._capacity.admission, self._capacity.bodies
        size = on_disk = 0
        admission.release(self._turn)
        with SpooledTemporaryFile(SMALL_BYTES) as file:
            try:
                async for chunk in _with_patience(request.stream()):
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
                self._turn.is_bulky = is_zip or size > BULKY_BYTES
                await admission.acquire(self._turn)
                yield file
            finally:
                budget.give_back(self._client, on_disk)

    async def wait_for_turn(self) -> None:
        await self._capacity.admission.acquire(self._turn)

    async def in_turn(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For the work of a reply that streams, which may go on for days."""
        await self._capacity.admission.acquire(self._turn, patience=None)
        try:
            return await run_in_threadpool(work, *args, **kwargs)
        finally:
            self._capacity.admission.release(self._turn)

    async def each_in_turn(self, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Sending a piece ends the turn in which it was made."""
        while True:
            await self._capacity.admission.acquire(self._turn, patience=None)
            if (piece := await run_in_threadpool(next, pieces, None)) is None:
                return
            yield piece

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._head = message
            return
        body, has_more = message.get("body", b""), message.get("more_body", False)
        self.longest_text = max(self.longest_text, len(body))
        self._turn.flow.had_small_reply = len(body) <= BULKY_BYTES
        if len(body) > SMALL_BYTES and not has_more:
            self._last_piece = body
            return
        # Whatever makes a stream's pieces holds about as much again.
        if len(body) > SMALL_BYTES and not await self._make_room(2 * len(body)) and self._is_repeatable:
            raise CutOff
        await self._write(BytesIO(body), has_more=has_more)

    async def finish(self) -> None:
        """A large reply is sent only once its route has returned, and has let go of all that it was made from."""
        body, self._last_piece = self._last_piece, b""
        if not body:
            return
        if await self._make_room(len(body)):
            await self._write(BytesIO(body), has_more=False)
            return
        if self._is_repeatable:
            raise CutOff
        with TemporaryFile() as file:
            file.write(body)
            file.seek(0)
            del body
            await self._write(file, has_more=False)

    async def _make_room(self, size: int) -> bool:
        """The request keeps its turn meanwhile, so that no more replies are made than can be sent."""
        for _ in range(ROOM_TRIES):
            more = size - self._reply_bytes
            if more <= 0 or self._capacity.replies.take(self._client, more, self._reply_bytes):
                self._reply_bytes = max(size, self._reply_bytes)
                return True
            await asyncio.sleep(ROOM_PAUSE_SECONDS)
        return False

    async def _write(self, source: IO[bytes], *, has_more: bool) -> None:
        self._capacity.admission.release(self._turn)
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
                raise CutOff from None


class CutOff(Exception):
    """The reply cannot be sent: its client does not read it, or has too many others that it has not read."""


async def _with_patience(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    while True:
        try:
            async with asyncio.timeout(LONGEST_SILENCE_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise HTTPException(408, f"No more of the body came for {LONGEST_SILENCE_SECONDS} s") from None
        if chunk is None:
            return
        yield chunk
