"""Cast trainable fp32 linear weights to the autocast dtype once for all packs of a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from burnish.models.patching import Forwards, bind_forward, replaced_forwards

_MIN_EAGER_ELEMENTS = 2**20  # in eager mode, autocast converts a smaller weight faster than Python calls a function


class WeightCache:
    """Holds a copy in `dtype` of each trainable fp32 linear weight of an unsharded `model`."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._linears = [module for module in model.modules() if type(module) is nn.Linear]
        self._copies: dict[nn.Linear, Tensor] = {}
        self._forwards: Forwards = {}

    @contextmanager
    def enabled(self) -> Iterator[None]:
        """Refresh the copies and compute with them. The weights must not change inside this context."""
        # `_parameters` avoids a call of `Module.__getattr__` for each layer.
        weights: dict[nn.Linear, Any] = {
            module: weight
            for module in self._linears
            if "forward" not in module.__dict__
            and type(weight := module._parameters.get("weight")) is nn.Parameter
            and weight.requires_grad
            and weight.dtype == torch.float32
        }
        if weights.keys() != self._copies.keys():
            self._copies = {module: torch.empty_like(weight, dtype=self._dtype) for module, weight in weights.items()}
            self._forwards = {
                module: bind_forward(_forward, module, copy, _supports_fp32_output(copy.device, self._dtype))
                for module, copy in self._copies.items()
            }
        if weights:
            with torch.no_grad():
                torch._foreach_copy_(list(self._copies.values()), list(weights.values()))
        with replaced_forwards(self._forwards):
            yield

    def release(self) -> None:
        self._copies, self._forwards = {}, {}


@cache
def _supports_fp32_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a half-precision matmul can write fp32, which depends on the GPU and on its BLAS library."""
    matrix = torch.arange(16 * 8, device=device).view(16, 8).to(dtype)
    try:
        with torch.autocast(device.type, enabled=False):
            actual = torch.mm(matrix.T, matrix[:, :4].contiguous(), out_dtype=torch.float32)
            return torch.allclose(actual, matrix.T.float() @ matrix[:, :4].float(), rtol=1e-2)
    except RuntimeError:
        return False


def _forward(module: nn.Linear, cast_weight: Tensor, writes_fp32: bool, inputs: Tensor) -> Tensor:
    device_type, dtype = inputs.device.type, cast_weight.dtype
    is_autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) == dtype
    if not is_autocast or (cast_weight.numel() < _MIN_EAGER_ELEMENTS and not torch.compiler.is_dynamo_compiling()):
        return nn.Linear.forward(module, inputs)
    bias = None if module.bias is None else module.bias.to(dtype)
    return _CachedLinear.apply(inputs.to(dtype), module.weight, cast_weight, bias, writes_fp32)


class _CachedLinear(torch.autograd.Function):
    """Computes with `cast_weight`, and gives the gradient to `weight`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, cast_weight: Tensor, bias: Tensor | None, writes_fp32: bool
    ) -> Tensor:
        ctx.writes_fp32 = writes_fp32
        ctx.save_for_backward(inputs, cast_weight)
        return nn.functional.linear(inputs, cast_weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, cast_weight = ctx.saved_tensors
        grad_rows, input_rows = grad_output.reshape(-1, grad_output.shape[-1]), inputs.reshape(-1, inputs.shape[-1])
        grad_inputs = grad_output @ cast_weight if ctx.needs_input_grad[0] else None
        if ctx.writes_fp32:  # storing the fp32 accumulator directly saves a pass over the gradient
            grad_weight = torch.mm(grad_rows.T, input_rows, out_dtype=torch.float32)
        else:
            grad_weight = torch.mm(grad_rows.T, input_rows).float()
        return grad_inputs, grad_weight, None, grad_rows.sum(0) if ctx.needs_input_grad[3] else None, None
