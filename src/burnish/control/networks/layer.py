"""Modules and gradients at less cost. For a small network, torch's bookkeeping takes longer than the arithmetic."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

Tensors: TypeAlias = dict[str, Tensor]
Gradients: TypeAlias = dict[Tensor, Tensor]  # by parameter
# From the slopes of a loss at some outputs, to its gradients.
Pullback: TypeAlias = Callable[..., Gradients]


class Layer(nn.Module):
    """A module that is called without hooks, and finds its children as plain attributes."""

    def __init_subclass__(cls) -> None:
        cls.__call__ = cls.forward  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            vars(self)[name] = value


def by_autograd(module: nn.Module, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Pullback]:
    """The tensors that `function` returns, and a pullback that takes slopes at the first of them."""
    with torch.enable_grad():
        results = function(*arguments)

    @torch.enable_grad()
    def pullback(*slopes: Tensor) -> Gradients:
        # Passing slopes as `grad_outputs` would import sympy.
        surrogate = torch.stack([(each * slope).sum() for each, slope in zip(results, slopes, strict=False)]).sum()
        trained = [each for each in module.parameters() if each.requires_grad]
        return dict(zip(trained, torch.autograd.grad(surrogate, trained, materialize_grads=True), strict=True))

    return [each.detach() for each in results], pullback
