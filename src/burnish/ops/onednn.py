"""The faster fp32 matrix product on an x86 CPU."""

import platform
import sys
from pathlib import Path

import torch
from torch import Tensor

from burnish.ops.onednn_op import run_onednn_linear

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_PROCESSOR = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else platform.processor()
# MKL, PyTorch's default, is tuned for Intel. On others it leaves AVX-512 unused, and only there is oneDNN the faster.
IS_INTEL = "GenuineIntel" in _PROCESSOR
_BEATS_MKL = "AuthenticAMD" in _PROCESSOR and torch.backends.cpu.get_cpu_capability() == "AVX512"
_TILE = 2**20


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`. `right` may be in oneDNN's own layout."""
    if _BEATS_MKL or right.is_mkldnn:
        return run_onednn_linear(left, right, bias)
    return torch.nn.functional.linear(left, right, bias)


def transposed(matrix: Tensor) -> Tensor:
    """`matrix.T`, laid out as `product` takes its left factor fastest."""
    if not _BEATS_MKL:
        return matrix.T
    # Shuffling one pixel's channels takes a vectorised kernel, several times as fast as `contiguous`.
    pixel = matrix.contiguous().view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.nn.functional.channel_shuffle(pixel, len(matrix)).view(-1, len(matrix))


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left.T @ right`, without a temporary as large as `total`, which may span the vocabulary."""
    if not _BEATS_MKL:
        total.addmm_(left.T, right)
        return
    height = _TILE // right.shape[1]
    for tile, part in zip(total.split(height), left.split(height, 1), strict=True):
        tile.add_(product(transposed(part), right.T))
