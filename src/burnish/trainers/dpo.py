"""Direct preference optimisation."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.data.collators import REFERENCE_COLUMNS
from burnish.data.preference import PreferenceEncoder
from burnish.data.sample import Sample, unpad
from burnish.models.head import Needs
from burnish.models.scorer import score_with_logits
from burnish.models.scores import Scores
from burnish.ops.preference import PAIR_LOSSES, Pairs, Side, answer_logps, on_policy_weights
from burnish.trainers.base import Batch
from burnish.trainers.config import DPOConfig
from burnish.trainers.objective import Metrics, Objective
from burnish.trainers.offline import ReferencedTrainer


def _answer_logps(scores: Scores, args: DPOConfig) -> Tensor:
    return answer_logps(scores.padded().logps, scores.lengths, args.ld_alpha)


class Preference(Objective):
    """The mean loss of a batch of pairs. Its samples are the chosen answers, then the rejected ones."""

    reference_logps: Tensor  # [samples]

    def __init__(self, samples: list[Sample], args: DPOConfig) -> None:
        self._args = args
        self._pairs = pairs = len(samples) // 2
        self.samples = samples
        chosen_tokens = sum(len(sample.predicting) for sample in samples[:pairs])
        self.counts = {"pairs": pairs, "chosen_tokens": chosen_tokens}
        spans_batch = (
            args.use_weighting if name == "sft" else PAIR_LOSSES[name].sorts_batch for name in args.loss_type
        )
        self.groups = [range(2 * pairs)] if any(spans_batch) else [(pair, pairs + pair) for pair in range(pairs)]

    def _scored_pairs(self, scores: Scores) -> Pairs:
        args = self._args
        columns = (_answer_logps(scores, args), self.reference_logps, scores.lengths)
        chosen, rejected = map(Side, *(column.tensor_split(2) for column in columns))
        divergence = (args.f_divergence_type, args.f_alpha_divergence_coef)
        return Pairs(chosen, rejected, args.beta, args.label_smoothing, args.discopop_tau, *divergence)

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        args, pairs = self._args, self._scored_pairs(scores)
        weights = torch.ones_like(pairs.chosen.logps)
        if args.use_weighting:
            tokens = scores.padded()
            weights = on_policy_weights(tokens.logps, tokens.log_collision.detach(), scores.lengths)

        mean_weight = weights.sum() / max(self._pairs, 1)

        def term(name: str) -> Tensor:
            if name == "sft":
                return -scores[: self._pairs].tokens.logps.sum() * mean_weight / totals["chosen_tokens"]
            return (weights * PAIR_LOSSES[name].compute(pairs)).sum() / totals["pairs"]

        mix = zip(args.loss_type, args.loss_weights or [1.0] * len(args.loss_type), strict=True)
        return torch.stack([weight * term(name) for name, weight in mix]).sum()

    def metrics(self, scores: Scores) -> Metrics:
        pairs = self._scored_pairs(scores)
        chosen_rewards, rejected_rewards = pairs.rewards
        chosen, rejected = scores[: self._pairs].tokens, scores[self._pairs :].tokens
        values = {
            "entropy": scores.tokens.entropy,
            "logits/chosen": chosen.mean_logit,
            "logits/rejected": rejected.mean_logit,
            "mean_token_accuracy": chosen.is_top1,
            "rewards/chosen": chosen_rewards,
            "rewards/rejected": rejected_rewards,
            "rewards/accuracies": chosen_rewards > rejected_rewards,
            "rewards/margins": chosen_rewards - rejected_rewards,
            "logps/chosen": pairs.chosen.logps,
            "logps/rejected": pairs.rejected.logps,
        }
        return {name: (value.sum(), len(value)) for name, value in values.items()}


class DPOTrainer(ReferencedTrainer):
    """Trains a causal language model to prefer each pair's chosen answer to its rejected one.

    Takes the arguments of `trl.DPOTrainer`. Without `ref_model`, the reference is the model as it is now,
    with any adapter that it has.
    """

    method = "DPO"
    config_class, encoder_class = DPOConfig, PreferenceEncoder
    batch_columns = (*PreferenceEncoder.token_columns, *REFERENCE_COLUMNS)

    args: DPOConfig

    @property
    def reference_columns(self) -> Sequence[str]:
        return REFERENCE_COLUMNS

    def reference_objective(self, batch: Batch) -> Preference:
        return Preference(unpad(self.model_inputs(batch)), self.args)

    def answer_logps(self, scores: Scores) -> Tensor:
        return _answer_logps(scores, self.args)

    def reference_scores(self, batches: Sequence[Batch], wrapped: Any, model: Any) -> Sequence[Scores]:
        # The reference takes the policy's route, so that equal weights give a log-ratio of exactly 0.
        if self.needs_whole_batch(batches[0]):
            return [score_with_logits(wrapped, self.model_inputs(batch), Needs())[0] for batch in batches]
        return super().reference_scores(batches, wrapped, model)

    def objectives(self, batches: Sequence[Batch]) -> list[Preference]:
        objectives = [self.reference_objective(batch) for batch in batches]
        for objective, logps in zip(objectives, self.reference_logps(batches), strict=True):
            objective.reference_logps = logps
        return objectives
