"""One optimizer step's forward and backward passes, pack by pack, on every rank in time."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor

from burnish.data.packer import Pack
from burnish.models.head import Needs
from burnish.models.scorer import Scorer
from burnish.models.scores import Scores
from burnish.trainers.objective import Objective, all_samples, sample_slices

logger = logging.getLogger(__name__)

T = TypeVar("T")
_RandomState = tuple[Tensor, ...]
_ADVICE = (
    "A pack of up to {:,} tokens does not fit in memory. Lower `max_tokens_per_pack`, or `max_length` if that is one "
    "sequence, and leave `gradient_checkpointing` unset."
)


class Step:
    """The micro-batches of a step, packed for one model."""

    def __init__(self, objectives: Sequence[Objective], scorer: Scorer, needs: Needs, accelerator: Accelerator) -> None:
        self._objectives, self._scorer, self._needs, self._accelerator = objectives, scorer, needs, accelerator
        self._samples, self._groups = all_samples(objectives)
        self._slices = sample_slices(objectives)
        self._packs = scorer.plan(self._samples, self._groups, needs)

    def _within_memory(self, work: Callable[[], T], undo: Callable[[], None] | None) -> T:
        """If the device runs out of memory, try again in smaller packs. Other ranks could not be told to."""
        can_retry = undo is not None and self._accelerator.distributed_type == DistributedType.NO
        while True:
            try:
                with self._scorer.constant_weights():
                    return work()
            except torch.OutOfMemoryError as error:
                largest = max((pack.size for pack in self._packs), default=0)
                if not (can_retry and self._scorer.shrink_below(largest)):
                    raise torch.OutOfMemoryError(f"{_ADVICE.format(largest)} {error}") from error
            # Only now are the failed pass's tensors free, as the exception held them.
            assert undo is not None
            undo()
            gc.collect()
            logger.warning("A pack of %d tokens did not fit in memory, so packs are smaller from here on.", largest)
            self._packs = self._scorer.plan(self._samples, self._groups, self._needs)

    def _most_on_any_rank(self, *numbers: int) -> list[int]:
        if self._accelerator.num_processes == 1:
            return list(numbers)
        return self._accelerator.gather(torch.tensor([numbers], device=self._accelerator.device)).amax(0).tolist()

    def _in_time(self, packs: list[Pack], at_least: int = 0) -> list[Pack]:
        """Ranks exchange weights and gradients in each pass, so all must run the same number."""
        (count,) = self._most_on_any_rank(max(len(packs), at_least))
        return [Pack([], 0)] * (count - len(packs)) + packs

    def score(self) -> list[Scores]:
        """Each objective's scores, without gradients."""
        scores = self._within_memory(self._score, undo=lambda: None)
        return [scores[where] for where in self._slices]

    def _score(self) -> Scores:
        return self._scorer.score(self._samples, self._in_time(self._packs), self._needs)

    def backward(self, is_first: bool) -> tuple[Tensor, list[Scores]]:
        """Accumulate the step's gradient. Returns the loss, whose mean over ranks is the step's, and the scores.

        `is_first` says that the model holds no gradient yet.
        """
        return self._within_memory(self._backward, self._scorer.wrapped.zero_grad if is_first else None)

    def _backward(self) -> tuple[Tensor, list[Scores]]:
        totals = self.totals()
        known, random_states = self._preview()
        packs = self._in_time(self._packs, at_least=1)
        checkpointed = self._most_on_any_rank(*(pack.size > self._scorer.budget.uncheckpointed for pack in packs))
        uses_deepspeed = self._accelerator.distributed_type == DistributedType.DEEPSPEED
        backward_options = {"scale_wrt_gas": False} if uses_deepspeed else {}
        needs = replace(self._needs, token_loss=self._objectives[0].token_loss)
        owners = np.repeat(np.arange(len(self._objectives)), [len(each.samples) for each in self._objectives])

        for number, pack in enumerate(packs):
            samples = [self._samples[member] for member in pack.members]
            with (
                self._synchronising(number == len(packs) - 1),
                self._replaying(random_states.get(id(pack))),
                self._scorer.forward(samples, needs, bool(checkpointed[number])) as part,
            ):
                # Scores from other packs stand as constants, so the packs' gradients add up to the whole.
                known = known.updated(pack.members, part)
                losses = [
                    self._objectives[owner].loss(known[self._slices[owner]], totals)
                    for owner in np.unique(owners[pack.members]).tolist()
                ]
                loss = torch.stack(losses).sum() if losses else 0 * part.values.sum()
                # A non-finite loss must spoil the gradient, as that is all DeepSpeed and the fp16 scaler look at.
                self._accelerator.backward(loss * (1 + 0 * loss.detach()), **backward_options)
            known = known.detach()

        scores = [known[where] for where in self._slices]
        if len(packs) == 1:
            return loss.detach(), scores
        losses = [objective.loss(each, totals) for objective, each in zip(self._objectives, scores, strict=True)]
        return torch.stack(losses).sum(), scores

    def totals(self) -> dict[str, float]:
        """Counts over all ranks, divided by their number because gradients are averaged over them."""
        names = sorted(self._objectives[0].counts)
        counts = [sum(objective.counts[name] for objective in self._objectives) for name in names]
        ranks = self._accelerator.num_processes
        if ranks > 1:
            own = torch.tensor(counts, dtype=torch.float64, device=self._accelerator.device)
            counts = self._accelerator.reduce(own, "sum").tolist()
        return {name: max(count, 1) / ranks for name, count in zip(names, counts, strict=True)}

    def _preview(self) -> tuple[Scores, dict[int, _RandomState]]:
        """Score in advance the packs that hold the rest of a group, noting the state that drew their dropout."""
        random_states: dict[int, _RandomState] = {}

        def noted(packs: list[Pack]) -> Iterator[Pack]:
            for pack in packs:
                random_states[id(pack)] = self._random_state()
                yield pack

        previewed = self._in_time([pack for pack in self._packs if pack.previewed])
        return self._scorer.score(self._samples, noted(previewed), self._needs), random_states

    def _random_state(self) -> _RandomState:
        device = self._accelerator.device
        others = () if device.type == "cpu" else (torch.get_device_module(device).get_rng_state(device),)
        return (torch.get_rng_state(), *others)

    def _set_random_state(self, state: _RandomState) -> None:
        torch.set_rng_state(state[0])
        for other in state[1:]:
            torch.get_device_module(self._accelerator.device).set_rng_state(other, self._accelerator.device)

    @contextmanager
    def _replaying(self, state: _RandomState | None) -> Iterator[None]:
        if state is None:
            yield
            return
        present = self._random_state()
        self._set_random_state(state)
        yield
        self._set_random_state(present)

    @contextmanager
    def _synchronising(self, last: bool) -> Iterator[None]:
        """Gradients are exchanged, and DeepSpeed steps, only after the last pack."""
        accelerator = self._accelerator
        # Holding back sharded gradients would keep all of them whole on every rank.
        holds_back = not last and isinstance(self._scorer.wrapped, torch.nn.parallel.DistributedDataParallel)
        accelerator.sync_gradients = last
        try:
            with accelerator.no_sync(self._scorer.wrapped) if holds_back else nullcontext():
                yield
        finally:
            accelerator.sync_gradients = True
