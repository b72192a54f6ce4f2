"""Asking NVIDIA's driver about this machine's GPUs. A device is named as in CUDA_VISIBLE_DEVICES."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any


def visible_devices() -> list[str] | None:
    """The devices that this process was given. None if it has all."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if visible is None else list(filter(None, visible.split(",")))


def handles_of(devices: Sequence[str] | None) -> list[Any]:
    """NVML's handles of some devices or, for None, of all. It raises `NVMLError` where there is no driver."""
    import pynvml

    pynvml.nvmlInit()
    by_index, by_uuid = pynvml.nvmlDeviceGetHandleByIndex, pynvml.nvmlDeviceGetHandleByUUID
    if devices is None:
        return [by_index(index) for index in range(pynvml.nvmlDeviceGetCount())]
    return [by_index(int(device)) if device.isdigit() else by_uuid(device) for device in devices]


def smallest_memory(devices: Sequence[str] | None) -> int | None:
    """The memory of the smallest of the devices. None if the driver does not say."""
    import pynvml

    with suppress(pynvml.NVMLError):
        return min((int(pynvml.nvmlDeviceGetMemoryInfo(handle).total) for handle in handles_of(devices)), default=None)
    return None
