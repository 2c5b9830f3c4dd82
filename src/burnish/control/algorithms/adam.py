"""Adam with gradient clipping, in one fused call."""

import math
import sys
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from burnish.control.networks.layer import Gradients


class Adam(nn.Module):
    """`torch.optim` takes a second to import its compiler, and longer over a step than a small network does."""

    steps: Tensor
    moments: Tensor

    def __init__(self, parameters: Iterable[nn.Parameter], epsilon: float, max_norm: float) -> None:
        super().__init__()
        self._trained = [each for each in parameters if each.requires_grad]
        self._epsilon, self._max_norm = epsilon, max_norm or math.inf
        self._weights = [each.detach().view(-1) for each in self._trained]
        sizes, device = [len(each) for each in self._weights], self._weights[0].device
        self.register_buffer("steps", torch.zeros((), device=device))
        self.register_buffer("moments", torch.zeros(2, sum(sizes), device=device))
        self._means, self._squares = (list(moment.split(sizes)) for moment in self.moments)
        self._counts, self._one = [self.steps] * len(sizes), torch.ones((), device=device)

    def step(self, gradients: Gradients, learning_rate: float) -> float:
        """Returns the gradient's norm."""
        grads = [gradients[each].ravel() for each in self._trained]
        first, *others = (grad.dot(grad) for grad in grads)
        norm = math.sqrt(sum(others, first))
        if not math.isfinite(norm):
            raise FloatingPointError("The gradient is not finite, so it was not applied. Lower `learning_rate`.")
        self._counts[0].add_(self._one)
        # The moments of dead units decay into subnormal numbers, on which a CPU is slow.
        flushes = sys.float_info.min / 2 == 0
        torch.set_flush_denormal(True)
        torch._fused_adam_(
            *(self._weights, grads, self._means, self._squares, [], self._counts),
            lr=learning_rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=self._epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=torch.full_like(self._one, norm / self._max_norm) if norm > self._max_norm else None,
        )
        torch.set_flush_denormal(flushes)
        return norm
