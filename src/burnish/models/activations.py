"""Keep about half as many activations, by making the cheapest of them again in the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

# By autograd node. Each keeps its inputs anyway, and runs after whatever needs its output.
_RECIPES: dict[str, Callable[[Any], Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "SiluBackward0": lambda node: torch.nn.functional.silu(node._saved_self),
}


def fewer_activations() -> AbstractContextManager[None]:
    """Not for sharded weights, which are whole only while their own layer runs."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Any:
    node = tensor.grad_fn
    if node is None or node.name() not in _RECIPES or tensor._version:
        return tensor.detach()
    # A factor is kept only if the other needs a gradient.
    return node if all(source is not None for source, _ in node.next_functions) else tensor.detach()


@torch.no_grad()
def _unpack(kept: Any) -> Tensor:
    return kept if isinstance(kept, Tensor) else _RECIPES[kept.name()](kept)
