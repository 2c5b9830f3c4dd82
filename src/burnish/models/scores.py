"""What a forward pass says about a list of samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from burnish.data.sample import Sample
from burnish.ops.softmax import Summary
from burnish.ops.transfer import copy_to_device


@dataclass(frozen=True)
class Scores:
    """One entry per scored token, sample after sample."""

    values: Tensor  # [scored tokens, columns]: a `Summary`, a classifier's logits, or one after the other
    offsets: np.ndarray  # [samples + 1], where each sample begins in `values`
    expert_usage: Tensor | None = None  # [samples, 2, experts], summed over each sample's tokens

    @classmethod
    def zeros(cls, samples: Sequence[Sample], device: torch.device, columns: int) -> "Scores":
        offsets = np.cumsum([0, *(len(sample.predicting) for sample in samples)])
        return cls(torch.zeros(offsets[-1], columns, device=device), offsets)

    @property
    def tokens(self) -> Summary:
        """`[scored tokens]` tensors."""
        return _summary(self.values)

    @property
    def lengths(self) -> Tensor:
        """`[samples]` counts of scored tokens."""
        return copy_to_device(np.diff(self.offsets), self.values.device)

    def padded(self) -> Summary:
        """`[samples, most scored tokens]` tensors, filled up with zeros."""
        return _summary(self.padded_values())

    def padded_values(self) -> Tensor:
        lengths = np.diff(self.offsets)
        real = np.arange(lengths.max(initial=0)) < lengths[:, None]
        slots = copy_to_device(np.flatnonzero(real), self.values.device)
        padded = self.values.new_zeros(real.size, self.values.shape[1]).index_copy(0, slots, self.values)
        return padded.unflatten(0, real.shape)

    def __getitem__(self, samples: slice) -> "Scores":
        start, stop, _ = samples.indices(len(self.offsets) - 1)
        return Scores(
            self.values[self.offsets[start] : self.offsets[stop]],
            self.offsets[start : stop + 1] - self.offsets[start],
            None if self.expert_usage is None else self.expert_usage[samples],
        )

    def updated(self, members: Sequence[int], part: "Scores") -> "Scores":
        """A copy in which `part` gives the scores of the samples `members`."""
        if not members:
            return self
        device = self.values.device
        slots = np.concatenate([np.arange(self.offsets[member], self.offsets[member + 1]) for member in members])
        values = self.values.index_copy(0, copy_to_device(slots, device), part.values)
        usage = self.expert_usage
        if part.expert_usage is not None:
            if usage is None:
                usage = values.new_zeros(len(self.offsets) - 1, *part.expert_usage.shape[1:])
            usage = usage.index_copy(0, copy_to_device(members, device), part.expert_usage)
        return Scores(values, self.offsets, usage)

    def detach(self) -> "Scores":
        usage = None if self.expert_usage is None else self.expert_usage.detach()
        return replace(self, values=self.values.detach(), expert_usage=usage)


def _summary(values: Tensor) -> Summary:
    return Summary(*values[..., : len(Summary._fields)].unbind(-1))
