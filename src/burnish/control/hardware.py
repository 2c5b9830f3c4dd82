"""Where a network runs fastest."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits
from torch import nn

from burnish.declare import check
from burnish.models.heap import keep_freed_memory

_LARGE = 500_000  # weights


def is_large(policy: nn.Module) -> bool:
    """Whether its arithmetic outweighs the cost of launching kernels, or of waking threads."""
    convolves = any(isinstance(each, nn.Conv2d) for each in policy.modules())
    return convolves or sum(each.numel() for each in policy.parameters()) >= _LARGE


def choose_device(name: str, large: bool) -> torch.device:
    gpus = torch.cuda.device_count() if name != "cpu" and (large or name != "auto") else 0
    if name == "cpu" or (name == "auto" and not (gpus and torch.cuda.is_available())):
        return torch.device("cpu")
    known = ["auto", "cpu", *["cuda"] * bool(gpus), *(f"cuda:{index}" for index in range(gpus))]
    check(name in known, f"`device` is {name!r}, but this machine has: {', '.join(known)}.")
    if name in ("auto", "cuda"):
        return torch.device("cuda", max(range(gpus), key=lambda index: torch.cuda.mem_get_info(index)[0]))
    return torch.device(name)


@contextmanager
def tuned_for(large: bool) -> Iterator[None]:
    """NumPy gets only products too small to share out. For a small network, so does torch."""
    keep_freed_memory()
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if large else 1)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(threads)
