"""Detect whether Triton kernels can run on a device."""

import importlib.util
import logging
import os
import shutil
from functools import cache

import torch

logger = logging.getLogger(__name__)


@cache
def can_run_triton(device: torch.device) -> bool:
    """Whether Triton is installed and can build its launchers, which needs a C compiler and Python's headers."""
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return False
    try:
        # Triton's disk cache may hold the trial kernel but no other, so the trial alone is not sufficient.
        if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
            raise FileNotFoundError("no C compiler was found; install gcc or set CC")
        _launch_trial_kernel(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the type depends on which tool of the build fails
        logger.warning("Triton cannot run on %s, so slower PyTorch operators replace its kernels: %s", device, error)
        return False
    return True


def _launch_trial_kernel(device: torch.device) -> None:
    from burnish.ops import softmax_triton

    logits = torch.zeros(1, 2, device=device)
    softmax_triton.summarise(logits, logits.new_zeros(1, dtype=torch.long), scale=1.0, cap=None)
