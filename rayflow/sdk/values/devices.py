"""Where a tensor that was on a GPU is loaded: on the reader's own, or on the CPU if it has none."""

import io
import re
from collections.abc import Callable
from importlib import import_module
from types import FunctionType
from typing import Any

from rayflow.sdk.runtime import current_attempt
from rayflow.stable_names import Unpickler, load, loads, stable_name


def readers_device() -> Any:
    torch = import_module("torch")
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Device 0 is current until the task chooses, which it cannot do before its arguments are loaded.
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    attempt = current_attempt()
    rank = attempt.order.rank if attempt else None
    return torch.device("cuda", chosen or (int(rank.environment["LOCAL_RANK"]) if rank else 0))


def placed(data: Any, writers_device: str) -> Any:
    """Move a tensor or a storage that has been read into the CPU's memory."""
    if writers_device.startswith("cuda") and (device := readers_device()).type == "cuda":
        return data.cuda(device.index)
    return data


# Stored pickles call these two by name, so their arguments must stay as they are.
def _load_storage(saved: bytes) -> Any:
    return import_module("torch").load(io.BytesIO(saved), placed, weights_only=False)


def _rebuild_wrapper(*arguments: Any) -> Any:
    """Make a tensor that only wraps others, as a quantized weight may, and so names its device itself."""
    *form, device, requires_grad = arguments
    device = readers_device() if str(device).startswith("cuda") else device
    return import_module("torch._utils")._rebuild_wrapper_subclass(*form, device, requires_grad)


# PyTorch's own functions insist on the writer's device.
_REPLACEMENTS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch.storage", "_load_from_bytes"): _load_storage,
    ("torch._utils", "_rebuild_wrapper_subclass"): _rebuild_wrapper,
}


def placing_reduction(value: Any) -> tuple[Any, ...] | None:
    """Have a pickle call our function in place of one of PyTorch's."""
    if type(value) is FunctionType and (ours := _REPLACEMENTS.get((value.__module__, value.__name__))):
        return load, stable_name(ours.__module__, ours.__name__)
    return None


def load_placed(stream: memoryview, buffers: list[memoryview]) -> Any:
    """Unpickle. Older pickles call PyTorch's functions, which are replaced only if need be, since that takes a copy."""
    try:
        return loads(stream, buffers)
    except (RuntimeError, AssertionError):
        if not any(re.search(name.encode(), stream) for _, name in _REPLACEMENTS):
            raise
    return _PlacingUnpickler(io.BytesIO(stream), buffers=buffers).load()


class _PlacingUnpickler(Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _REPLACEMENTS.get((module, name)) or super().find_class(module, name)
