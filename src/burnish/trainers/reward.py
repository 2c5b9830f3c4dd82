"""Reward models: of whole answers from pairs, and of steps from labels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from burnish.data.chat import tokenizer_of
from burnish.data.collators import DataCollatorForLanguageModeling, DataCollatorForRewardModeling
from burnish.data.feedback import RewardEncoder, StepEncoder
from burnish.data.sample import IGNORE, Sample, pooled_sample, unpad
from burnish.declare import check
from burnish.models.head import is_classifier
from burnish.models.loading import transformer_of
from burnish.models.scores import Scores
from burnish.ops.transfer import copy_to_device
from burnish.trainers import setup
from burnish.trainers.base import Batch
from burnish.trainers.config import PRMConfig, RewardConfig
from burnish.trainers.objective import Extreme, Metrics, Objective
from burnish.trainers.offline import OfflineTrainer


class _ClassifierTrainer(OfflineTrainer):
    architecture: ClassVar[Any]
    labels: ClassVar[int]

    def load(self, model: setup.ModelSource, quantization_config: Any, peft_config: Any) -> Any:
        loaded = setup.get_model(
            model, self.args, quantization_config, peft_config, architecture=self.architecture, num_labels=self.labels
        )
        transformer = transformer_of(loaded)
        check(
            is_classifier(transformer) and transformer.config.num_labels == self.labels,
            f"The model must be loaded with {self.architecture.__name__} and `num_labels={self.labels}`.",
        )
        return loaded

    def fit_vocabulary(self) -> Sequence[int]:
        new_tokens = super().fit_vocabulary()
        self._transformer.config.get_text_config().pad_token_id = tokenizer_of(self.processing_class).pad_token_id
        return new_tokens

    def _outputs(self, model: nn.Module, batch: Batch) -> Any:
        return model(**{name: value for name, value in self.model_inputs(batch).items() if name != "labels"})


class BradleyTerry(Objective):
    """Its samples are the chosen texts, then the rejected ones."""

    def __init__(self, rows: list[Sample], pad_token_id: int | None, margins: Tensor, centring: float | None) -> None:
        self._rows, self._margins, self._centring = rows, margins, centring or 0.0
        pairs = len(rows) // 2
        self.samples = [pooled_sample(row.input_ids, pad_token_id) for row in rows]
        self.groups = [(pair, pairs + pair) for pair in range(pairs)]
        self.counts = {"pairs": pairs}

    @property
    def tokens(self) -> int:
        return sum(map(len, self._rows))

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        chosen, rejected = scores.values[:, 0].tensor_split(2)
        losses = self._centring * (chosen + rejected).square() - logsigmoid(chosen - rejected - self._margins)
        return losses.sum() / totals["pairs"]

    def metrics(self, scores: Scores) -> Metrics:
        rewards = scores.values[:, 0]
        chosen, rejected = rewards.tensor_split(2)
        means = {"mean_reward": rewards, "accuracy": chosen > rejected, "margin": chosen - rejected}
        metrics: Metrics = {name: (each.sum(), len(each)) for name, each in means.items()}
        return metrics | {f"{kind}_reward": Extreme.of(rewards, kind) for kind in ("min", "max")}


class RewardTrainer(_ClassifierTrainer):
    """Trains a sequence classifier to give each pair's chosen text the higher score.

    Takes the arguments of `trl.RewardTrainer`. `compute_metrics` gets `[pairs, 2]` scores, chosen first.
    """

    method = "Reward"
    config_class, encoder_class = RewardConfig, RewardEncoder
    architecture, labels = AutoModelForSequenceClassification, 1
    batch_columns = RewardEncoder.token_columns

    def default_collator(self, pad_token_id: int) -> Callable[..., Any]:
        return DataCollatorForRewardModeling(pad_token_id, self.args.padding_multiple)

    def model_inputs(self, batch: Batch) -> Batch:
        return {name: value for name, value in batch.items() if name != "margin"} | {"labels": batch["input_ids"]}

    def objectives(self, batches: Sequence[Batch]) -> list[BradleyTerry]:
        args, pad_token_id = self.args, self._transformer.config.get_text_config().pad_token_id
        margins = (copy_to_device(batch.get("margin", 0.0), args.device) for batch in batches)
        return [
            BradleyTerry(unpad(self.model_inputs(batch)), pad_token_id, margin, args.center_rewards_coefficient)
            for batch, margin in zip(batches, margins, strict=True)
        ]

    def score_whole_batch(self, model: nn.Module, batch: Batch) -> tuple[Scores, Any]:
        outputs = self._outputs(model, batch)
        return Scores(outputs["logits"].float(), np.arange(len(outputs["logits"]) + 1)), outputs

    def prediction_step(self, *arguments: Any, **options: Any) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        loss, logits, _ = super().prediction_step(*arguments, **options)
        if logits is None:
            return loss, None, None
        return loss, logits.view(2, -1).T, logits.new_zeros(len(logits) // 2, dtype=torch.long)


class StepLabels(Objective):
    def __init__(self, rows: list[Sample], device: torch.device) -> None:
        self._rows = rows
        # A sample's label is predicted from the token before it, and a step's from its own last token.
        self.samples = [Sample(np.append(row.input_ids, 0), np.append(IGNORE, row.labels)) for row in rows]
        self.groups = [[index] for index in range(len(rows))]
        self._labels = copy_to_device([label for each in self.samples for label in each.targets], device, torch.long)
        self.counts = {"steps": len(self._labels)}

    @property
    def tokens(self) -> int:
        return sum(map(len, self._rows))

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        return cross_entropy(scores.values, self._labels, reduction="sum") / totals["steps"]

    def metrics(self, scores: Scores) -> Metrics:
        return {"accuracy": ((scores.values.argmax(-1) == self._labels).sum(), len(self._labels))}


class PRMTrainer(_ClassifierTrainer):
    """Trains a token classifier to say, at the end of each step of a solution, whether it is right."""

    method = "PRM"
    config_class, encoder_class = PRMConfig, StepEncoder
    architecture, labels = AutoModelForTokenClassification, 2
    batch_columns = StepEncoder.token_columns

    def default_collator(self, pad_token_id: int) -> Callable[..., Any]:
        return DataCollatorForLanguageModeling(pad_token_id, pad_to_multiple_of=self.args.padding_multiple)

    def tokenised(self, dataset: Any, name: str) -> Any:
        every_step = {} if name == "train_dataset" else {"train_on_last_step_only": False}
        return self.tokenised_with(StepEncoder, dataset, name, **every_step)

    def model_inputs(self, batch: Batch) -> Batch:
        return batch

    def metric_labels(self, batch: Batch) -> Tensor:
        return batch["labels"]

    def objectives(self, batches: Sequence[Batch]) -> list[StepLabels]:
        return [StepLabels(unpad(batch), self.args.device) for batch in batches]

    def score_whole_batch(self, model: nn.Module, batch: Batch) -> tuple[Scores, Any]:
        outputs, labelled = self._outputs(model, batch), batch["labels"] != IGNORE
        return Scores(outputs["logits"][labelled].float(), np.cumsum([0, *labelled.sum(1).tolist()])), outputs
