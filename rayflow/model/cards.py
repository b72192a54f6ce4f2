"""How much memory a node's GPUs have, as far as its labels and the name of its accelerator tell."""

from functools import lru_cache

from rayflow.model.resources import read_size

GPU_MEMORY_LABEL = "rayflow/gpu-memory"
MIB = 2**20

# By Ray's names: the least that a card of that name has, which is often under what it is sold as.
KNOWN_MEMORY = {
    name: mib * MIB
    for name, mib in {
        "P4": 7_600,
        "K80": 11_400,
        "P100": 12_100,
        "T4": 15_000,
        "V100": 16_100,
        "L4": 22_500,
        "A10": 22_500,
        "A10G": 22_500,
        "A100": 40_300,
        "A100-40G": 40_300,
        "A40": 45_300,
        "L40": 45_300,
        "L40S": 45_300,
        "A100-80G": 81_000,
        "H100": 81_000,
        "H200": 143_000,
        "B200": 182_000,
    }.items()
}
LARGEST_MEMORY = max(KNOWN_MEMORY.values())


@lru_cache(maxsize=256)
def card_memory(measured: int | None, label: str | None, accelerator_type: str | None) -> int | None:
    """A label may set less than was measured, to leave some room, and never more."""
    told = [size for size in (measured, label and read_size(label)) if size]
    return min(told) if told else KNOWN_MEMORY.get(accelerator_type or "")


def label_problem(label: str | None) -> str | None:
    if label is None or read_size(label):
        return None
    return f"The label {GPU_MEMORY_LABEL}={label} is not a size such as 24GiB."
