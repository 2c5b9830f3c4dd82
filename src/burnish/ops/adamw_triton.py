"""AdamW on a half-precision weight and its residual (see `ops.master_values`), in one pass over memory."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit
def _adamw_kernel(
    weight_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    exp_avg_ptr: tl.tensor,
    exp_avg_sq_ptr: tl.tensor,
    step_ptr: tl.tensor,
    found_inf_ptr: tl.tensor,
    element_count: int,
    learning_rate: float,
    decay: float,
    rate1: float,
    rate2: float,
    log_beta1: float,
    log_beta2: float,
    epsilon: float,
    BLOCK: tl.constexpr,
) -> None:
    if tl.load(found_inf_ptr) == 0:
        offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        mask = offsets < element_count
        weight = tl.load(weight_ptr + offsets, mask=mask).to(tl.float32)
        residual = tl.where(weight != 0, tl.load(residual_ptr + offsets, mask=mask).to(tl.int32), 0)
        master = (weight.to(tl.int32, bitcast=True) + residual).to(tl.float32, bitcast=True)

        grad = tl.load(grad_ptr + offsets, mask=mask).to(tl.float32)
        exp_avg = tl.load(exp_avg_ptr + offsets, mask=mask)
        exp_avg_sq = tl.load(exp_avg_sq_ptr + offsets, mask=mask)
        exp_avg += rate1 * (grad - exp_avg)
        exp_avg_sq += rate2 * (grad * grad - exp_avg_sq)
        step = tl.load(step_ptr)
        denominator = tl.sqrt(exp_avg_sq / (1 - tl.exp(step * log_beta2))) + epsilon
        master -= decay * master + learning_rate / (1 - tl.exp(step * log_beta1)) * exp_avg / denominator

        rounded = master.to(weight_ptr.dtype.element_ty)
        residual = master.to(tl.int32, bitcast=True) - rounded.to(tl.float32).to(tl.int32, bitcast=True)
        tl.store(weight_ptr + offsets, rounded, mask=mask)
        tl.store(residual_ptr + offsets, tl.minimum(tl.maximum(residual, -32768), 32767).to(tl.int16), mask=mask)
        tl.store(exp_avg_ptr + offsets, exp_avg, mask=mask)
        tl.store(exp_avg_sq_ptr + offsets, exp_avg_sq, mask=mask)


def update_weight(
    weight: Tensor, residual: Tensor, state: Mapping[str, Tensor], group: Mapping[str, Any], found_inf: Tensor
) -> None:
    """Apply `weight.grad` unless `found_inf` is nonzero. `state` and `group` are those of `torch.optim.AdamW`.

    All tensors are contiguous and on one device, and `state["step"]` already counts this step.
    """
    learning_rate, (beta1, beta2) = float(group["lr"]), group["betas"]
    tensors = (weight, residual, weight.grad, state["exp_avg"], state["exp_avg_sq"], state["step"], found_inf)
    log_betas = (math.log(max(beta, 1e-30)) for beta in (beta1, beta2))
    numbers = (learning_rate, learning_rate * group["weight_decay"], 1.0 - beta1, 1.0 - beta2, *log_betas, group["eps"])
    with torch.cuda.device_of(weight):
        _adamw_kernel[(triton.cdiv(weight.numel(), _BLOCK),)](*tensors, weight.numel(), *numbers, _BLOCK)
