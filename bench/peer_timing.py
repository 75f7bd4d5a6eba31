"""How the peers time their work, and print it."""

import os
import statistics
import time
from collections.abc import Callable

import torch

RANK = int(os.environ.get("RANK", "0"))
DEVICE = (
    torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    if torch.cuda.is_available()
    else torch.device("cpu")
)


def milliseconds(calls_per_block: int, work: Callable[[], object]) -> float:
    """The same method as in timing.h."""
    blocks = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls_per_block):
            work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        blocks.append((time.perf_counter() - start) * 1000 / calls_per_block)
    return statistics.median(blocks[1:])


def result(name: str, value: float) -> None:
    if RANK == 0:
        print("result", name, value, flush=True)
