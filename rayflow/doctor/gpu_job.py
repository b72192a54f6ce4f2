"""A small job for one GPU. As a rank of several, it sums over them all."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from rayflow.worker.process.rendezvous import keep_on_loopback

SIZE = 256
MEETING = timedelta(seconds=60)


def main(device: str) -> None:
    ones = torch.ones(SIZE, SIZE, device=device)
    result, expected = ones @ ones, SIZE
    if "WORLD_SIZE" in os.environ:
        keep_on_loopback()
        dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=MEETING)
        result *= dist.get_rank() + 1
        dist.all_reduce(result)
        expected *= sum(range(dist.get_world_size() + 1))
    if not bool((result == expected).all()):
        raise ArithmeticError(f"it gave {result.min().item():g} to {result.max().item():g}, and not {expected}")


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except Exception as error:  # PyTorch's messages say the cause first, and then go on for lines.
        print(f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}", file=sys.stderr, flush=True)
        os._exit(1)
    if dist.is_initialized():
        dist.destroy_process_group()
