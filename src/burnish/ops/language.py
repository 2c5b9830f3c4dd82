"""Language-modelling losses."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# From the log-probs of the target tokens to a loss of the same shape.
TOKEN_LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "nll": lambda logps: -logps,
    "dft": lambda logps: -logps * logps.detach().exp(),
}


def expert_usage(router_logits: Sequence[Tensor], top_k: int) -> Tensor:
    """From each layer's `[tokens, experts]` logits to `[tokens, 2, experts]`, averaged over layers.

    The first row says how often each expert was picked, the second how much probability it got.
    """
    device = router_logits[0].device
    probabilities = torch.stack([logits.flatten(0, -2).to(device) for logits in router_logits]).float().softmax(-1)
    picked = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1.0)
    return torch.stack([picked.mean(0), probabilities.mean(0)], dim=1)


def load_balancing_loss(mean_usage: Tensor) -> Tensor:
    """The Switch Transformer's auxiliary loss, from `expert_usage` averaged over tokens: `[2, experts]`."""
    picked, probability = mean_usage
    return len(picked) * (picked * probability).sum()
