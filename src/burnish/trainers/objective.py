"""What a trainer optimises, one micro-batch at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from burnish.data.sample import Sample
from burnish.models.scores import Scores
from burnish.ops.language import load_balancing_loss
from burnish.ops.softmax import Summary


class Extreme(NamedTuple):
    """A metric that is the least or greatest over all ranks. It is infinite where a rank has none."""

    value: Tensor
    kind: str  # "min" or "max"

    @classmethod
    def of(cls, values: Tensor, kind: str) -> "Extreme":
        """NaN is left out."""
        absent = math.inf if kind == "min" else -math.inf
        return cls(getattr(pad(values.flatten().nan_to_num(absent), (0, 1), value=absent), kind)(), kind)


# Any other metric is a sum and a count, which add up over ranks.
Metrics = dict[str, tuple[Tensor, Tensor | float] | Extreme]


class Objective(ABC):
    """The loss of one micro-batch, as a function of its samples' scores."""

    samples: list[Sample]
    # Each sample is in one group. The gradient for a sample may depend on its group's scores, and on no others.
    groups: Sequence[Sequence[int]]
    # This micro-batch's part of each number that the loss divides by.
    counts: Mapping[str, float]
    # Set if the loss is a constant times the sum of this function's results over all scored tokens of the step.
    token_loss: Callable[[Summary], Tensor] | None = None

    @property
    def tokens(self) -> int:
        """Its part of the logged `num_tokens`."""
        return sum(map(len, self.samples))

    @abstractmethod
    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        """This micro-batch's part of the step's loss. `totals` has the `counts` of the whole step."""

    @abstractmethod
    def metrics(self, scores: Scores) -> Metrics: ...


class NoLoss(Objective):
    """Samples to score, with no loss."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples, self.groups, self.counts = samples, [[index] for index in range(len(samples))], {}

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        return scores.values.new_zeros(())

    def metrics(self, scores: Scores) -> Metrics:
        return {}


def sample_slices(objectives: Sequence[Objective]) -> list[slice]:
    """Where each objective's samples stand among those of all."""
    return [slice(*ends) for ends in pairwise(accumulate((len(each.samples) for each in objectives), initial=0))]


def all_samples(objectives: Sequence[Objective]) -> tuple[list[Sample], list[list[int]]]:
    """The samples and groups of several objectives, joined."""
    placed = zip(objectives, sample_slices(objectives), strict=True)
    groups = [[where.start + index for index in group] for each, where in placed for group in each.groups]
    return [sample for each in objectives for sample in each.samples], groups


class RouterBalanced(Objective):
    """Adds a mixture-of-experts model's load-balancing loss, which is defined over a micro-batch."""

    def __init__(self, inner: Objective, weight: float) -> None:
        self._inner, self._weight = inner, weight
        self.samples, self.token_loss = inner.samples, inner.token_loss
        self.groups = [range(len(inner.samples))]
        self.counts = {**inner.counts, "batches": 1}

    @property
    def tokens(self) -> int:
        return self._inner.tokens

    def _imbalance(self, scores: Scores) -> Tensor:
        if scores.expert_usage is None or not self.samples:
            return scores.values.new_zeros(())
        return load_balancing_loss(scores.expert_usage.sum(0) / sum(map(len, self.samples)))

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        return self._inner.loss(scores, totals) + self._weight * self._imbalance(scores) / totals["batches"]

    def metrics(self, scores: Scores) -> Metrics:
        return self._inner.metrics(scores) | {"aux_loss": (self._imbalance(scores), 1)}
