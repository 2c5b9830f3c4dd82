"""Deliver a layer's gradients in a fixed order, whether it runs compiled or eagerly.

ZeRO 1 and 2 fill their buckets in the order in which gradients arrive. If one rank ran a layer eagerly and another
compiled, they would otherwise add the gradients of different parameters.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def call_with_ordered_gradients(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` while each trainable parameter of `layer` is replaced by an output of one autograd node."""
    slots = [
        (module._parameters, name, parameter)
        for module in layer.modules()
        for name, parameter in module._parameters.items()
        if parameter is not None and parameter.requires_grad
    ]
    if not (slots and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    aliases = _JoinGradients.apply(*(parameter for _, _, parameter in slots))
    for (table, name, _), alias in zip(slots, aliases, strict=True):
        table[name] = alias
    try:
        return forward(*args, **kwargs)
    finally:
        for table, name, parameter in slots:
            table[name] = parameter


class _JoinGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> tuple[Tensor, ...]:
        return tuple(parameter.detach() for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads
