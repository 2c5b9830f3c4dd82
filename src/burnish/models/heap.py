"""Keep a CPU run's memory flat, and out of the kernel's hands."""

import ctypes
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import nn

# oneDNN and PyTorch each keep 1,024 generated kernels, about 1 GB, though every pack has a new length.
# They read these when first used, so this cannot wait for a trainer.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "128")


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system, only to fault it in again page by page."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        for threshold in (2**25, 2**28):  # older versions refuse the second
            libc.mallopt(mmap_threshold, threshold)


class GradientBuffers:
    """Lends parameters the same gradient tensors in every step.

    New ones would be allocated among the activations and outlive them, leaving the heap full of holes.
    """

    def __init__(self) -> None:
        self._buffers: dict[nn.Parameter, torch.Tensor] = {}

    @contextmanager
    def lent_to(self, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
        writes = {}
        for parameter in parameters:
            if parameter.requires_grad and parameter.grad is None:
                if parameter not in self._buffers:
                    self._buffers[parameter] = torch.empty_like(parameter)
                parameter.grad = self._buffers[parameter].zero_()
                writes[parameter] = parameter.grad._version
        yield
        for parameter, count in writes.items():
            if parameter.grad is self._buffers[parameter] and parameter.grad._version == count:
                parameter.grad = None  # unused in this step, so the optimizer must leave it alone

    def release(self) -> None:
        self._buffers.clear()
