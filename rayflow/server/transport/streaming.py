"""Replies of any size, made a piece at a time as the client reads them."""

import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse

from rayflow.server.transport import exchange

JSON = "application/json"
PIECE_BYTES = 256 << 10


def streamed(parts: Iterable[bytes], media_type: str = JSON, headers: Mapping[str, str] | None = None) -> Response:
    """Make a reply that is sent in pieces, unless it is shorter than one.

    The first piece is made now, so that what is wrong from the start gives an error and not a reply that breaks off.
    """
    pieces = gathered(parts)
    if len(first := next(pieces, b"")) < PIECE_BYTES:
        return Response(first, media_type=media_type, headers=headers)

    async def every_piece(made: list[bytes]) -> AsyncIterator[bytes]:
        yield made.pop()
        async for piece in exchange.current.get().stream_in_slots(pieces):
            yield piece

    return StreamingResponse(every_piece([first]), media_type=media_type, headers=headers)


def spooled(parts: Iterable[bytes]) -> Response:
    """Make a whole reply now, such as within a transaction, and keep it on disk until its client reads it."""
    file = tempfile.SpooledTemporaryFile(PIECE_BYTES)  # noqa: SIM115
    for part in parts:
        file.write(part)
    file.seek(0)

    def pieces() -> Iterator[bytes]:
        with file:
            yield from iter(partial(file.read, PIECE_BYTES), b"")

    return streamed(pieces())


def gathered(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Join parts into pieces of at least `PIECE_BYTES`, but for the last, since each piece has to wait for a slot."""
    held, size = list[bytes](), 0
    for part in parts:
        held.append(part)
        if (size := size + len(part)) >= PIECE_BYTES:
            piece, held, size = b"".join(held), [], 0
            yield piece
    yield b"".join(held)


def members(pages: Iterable[Any]) -> Iterator[bytes]:
    """Yield the JSON of some lists, or of some dicts, as that of one without its brackets."""
    return joined([msgspec.json.encode(page)[1:-1]] for page in pages if page)


def joined(items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    """Yield the items with commas between them."""
    for number, parts in enumerate(items):
        if number:
            yield b","
        yield from parts


def open_object(fields: Mapping[str, Any], last: str) -> bytes:
    """The JSON of an object up to where the value of its last member begins."""
    return msgspec.json.encode({**fields, last: None}).removesuffix(b"null}")
