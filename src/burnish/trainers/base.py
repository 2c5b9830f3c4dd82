"""The base of every trainer. A method adds its dataset encoder and its objective."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from datasets import IterableDataset
from torch import Tensor, nn

from burnish.data.sample import IMAGES
from burnish.models.head import Needs
from burnish.models.heap import GradientBuffers
from burnish.models.limits import experts_per_token
from burnish.models.scorer import score_with_logits
from burnish.models.scores import Scores
from burnish.models.vision import with_pixels
from burnish.overrides import is_overridden, raise_if_overridden
from burnish.signals import Interrupted, holding_signals
from burnish.trainers import checkpoints, overrides, setup
from burnish.trainers.callbacks.metrics_file import MetricsFile
from burnish.trainers.callbacks.short_runs import ShortRunLogging
from burnish.trainers.callbacks.stopping import SaveOnInterruption
from burnish.trainers.config import TrainerConfig
from burnish.trainers.metrics import BatchMetrics, MetricHistory, MetricLog
from burnish.trainers.objective import Objective, RouterBalanced
from burnish.trainers.parallel import EpochOrder, without_repeats
from burnish.trainers.resuming import ResumableTrainer
from burnish.trainers.saving import CloseCheckpoint
from burnish.trainers.step import Step

logger = logging.getLogger(__name__)

Batch = Mapping[str, Any]

# What the tree stands in for. Lengths for flash attention only repeat what `position_ids` says.
_TOKEN_INPUTS = {"input_ids", "labels", "attention_mask", "position_ids", IMAGES}
_TOKEN_INPUTS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_OVERRIDE_ADVICE = (
    "Prepare rows with `Dataset.map`, compute rewards in `reward_funcs`, and add a loss to the tables of `burnish.ops` "
    "or, in an offline trainer, override `compute_loss`."
)


class BaseTrainer(ResumableTrainer, ABC):
    batch_columns: ClassVar[Sequence[str]]  # what the collator gets of each row
    _signature_columns: Any
    unused_methods: ClassVar[Sequence[str]] = ("_get_num_items_in_batch", "_has_mixed_mesh_grads")  # of `Trainer`

    def __new__(cls, *_: Any, **__: Any) -> Any:
        trainer = super().__new__(cls)
        trainer._inspect_overrides()  # before any model is loaded
        return trainer

    def _inspect_overrides(self) -> None:
        raise_if_overridden(self, overrides.list_unused_methods(type(self)), _OVERRIDE_ADVICE)
        self._padded_overrides = [name for name in overrides.PADDED_BATCH_METHODS if is_overridden(self, name)]

    def __init__(self, model: nn.Module, args: TrainerConfig, **trainer_arguments: Any) -> None:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError(
                "The model has no trainable parameter. Load an adapter with `is_trainable=True`, "
                "pass `peft_config`, or unfreeze some weights."
            )
        self._router_weight = setup.router_weight(self._transformer, args.router_aux_loss_coef)
        experts = experts_per_token(self._transformer.config) if self._router_weight else None
        self.needs = Needs(statistics=True, experts_per_token=experts)
        if isinstance(trainer_arguments["train_dataset"], IterableDataset | torch.utils.data.IterableDataset):
            args.accelerator_config.dispatch_batches = False  # it would join batches of different widths
        super().__init__(model=model, args=args, **trainer_arguments)

        self.model_accepts_loss_kwargs = True  # `compute_loss` divides by `num_items_in_batch` if it gets one
        self._log = self._metrics = MetricLog(self.accelerator, self.append_batch_metrics)
        self.add_callback(EpochOrder())
        self.add_callback(ShortRunLogging())
        self.add_callback(MetricsFile(self.method))
        self._transformer.add_model_tags(["burnish", self.method.lower()])
        self.wrapped = model  # as the latest step got it, inside whatever distributes it
        self._waiting: list[Batch] = []
        self._gradient_buffers = GradientBuffers()
        self._explained_whole_logits = False

    # What a method defines

    @abstractmethod
    def prepare_eval_dataset(self, dataset: Any, name: str) -> Any:
        """Check and tokenise a dataset to evaluate on. `name` is what errors call it."""

    @abstractmethod
    def objectives(self, batches: Sequence[Batch]) -> Sequence[Objective]:
        """The objective of each of a step's micro-batches."""

    def model_inputs(self, batch: Batch) -> Batch:
        """A collator's batch as the model takes it, with `labels`."""
        return batch

    def score_whole_batch(self, model: nn.Module, batch: Batch) -> tuple[Scores, Any]:
        """The scores of a batch that runs as it is, and the model's outputs."""
        return score_with_logits(model, self.model_inputs(batch), self.needs)

    def metric_labels(self, batch: Batch) -> Tensor:
        """What `compute_metrics` gets as labels."""
        return batch["input_ids"]

    def append_batch_metrics(self, history: MetricHistory, metrics: BatchMetrics) -> None:
        """Add one micro-batch's metrics to the lists whose means are logged."""
        for name, value in metrics.items():
            history[name].append(value)

    def take_evaluation_metrics(self) -> dict[str, float]:
        """Return the metrics of the evaluation that has just ended, and clear its history."""
        return self._log.take("eval")

    # Steps

    def with_router_loss(self, objectives: Sequence[Objective]) -> Sequence[Objective]:
        return [RouterBalanced(each, self._router_weight) for each in objectives] if self._router_weight else objectives

    def record(self, objectives: Sequence[Objective], scores: Sequence[Scores]) -> None:
        with torch.no_grad():
            metrics = [objective.metrics(each) for objective, each in zip(objectives, scores, strict=True)]
        tokens = sum(objective.tokens for objective in objectives)
        self._log.add("train" if self.model.training else "eval", metrics, tokens)

    def _own_inputs(self, batch: Batch) -> list[str]:
        """The model inputs from a user's collator that have no place in a tree."""
        inputs = self.model_inputs(batch)
        own_mask = "attention_mask" in inputs and inputs["attention_mask"].dim() != 2
        return sorted(inputs.keys() - _TOKEN_INPUTS) + ["attention_mask"] * own_mask

    def whole_batch_reason(self, batch: Batch) -> str | None:
        """Why the user's code needs this batch to go through the model as it is, if it does."""
        if self.compute_loss_func is not None or "compute_loss" in self._padded_overrides:
            return "a custom loss may read whole logits"
        if self._padded_overrides:
            return f"`{self._padded_overrides[0]}` is overridden"
        if own_inputs := self._own_inputs(batch):
            return f"the collator gives the model {', '.join(own_inputs)}"
        noisy = self.args.neftune_noise_alpha and self.model.training
        return "NEFTune scales its noise by the batch's width" if noisy else None

    def needs_whole_batch(self, batch: Batch) -> bool:
        reason = self.whole_batch_reason(batch)
        if reason and not self._explained_whole_logits:
            logger.warning("Batches run on padded rows, which is slower: %s.", reason)
            self._explained_whole_logits = True
        return reason is not None

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        """Micro-batches wait for the last of their step, and then all run together."""
        self.wrapped = model
        self.get_module_cache(model).set_training_mode()
        if self.is_deepspeed_enabled:
            self._guard.delegate_to(model.optimizer)
        if self.needs_whole_batch(inputs):
            loss = super().training_step(model, with_pixels(inputs), num_items_in_batch)
        else:
            self._waiting.append(inputs)
            if not self.accelerator.sync_gradients:
                return torch.zeros((), device=self.args.device)
            batches, self._waiting = self._waiting, []
            batches[-1] = without_repeats(inputs, self.args, self.accelerator, training=True)
            if hasattr(self.optimizer, "train"):  # schedule-free optimizers have modes
                self.optimizer.train()
            loss = self.train_on(model, batches)
        self._guard.record_loss(self.accelerator.reduce(loss, "sum"))
        return loss

    def train_on(self, model: nn.Module, batches: Sequence[Batch]) -> Tensor:
        """Leave a step's gradient in the model, and return its loss."""
        self.scorer(model)  # the policy is probed before any reference that shares its weights
        return self.backward(model, self.objectives(batches))

    def backward(self, model: nn.Module, objectives: Sequence[Objective]) -> Tensor:
        objectives = self.with_router_loss(objectives)
        parameters = [] if self.is_sharded else self.get_module_cache(model).parameters
        is_first = all([parameter.grad is None for parameter in parameters])  # noqa: C419 (a generator is slower)
        with self._gradient_buffers.lent_to(parameters) if self.args.device.type == "cpu" else nullcontext():
            loss, scores = Step(objectives, self.scorer(model), self.needs, self.accelerator).backward(is_first)
        self.record(objectives, scores)
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The loss of one micro-batch from whole logits. Training uses it only when `needs_whole_batch`."""
        (objective,) = self.with_router_loss(self.objectives([inputs]))
        scores, outputs = self.score_whole_batch(model, inputs)
        totals = {name: float(max(count, 1)) for name, count in objective.counts.items()}
        ranks = self.accelerator.num_processes
        if num_items_in_batch is not None:
            totals |= {"tokens": max(float(num_items_in_batch), 1) / ranks}
            totals |= {"batches": getattr(self, "current_gradient_accumulation_steps", 1)}
        if self.compute_loss_func is None:
            loss = objective.loss(scores, totals)
        else:
            loss = self.compute_loss_func(outputs, inputs["labels"], num_items_in_batch=num_items_in_batch)
            loss = loss if num_items_in_batch is None else loss * ranks
        self.record([objective], [scores])
        return (loss, outputs) if return_outputs else loss

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        self.wrapped, inputs = model, self._prepare_inputs(inputs)
        if not prediction_loss_only:
            loss, outputs = self.compute_loss(model, with_pixels(inputs), return_outputs=True)
            return loss, outputs["logits"], self.metric_labels(inputs)
        if self.needs_whole_batch(inputs):
            return self.compute_loss(model, with_pixels(inputs)), None, None
        self.scorer(model)
        inputs = without_repeats(inputs, self.args, self.accelerator, training=False)
        return self.evaluation_loss(model, self.objectives([inputs])), None, None

    def evaluation_loss(self, model: nn.Module, objectives: Sequence[Objective], over_ranks: bool = False) -> Tensor:
        """Of one batch, as a mean over this rank's rows, or as a part whose mean over ranks is the whole's."""
        (objective,) = objectives = self.with_router_loss(objectives)
        step = Step(objectives, self.scorer(model), self.needs, self.accelerator)
        scores = step.score()
        totals = step.totals() if over_ranks else {name: max(count, 1) for name, count in objective.counts.items()}
        loss = objective.loss(scores[0], totals)
        self.record(objectives, scores)
        return loss

    # Runs

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train, from the start or from a checkpoint.

        Args:
            resume_from_checkpoint: A checkpoint, a directory of them, or True for `output_dir`. By default, the
                config's. Further arguments are those of `transformers.Trainer.train`.

        Returns:
            A `TrainOutput`, with the step count, the mean loss and the metrics.

        Raises:
            ValueError: A setting has changed in a way that the checkpoint cannot follow, or `output_dir` is in use or
                has files that the run would overwrite.
            TypeError: A method that Burnish never calls is overridden.
        """
        self._inspect_overrides()  # a script may have assigned methods since construction
        with holding_signals() as interruption, self.caching_modules():
            last_callbacks = [CloseCheckpoint(), SaveOnInterruption(interruption)]
            for callback in last_callbacks:
                self.add_callback(callback)
            try:
                return super().train(resume_from_checkpoint, *args, **kwargs)
            except Interrupted:
                if not interruption:  # it came from another rank, or from a callback
                    raise
            finally:
                for callback in last_callbacks:
                    self.remove_callback(callback)
                self._gradient_buffers.release()
                for scorer in self._scorers.values():
                    scorer.release_memory()

    def get_checkpoint_state(self) -> dict[str, Any]:
        counts = {"num_tokens": self._log.tokens, "skipped_steps": self._guard.count_skipped_steps()}
        return super().get_checkpoint_state() | counts

    def load_extra_state(self, checkpoint: Path | None) -> None:
        super().load_extra_state(checkpoint)
        self._waiting = []
        if checkpoint:
            state = checkpoints.read_state(checkpoint)
            self._log.tokens = state.get("num_tokens", 0)
            self._guard.restore_skip_count(state.get("skipped_steps", 0))

    @staticmethod
    def map_eval_datasets(function: Callable[[Any, str], Any], datasets: Any) -> Any:
        """Apply `function` to a dataset and its name, or to each in a dictionary of datasets."""
        if isinstance(datasets, dict):
            return {name: function(each, f"eval_dataset[{name!r}]") for name, each in datasets.items()}
        return None if datasets is None else function(datasets, "eval_dataset")

    def _prepared(self, dataset: Any, name: str) -> Any:
        own = [self.train_dataset, *(self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else ())]
        if dataset is None or isinstance(dataset, str) or any(dataset is each for each in [self.eval_dataset, *own]):
            return dataset
        return self.prepare_eval_dataset(dataset, name)

    def _set_signature_columns_if_needed(self) -> None:
        if self._signature_columns is None:
            self._signature_columns = [*self.batch_columns, IMAGES]

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        self._set_signature_columns_if_needed()  # an override lists TRL's columns, and so lacks some of Burnish's
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, *self.batch_columns, IMAGES]))
        return super()._get_dataloader(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return super().get_eval_dataloader(self._prepared(eval_dataset, "eval_dataset"))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return super().get_test_dataloader(self._prepared(test_dataset, "test_dataset"))

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        for name, value in self.take_evaluation_metrics().items():
            output.metrics.setdefault(f"{metric_key_prefix}_{name}", value)
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs |= self._log.take("train")
            if skip_count := self._guard.count_skipped_steps():
                logs["skipped_steps"] = skip_count
        super().log(logs, start_time)
