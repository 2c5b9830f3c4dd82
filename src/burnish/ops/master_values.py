"""An fp32 value stored as a half-precision weight and a 16-bit residual.

The residual is the difference between the bit patterns of the value and of the rounded weight. If other code
overwrites the weight, the value stays within rounding of what was written.
"""

import torch
from torch import Tensor


def compute_master(weight: Tensor, residual: Tensor) -> Tensor:
    """Return the fp32 value of a half-precision `weight` and its int16 `residual`."""
    master = weight.float()
    master.view(torch.int32).add_(residual.where(weight != 0, 0))  # a negative residual would turn zero into NaN
    return master


def store_master(master: Tensor, weight: Tensor, residual: Tensor) -> None:
    """The inverse of `compute_master`, which writes into `weight` and `residual`."""
    weight.copy_(master)
    residual.copy_((master.view(torch.int32) - weight.float().view(torch.int32)).clamp_(-(2**15), 2**15 - 1))
