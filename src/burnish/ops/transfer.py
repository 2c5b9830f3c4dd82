"""Host-to-device copies that do not synchronize the device."""

from typing import Any

import torch
from torch import Tensor


def copy_to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return `values` (a tensor, an array or numbers) as a tensor on `device`.

    A copy from pageable memory waits for all queued kernels, so a copy to a CUDA device goes through pinned memory.
    """
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
