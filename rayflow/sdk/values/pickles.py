"""Values too big for the database, as files in storage. Arrays go to the file and come back without being copied."""

import io
import mmap
import pickle
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import tzinfo
from enum import Enum
from importlib import import_module
from types import FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from rayflow.sdk.values.devices import load_placed, placed, placing_reduction
from rayflow.sdk.values.reductions import lossless_reduction
from rayflow.stable_names import stable_reduction

# How many parts follow, and then the size of each: the pickle first, and then the buffers that it refers to.
COUNT = struct.Struct("<Q")
SMALLEST_BUFFER = 64 * 1024
LARGE_PAGE = 2**21
# It makes no difference whether two references lead to one of these or to two.
CONSTANTS = (type, FunctionType, ModuleType, Enum, tzinfo)

_files: ContextVar[Callable[[int], Any]] = ContextVar("files")


class Pickled:
    """A value's pickle, with its large buffers kept apart."""

    def __init__(self, value: Any, as_file: Callable[[Any], Any] | None = None) -> None:
        """`as_file` is asked about each object but plain data.

        What `as_file` gives for an object goes into `files`, and the pickle holds only its position there.
        """
        stream, self._buffers, self.files = io.BytesIO(), list[memoryview](), list[Any]()
        try:
            pickler = _Pickler(stream, protocol=5, buffer_callback=self._keep_apart)
            pickler.as_file, pickler.files = as_file, self.files
            pickler.dump(value)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(f"A value of type {type(value).__name__} cannot be stored: {error}") from None
        self._value, self._memo = value, pickler.memo
        self._parts = [stream.getbuffer(), *self._buffers]
        self.size = sum(part.nbytes for part in self._parts)

    def _keep_apart(self, buffer: pickle.PickleBuffer) -> bool:
        """Set a large buffer aside. As pickle wants it, return whether the buffer stays in the stream."""
        if buffer.raw().nbytes < SMALLEST_BUFFER:
            return True
        self._buffers.append(buffer.raw())
        return False

    def objects(self) -> list[Any]:
        """Return the objects that the pickle holds, but for numbers. It can be asked once."""
        memo, self._memo = self._memo, None
        return [one for _, one in memo.copy().values()]

    def mutable_among(self, objects: list[Any]) -> dict[int, Any]:
        """Return those of the objects that can be changed, by id."""
        if type(self._value).__module__.partition(".")[0] == "pandas":
            # Its objects share their insides with each other, and behave as if they did not.
            return {id(self._value): self._value}
        return {id(one): one for one in objects if _is_mutable(one)}

    def chunks(self) -> list[bytes | memoryview]:
        sizes = b"".join(map(COUNT.pack, (len(self._parts), *(part.nbytes for part in self._parts))))
        return [sizes, *self._parts]


def _is_mutable(value: Any) -> bool:
    kind: Any = type(value)
    if issubclass(kind, CONSTANTS) or kind.__module__.startswith(("numpy.dtypes", "pendulum")):
        return False
    is_hashed_by_identity = kind.__hash__ is object.__hash__ and hasattr(kind, "__slots__")
    return kind.__hash__ is None or bool(kind.__dictoffset__) or is_hashed_by_identity


def unpickle(file: IO[bytes], file_at: Callable[[int], Any]) -> Any:
    """Read a value that `Pickled` wrote.

    `file_at` gives what stands for each position in `files`. By then the pickle has been read to its end.
    """
    (count,) = COUNT.unpack(file.read(COUNT.size))
    sizes = [size for (size,) in COUNT.iter_unpack(file.read(count * COUNT.size))]
    stream, *buffers = (_read_exactly(file, size) for size in sizes)
    token = _files.set(file_at)
    try:
        return load_placed(stream, buffers)
    finally:
        _files.reset(token)


def outline(value: Any) -> dict[str, Any]:
    """Return what people are shown in place of the value."""
    facts: dict[str, Any] = {"type": type(value).__qualname__}
    with suppress(Exception):  # An object may raise anything for an attribute that it lacks.
        if isinstance(value, list | dict | tuple | set | str | bytes):
            facts["shape"] = [len(value)]
        elif isinstance(shape := getattr(value, "shape", None), tuple) and all(isinstance(size, int) for size in shape):
            facts["shape"] = list(shape)
        if hasattr(type(value), "dtype"):
            facts["dtype"] = str(value.dtype)
    return facts


def _read_exactly(file: IO[bytes], size: int) -> memoryview:
    # Not a bytearray, which would be filled with zeros first.
    buffer = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) if size >= LARGE_PAGE else bytearray(size))
    if size >= LARGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # The kernel may have been built without them.
            buffer.obj.madvise(mmap.MADV_HUGEPAGE)  # type: ignore[attr-defined]
    filled = 0
    while filled < size:
        if not (count := file.readinto(buffer[filled:])):  # type: ignore[attr-defined]
            raise EOFError("A stored value is shorter than it should be")
        filled += count
    return buffer


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    as_file: Callable[[Any], Any] | None = None
    files: list[Any]

    def reducer_override(self, value: Any) -> Any:
        if self.as_file and (file := self.as_file(value)):
            self.files.append(file)
            return _file, (len(self.files) - 1,)
        if reduced := lossless_reduction(value) or placing_reduction(value):
            return reduced
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if numpy and type(value) is numpy.ndarray and not (value.flags.writeable and value.flags.forc):
            # Pickle would keep it read-only, or copy it into the stream.
            return value.copy(order="K").__reduce_ex__(5)
        if torch and numpy and type(value) is torch.Tensor and _is_dense(value, torch):
            # A single element counts as contiguous whatever its stride, which `view` refuses.
            row = value.detach().resolve_conj().resolve_neg().cpu().contiguous().as_strided([value.numel()], [1])
            flat = row.view(torch.uint8).numpy()
            return _tensor, (flat, value.dtype, tuple(value.shape), value.device.type, value.requires_grad)
        if torch and type(value) is torch.UntypedStorage:
            # Of any other tensor with a newer dtype, such as float8. PyTorch pickles it in a form that it cannot load.
            return torch.TypedStorage(wrap_storage=value, dtype=torch.uint8, _internal=True).__reduce__()
        reduced = super().reducer_override(value)
        return stable_reduction(value) if reduced is NotImplemented else reduced


# Stored pickles call `_file` and `_tensor` by name, so their arguments must stay as they are.
def _file(position: int) -> Any:
    return _files.get()(position)


def _is_dense(tensor: Any, torch: Any) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or vars(tensor)
    return bool(tensor.layout == torch.strided and not is_special and tensor.numel())


def _tensor(flat: Any, dtype: Any, shape: tuple[int, ...], device_type: str, requires_grad: bool) -> Any:
    tensor = import_module("torch").from_numpy(flat).view(dtype).reshape(shape)
    return placed(tensor, device_type).requires_grad_(requires_grad)
