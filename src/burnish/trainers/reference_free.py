"""Preference methods that need no reference: ORPO, and CPO with SimPO."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from burnish.data.preference import PreferenceEncoder
from burnish.data.sample import IGNORE, Sample, unpad
from burnish.models.scores import Scores
from burnish.ops.preference import contrastive_loss, log_odds
from burnish.ops.transfer import copy_to_device
from burnish.trainers.base import Batch
from burnish.trainers.callbacks.completions import CompletionsAtEvaluation
from burnish.trainers.config import CPOConfig, ORPOConfig
from burnish.trainers.objective import Metrics, Objective
from burnish.trainers.offline import OfflineTrainer


class _Contrast(Objective):
    """A loss on pairs, plus `nll_weight` times the loss of language modelling on the chosen samples."""

    nll_weight = 1.0
    averages = True  # an answer's log-probs

    def __init__(self, samples: list[Sample], answer_lengths: Tensor, args: Any) -> None:
        """Each sample's scored tokens end with its answer."""
        self._pairs = pairs = len(samples) // 2
        self._answer_lengths, self._args = copy_to_device(answer_lengths, args.device), args
        self.samples = samples
        self.groups = [(pair, pairs + pair) for pair in range(pairs)]
        self.counts = {"pairs": pairs, "chosen_tokens": sum(len(sample.predicting) for sample in samples[:pairs])}

    @abstractmethod
    def pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor: ...

    def reward(self, logps: Tensor) -> Tensor:
        return logps

    def _answer_logps(self, scores: Scores) -> tuple[Tensor, ...]:
        tokens = scores.padded().logps
        in_answer = (
            torch.arange(tokens.shape[1], device=tokens.device) >= (scores.lengths - self._answer_lengths)[:, None]
        )
        logps = (tokens * in_answer).sum(1)
        return (logps / self._answer_lengths.clamp(min=1) if self.averages else logps).tensor_split(2)

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        nll = -scores[: self._pairs].tokens.logps.sum() / totals["chosen_tokens"]
        return self.pair_losses(*self._answer_logps(scores)).sum() / totals["pairs"] + self.nll_weight * nll

    def more_metrics(self, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
        return {}

    def metrics(self, scores: Scores) -> Metrics:
        chosen, rejected = self._answer_logps(scores)
        better, worse = (self._args.beta * self.reward(side) for side in (chosen, rejected))
        values = {
            "rewards/chosen": better,
            "rewards/rejected": worse,
            "rewards/accuracies": better > worse,
            "rewards/margins": better - worse,
            "logps/chosen": chosen,
            "logps/rejected": rejected,
            "logits/chosen": scores[: self._pairs].tokens.mean_logit,
            "logits/rejected": scores[self._pairs :].tokens.mean_logit,
            "nll_loss": -scores[: self._pairs].tokens.logps * bool(self.nll_weight),
        }
        return {name: (each.sum(), len(each)) for name, each in (values | self.more_metrics(chosen, rejected)).items()}


class OddsRatio(_Contrast):
    def pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return -self._args.beta * logsigmoid(log_odds(chosen) - log_odds(rejected))

    def more_metrics(self, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
        gap = log_odds(chosen) - log_odds(rejected)
        return {"log_odds_ratio": logsigmoid(gap), "log_odds_chosen": gap}


class Contrastive(_Contrast):
    def __init__(self, samples: list[Sample], answer_lengths: Tensor, args: CPOConfig) -> None:
        super().__init__(samples, answer_lengths, args)
        self.nll_weight, self.averages = args.cpo_alpha, args.loss_type in ("ipo", "simpo")

    def reward(self, logps: Tensor) -> Tensor:
        alpha = self._args.alpha
        return -torch.expm1(-alpha * logps) / alpha if alpha else logps

    def pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        args = self._args
        gap = self.reward(chosen) - self.reward(rejected)
        return contrastive_loss(gap, args.loss_type, args.beta, args.label_smoothing, args.simpo_gamma)


class _ReferenceFreeTrainer(OfflineTrainer):
    encoder_class = PreferenceEncoder
    batch_columns = PreferenceEncoder.token_columns
    objective_class: type[_Contrast]

    args: ORPOConfig | CPOConfig

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if self.args.generate_during_eval:
            self.add_callback(CompletionsAtEvaluation(self))

    def objectives(self, batches: Sequence[Batch]) -> list[_Contrast]:
        return [
            self.objective_class(unpad(self.model_inputs(batch)), _answer_lengths(batch), self.args)
            for batch in batches
        ]


def _answer_lengths(batch: Batch) -> Tensor:
    """Nothing predicts a row's first token."""
    return (batch["completion_mask"] * (batch["attention_mask"].cumsum(1) > 1)).sum(1)


class ORPOTrainer(_ReferenceFreeTrainer):
    """Fine-tunes on each pair's prompt and chosen answer, while raising its odds against the rejected one."""

    method = "ORPO"
    config_class, objective_class = ORPOConfig, OddsRatio

    def model_inputs(self, batch: Batch) -> Batch:
        inputs, pairs = dict(super().model_inputs(batch)), len(batch["input_ids"]) // 2
        inputs["labels"][:pairs] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORE)[:pairs]
        return inputs


class CPOTrainer(_ReferenceFreeTrainer):
    """Prefers each pair's chosen answer by its own likelihood (CPO), or that of its mean token (SimPO)."""

    method = "CPO"
    config_class, objective_class = CPOConfig, Contrastive
