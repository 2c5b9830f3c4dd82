"""Score a student against its teachers.

A teacher runs on the same pack and keeps only its last hidden states. Its head is applied in the student's chunks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.packer import Budget
from burnish.data.sample import Ints, Sample
from burnish.models.head import Needs
from burnish.models.scorer import FILLER, Scorer
from burnish.models.scores import Scores
from burnish.models.sharding import is_sharded, read_whole
from burnish.ops.divergence import divergences
from burnish.ops.softmax import LogitTransform


@dataclass(frozen=True, eq=False)
class TaughtSample(Sample):
    teacher: int = 0


def teacher_of(sample: Sample) -> int:
    return sample.teacher if isinstance(sample, TaughtSample) else 0


class TaughtScorer(Scorer):
    """A token's scores are the divergence from its sample's teacher, and the student's entropy."""

    def __init__(
        self,
        model: Any,
        budget: Budget,
        *,
        teachers: Sequence[Scorer],
        beta: float,
        autocast: Callable[[], Any] = nullcontext,
        **options: Any,
    ) -> None:
        """The teachers run inside `autocast()`."""
        super().__init__(model, budget, **options)
        self._teachers, self._beta, self._autocast, self.columns = teachers, beta, autocast, 2
        for teacher in teachers:
            self.pack_also_for(teacher)

    @contextmanager
    def forward(self, samples: Sequence[Sample], needs: Needs, checkpointed: bool = False) -> Iterator[Scores]:
        samples = samples or [FILLER]
        with self._autocast():
            lesson = _Lesson(self._teachers, samples, needs.temperature, self._beta)
        with self.staged(samples, needs, checkpointed, lesson) as (inputs, read):
            yield read(self.wrapped(**inputs))


class _Lesson:
    """What the teachers make of one pack's scored tokens."""

    def __init__(self, teachers: Sequence[Scorer], samples: Sequence[Sample], temperature: float, beta: float) -> None:
        self._beta = beta
        self.kinds: Ints = np.repeat(list(map(teacher_of, samples)), [len(each.predicting) for each in samples])
        self._rows = np.empty_like(self.kinds)  # of each token, among its teacher's states
        self._heads: dict[int, tuple[Tensor, Callable[[Tensor], Tensor]]] = {}
        for number, teacher in enumerate(teachers):
            own = [sample for sample in samples if teacher_of(sample) == number]
            if own or is_sharded(teacher.model):
                with torch.no_grad(), teacher.forward(own, Needs(hidden_states=True)) as scores:
                    self._heads[number] = scores.values, _head_of(teacher, temperature)
                self._rows[self.kinds == number] = np.arange(np.count_nonzero(self.kinds == number))

    def compare(self, logits: Tensor, transform: LogitTransform, tokens: Ints) -> Tensor:
        return divergences(logits, transform, self._logits(tokens), self._beta)

    @torch.no_grad()
    def _logits(self, tokens: Ints) -> Tensor:
        kinds, parts = self.kinds[tokens], []
        for number in np.unique(kinds).tolist():
            states, head = self._heads[number]
            parts.append(head(states[self._rows[tokens[kinds == number]]]))
        return parts[0] if len(parts) == 1 else torch.cat(parts)[kinds.argsort(kind="stable").argsort()]


def _head_of(teacher: Scorer, temperature: float) -> Callable[[Tensor], Tensor]:
    head = teacher.traits.head
    transform = (head.transform if head else LogitTransform()).at(temperature)
    project = _projection(teacher, head.module) if head else torch.nn.Identity()  # without one, states are logits

    def logits(states: Tensor) -> Tensor:
        raw = project(states)
        return raw if transform == LogitTransform() else transform(raw.float())

    return logits


def _projection(teacher: Scorer, head: Any) -> Callable[[Tensor], Tensor]:
    weight, project = head.weight, teacher.forwards.get(head, head)
    if is_sharded(teacher.model):  # outside its own forward pass, nothing gathers its weights
        weight, bias = read_whole(weight), None if head.bias is None else read_whole(head.bias)
        project = partial(torch.nn.functional.linear, weight=weight, bias=bias)
    dtype = weight.dtype if weight.is_floating_point() else teacher.model.dtype
    return lambda states: project(states.to(weight.device, dtype))
