"""The states of the random generators that shuffling, augmentation and dropout draw from."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import torch


def capture(generators: Sequence[Any] = ()) -> dict[str, Any]:
    """Return the states of the global generators and of these, in a form that can be pickled."""
    numpy = sys.modules.get("numpy")
    return {
        "python": random.getstate(),
        "numpy": numpy and numpy.random.get_state(),
        "torch": torch.get_rng_state(),
        # Only this process's own device, since asking for another's would set CUDA up on it.
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "own": [generator.get_state() for generator in generators],
    }


def restore(states: dict[str, Any], generators: Sequence[Any] = ()) -> None:
    random.setstate(states["python"])
    if states["numpy"]:
        import numpy

        numpy.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])
    for generator, state in zip(generators, states["own"], strict=False):
        generator.set_state(state)
