"""Linear layers for a few rows at a time, where reading the weights is most of the work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.models.cpu import SMALLEST_WEIGHT
from burnish.models.lora import active_adapters, is_plain_lora
from burnish.models.patching import Forwards, bind_forward
from burnish.ops.onednn import HAS_ONEDNN, IS_INTEL, product

_USUAL_ROWS = 16
_ROWS_ON_INTEL = range(3, 65)  # with fewer or more, MKL is as fast there, or faster


def decoding_forwards(model: nn.Module, autocast_dtype: torch.dtype | None, spare_bytes: int) -> Forwards:
    """Replacements for the `forward` of fp32 layers, good until the weights change.

    Autocast would convert a weight for each token, and oneDNN would repack it. Here that is done once, into copies
    that take at most `spare_bytes`.
    """
    forwards: dict[nn.Module, Any] = {}
    merged: set[nn.Module] = set()
    module: Any
    for module in model.modules():
        # A copy in half precision would round most of an adapter away.
        layer: Any = module.base_layer if autocast_dtype is None and is_plain_lora(module) else module
        if not _is_plain_linear(layer) or layer in merged:
            continue
        weight, bias = layer.weight.detach(), layer.bias
        gains = autocast_dtype is not None or (HAS_ONEDNN and weight.is_cpu and weight.numel() >= SMALLEST_WEIGHT)
        size = weight.numel() * (autocast_dtype or weight.dtype).itemsize
        if not gains or size > spare_bytes:
            continue
        spare_bytes -= size
        if layer is not module:
            weight = weight + sum(map(module.get_delta_weight, active_adapters(module)))
            merged.add(layer)
        forwards[module] = _prepared(weight.T if isinstance(layer, Conv1D) else weight, bias, autocast_dtype)
        if IS_INTEL and autocast_dtype is None and layer is module:
            forwards[module] = bind_forward(_on_intel, module, forwards[module])
    return forwards


def _on_intel(module: nn.Module, prepared: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    gains = inputs.numel() // inputs.shape[-1] in _ROWS_ON_INTEL
    return prepared(inputs) if gains else type(module).forward(module, inputs)


def _is_plain_linear(module: Any) -> bool:
    plain = type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module)
    return plain and type(module.weight) is nn.Parameter and module.weight.dtype == torch.float32


def _prepared(weight: Tensor, bias: Tensor | None, autocast_dtype: torch.dtype | None) -> Any:
    if autocast_dtype is None:
        packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
        return lambda inputs: product(inputs, packed_weight, bias)
    cast_weight, cast_bias = weight.to(autocast_dtype), None if bias is None else bias.to(autocast_dtype)
    return lambda inputs: nn.functional.linear(inputs, cast_weight, cast_bias)
