"""Kahneman-Tversky optimisation, and other losses on answers that are each labelled good or bad."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from datasets import Dataset
from torch import Tensor

from burnish.data.collators import DataCollatorForUnpairedPreference, with_answer_labels
from burnish.data.feedback import UnpairedEncoder
from burnish.data.formats import Row, column_names, unpair_preference_dataset
from burnish.data.preference import PreferenceEncoder
from burnish.data.rows import has_pair_columns
from burnish.data.sample import Sample, unpad
from burnish.models.head import Needs
from burnish.models.scores import Scores
from burnish.ops.preference import UNPAIRED_LOSSES
from burnish.ops.transfer import copy_to_device
from burnish.trainers.base import Batch
from burnish.trainers.config import KTOConfig
from burnish.trainers.metrics import BatchMetrics, MetricHistory
from burnish.trainers.objective import Metrics, NoLoss, Objective
from burnish.trainers.offline import ReferencedTrainer

logger = logging.getLogger(__name__)

_STATE_NAME = "bco_state.json"
LOSS_WEIGHT = "loss_weight"  # a batch may have one for each answer


class Unpaired(Objective):
    """An answer gains as far as its reward is above `baseline`."""

    def __init__(
        self, samples: list[Sample], batch: Batch, reference_logps: Tensor, baseline: Tensor, args: KTOConfig
    ) -> None:
        self._reference_logps, self._baseline, self._args = reference_logps, baseline, args
        self._good = copy_to_device(batch["label"].bool(), baseline.device)
        self._weights = torch.where(self._good, args.desirable_weight, args.undesirable_weight)
        if LOSS_WEIGHT in batch:
            self._weights *= copy_to_device(batch[LOSS_WEIGHT], baseline.device)
        self.samples = samples
        self.groups = [[index] for index in range(len(samples))]
        self.counts = {"answers": len(samples)}

    def _rewards(self, scores: Scores) -> Tensor:
        return self._args.beta * (scores.padded().logps.sum(1) - self._reference_logps)

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        gains = self._rewards(scores) - self._baseline
        losses = UNPAIRED_LOSSES[self._args.loss_type](gains.where(self._good, -gains))
        return (self._weights * losses).sum() / totals["answers"]

    def metrics(self, scores: Scores) -> Metrics:
        tokens, rewards = scores.padded(), self._rewards(scores)
        baseline = (
            {"delta": self._baseline} if self._args.loss_type == "bco" else {"kl": self._baseline / self._args.beta}
        )
        metrics: Metrics = {name: (value, 1) for name, value in baseline.items()}
        metrics["entropy"] = (tokens.entropy.sum(), scores.lengths.sum())
        for side, members in (("chosen", self._good), ("rejected", ~self._good)):
            metrics[f"rewards/{side}"] = (rewards.where(members, 0).sum(), members.sum())
            metrics[f"logps/{side}"] = (tokens.logps.sum(1).where(members, 0).sum(), members.sum())
            metrics[f"logits/{side}"] = (
                tokens.mean_logit.sum(1).where(members, 0).sum(),
                (scores.lengths * members).sum(),
            )
        return metrics


class KTOTrainer(ReferencedTrainer):
    """Trains a causal language model towards answers that are labelled good, and away from the others.

    Takes the arguments of `trl.KTOTrainer`. Pairs are split into two rows each.
    """

    method = "KTO"
    config_class, encoder_class = KTOConfig, UnpairedEncoder
    batch_columns: ClassVar[Sequence[str]] = (
        *UnpairedEncoder.token_columns,
        "KL_completion_ids",
        "ref_logps",
        "ref_KL_logps",
    )

    args: KTOConfig
    _seen_rewards = (0.0, 0.0)  # their sum and number, for BCO

    @property
    def reference_columns(self) -> Sequence[str]:
        return ["ref_logps", "ref_KL_logps"] if self.args.loss_type == "kto" else ["ref_logps"]

    def default_collator(self, pad_token_id: int) -> Callable[..., Any]:
        args = self.args
        return DataCollatorForUnpairedPreference(
            pad_token_id, args.max_length, args.padding_multiple, args.truncation_mode
        )

    def tokenised(self, dataset: Any, name: str) -> Any:
        args = self.args
        with args.main_process_first(desc="splitting pairs"):
            if hasattr(dataset, "features") and has_pair_columns(column_names(dataset)):
                dataset = self._unpaired(dataset, name)
        dataset = super().tokenised(dataset, name)
        if name == "train_dataset" and isinstance(dataset, Dataset):
            dataset = self.arranged(dataset)
        if args.loss_type != "kto" or "KL_completion_ids" in column_names(dataset):
            return dataset
        with args.main_process_first(desc="mismatching answers"):
            return dataset.map(_with_mismatched_answers, batched=True, batch_size=args.per_device_train_batch_size)

    def _unpaired(self, dataset: Any, name: str) -> Any:
        """Pairs are encoded as DPO does it, which finds an implicit prompt, and then split."""
        pairs = self.tokenised_with(PreferenceEncoder, dataset, name).select_columns(PreferenceEncoder.token_columns)
        renamed = pairs.rename_columns({"chosen_ids": "chosen", "rejected_ids": "rejected"})
        return unpair_preference_dataset(renamed).rename_column("completion", "completion_ids")

    def arranged(self, dataset: Dataset) -> Dataset:
        """The training rows, in the order in which they are read."""
        self._check_balance(dataset)
        return dataset.shuffle(seed=self.args.seed)

    def _check_balance(self, dataset: Dataset) -> None:
        good = int(dataset.select_columns("label").with_format("numpy")[:]["label"].sum())
        pulls = (good * self.args.desirable_weight, (len(dataset) - good) * self.args.undesirable_weight)
        if good * 2 != len(dataset) and not pulls[1] <= pulls[0] <= 4 / 3 * pulls[1]:
            logger.warning(
                "%d of %d answers are labelled good. KTO works best if `desirable_weight` times their number is 1 to "
                "1.33 times `undesirable_weight` times that of the others.",
                *(good, len(dataset)),
            )

    def model_inputs(self, batch: Batch) -> Batch:
        own = {
            name: value
            for name, value in batch.items()
            if name not in ("label", LOSS_WEIGHT) and not name.startswith("KL_")
        }
        return with_answer_labels(own)

    def _mismatched(self, batch: Batch) -> list[Sample]:
        inputs = {name.removeprefix("KL_"): value for name, value in batch.items() if name.startswith("KL_")}
        return unpad(with_answer_labels(inputs)) if self.args.loss_type == "kto" else []

    def reference_objective(self, batch: Batch) -> Objective:
        return NoLoss(unpad(self.model_inputs(batch)) + self._mismatched(batch))

    def objectives(self, batches: Sequence[Batch]) -> list[Unpaired]:
        samples = [unpad(self.model_inputs(batch)) for batch in batches]
        references = self.reference_logps(batches)
        baselines = self._baselines(batches, samples, references)
        return [
            Unpaired(own, batch, logps[: len(own)], baseline, self.args)
            for batch, own, logps, baseline in zip(batches, samples, references, baselines, strict=True)
        ]

    def _baselines(
        self, batches: Sequence[Batch], samples: list[list[Sample]], references: list[Tensor]
    ) -> Sequence[Tensor]:
        """KTO's is the mean reward of a micro-batch's mismatched answers, and BCO's that of all answers so far."""
        args = self.args
        if args.loss_type == "apo_zero_unpaired":
            return [each.new_zeros(()) for each in references]
        probed = [self._mismatched(batch) or own for batch, own in zip(batches, samples, strict=True)]
        scores = self.score([sample for each in probed for sample in each], self.scorer(self.wrapped), Needs())
        logps = self.answer_logps(scores).split([len(each) for each in probed])
        sums = [
            (own - reference[len(reference) - len(own) :]).sum()
            for own, reference in zip(logps, references, strict=True)
        ]
        counts = copy_to_device([len(each) for each in logps], args.device, torch.float32)
        own_totals = torch.stack([args.beta * torch.stack(sums), counts], 1)
        totals = self.accelerator.reduce(own_totals, "sum")
        if args.loss_type == "kto":
            return (totals[:, 0] / totals[:, 1]).clamp(min=0).unbind()
        running = (totals.cpu().double().nan_to_num(0, 0, 0) * self.model.training).cumsum(0)
        running += running.new_tensor(self._seen_rewards)
        self._seen_rewards = tuple(running[-1].tolist())
        return (running[:, 0] / running[:, 1].clamp(min=1)).to(totals).unbind()

    def append_batch_metrics(self, history: MetricHistory, metrics: BatchMetrics) -> None:
        super().append_batch_metrics(history, metrics)
        if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
            history["rewards/margins"].append(metrics["rewards/chosen"] - metrics["rewards/rejected"])

    def take_evaluation_metrics(self) -> dict[str, float]:
        metrics = super().take_evaluation_metrics()
        if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return metrics

    def save_extra_state(self, checkpoint: Path) -> None:
        super().save_extra_state(checkpoint)
        if self.args.loss_type == "bco" and self.args.should_save:
            (checkpoint / _STATE_NAME).write_text(json.dumps(self._seen_rewards), encoding="utf-8")

    def load_extra_state(self, checkpoint: Path | None) -> None:
        super().load_extra_state(checkpoint)
        resumes = self.args.loss_type == "bco" and "loss_type" not in self.setting_changes
        self._seen_rewards = (
            tuple(json.loads((checkpoint / _STATE_NAME).read_bytes())) if checkpoint and resumes else (0.0, 0.0)
        )


def _with_mismatched_answers(batch: Row) -> Row:
    answers = list(batch["completion_ids"])
    return {"KL_completion_ids": answers[-1:] + answers[:-1]}
