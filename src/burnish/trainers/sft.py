"""Supervised fine-tuning."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import transformers
from datasets import Dataset
from torch import Tensor

from burnish.data.blocks import into_blocks
from burnish.data.collators import DataCollatorForLanguageModeling
from burnish.data.formats import Row, column_names
from burnish.data.images import has_images
from burnish.data.rows import DataError
from burnish.data.sample import IGNORE, Sample, unpad
from burnish.data.supervised import SupervisedEncoder
from burnish.declare import check
from burnish.models import vocabulary
from burnish.models.scores import Scores
from burnish.ops.language import TOKEN_LOSSES
from burnish.ops.softmax import Summary
from burnish.trainers import setup
from burnish.trainers.base import Batch
from burnish.trainers.config import SFTConfig
from burnish.trainers.objective import Metrics, Objective
from burnish.trainers.offline import OfflineTrainer

_DEFAULT_BLOCK = 1024


class Likelihood(Objective):
    """The mean loss of the scored tokens."""

    def __init__(self, samples: list[Sample], loss_type: str, label_smoothing: float) -> None:
        self._loss_function, self._smoothing = TOKEN_LOSSES[loss_type], label_smoothing
        self.samples = samples
        self.groups = [[index] for index in range(len(samples))]
        self.counts = {"tokens": sum(len(sample.predicting) for sample in samples)}

    def token_loss(self, tokens: Summary) -> Tensor:
        losses = self._loss_function(tokens.logps)
        return torch.lerp(losses, -tokens.mean_logp, self._smoothing) if self._smoothing else losses

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        return self.token_loss(scores.tokens).sum() / totals["tokens"]

    def metrics(self, scores: Scores) -> Metrics:
        tokens, count = scores.tokens, self.counts["tokens"]
        return {"entropy": (tokens.entropy.sum(), count), "mean_token_accuracy": (tokens.is_top1.sum(), count)}


class SFTTrainer(OfflineTrainer):
    """Fine-tunes a causal language model on text, conversations or prompt-completion rows.

    Takes the arguments of `trl.SFTTrainer`. `model` is a Hub id, a folder, or a transformers or PEFT model.
    """

    method = "SFT"
    config_class: ClassVar[type[SFTConfig]] = SFTConfig
    encoder_class: ClassVar[type[SupervisedEncoder]] = SupervisedEncoder
    batch_columns = ("input_ids", "labels", "seq_lengths", "completion_mask", "assistant_masks")

    args: SFTConfig

    def __init__(
        self,
        model: setup.ModelSource,
        args: SFTConfig | transformers.TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[transformers.TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        peft_config: Any = None,
        formatting_func: Callable[[Row], str] | None = None,
        quantization_config: Any = None,
    ) -> None:
        args = self.config_class.coerce(args, setup.default_output_dir(model, self.method))
        _check_arguments(args, data_collator, compute_loss_func, formatting_func)
        self._formatting_func = formatting_func
        super().__init__(
            *(model, args, data_collator, train_dataset, eval_dataset, processing_class),
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            peft_config=peft_config,
            quantization_config=quantization_config,
        )

    def default_collator(self, pad_token_id: int) -> Callable[..., Any]:
        completion_only = self.args.completion_only_loss is not False
        return DataCollatorForLanguageModeling(
            pad_token_id, completion_only_loss=completion_only, pad_to_multiple_of=self.args.padding_multiple
        )

    def fit_vocabulary(self) -> Sequence[int]:
        new_tokens = super().fit_vocabulary()
        vocabulary.stop_at_end_of_turn(self._transformer, self.processing_class)
        return new_tokens

    def tokenised(self, dataset: Any, name: str) -> Any:
        args = self.args
        if isinstance(args.dataset_kwargs, dict) and args.dataset_kwargs.get("skip_prepare_dataset"):
            return dataset
        packing = args.packing if name == "train_dataset" or args.eval_packing is None else args.eval_packing
        encoder = self.encoder_class.from_options(
            args, self.processing_class, formatting_func=self._formatting_func, **setup.input_limits(self._transformer)
        )
        if encoder.image_reader and has_images(dataset):
            check(
                not packing, f"{name} has images, which cannot be packed. Turn off `packing`: no padding is computed."
            )
            return self.encoded(self._shuffled(dataset), encoder, name)
        block = args.max_length or min(_DEFAULT_BLOCK, encoder.context_length or _DEFAULT_BLOCK)
        if packing:
            encoder = encoder.before_packing(block, splits_rows=args.packing_strategy != "bfd")

        dataset = self.encoded(dataset, encoder, name)
        with args.main_process_first(desc="arranging the dataset"):
            if packing:
                dataset = self._shuffled(dataset.select_columns(["input_ids", "labels", "seq_lengths"]))
                options = {"num_proc": args.dataset_num_proc, "desc": f"Packing {name}"}
                options = options if isinstance(dataset, Dataset) else {}
                dataset = into_blocks(dataset, block, args.packing_strategy, truncate=False, **options)
            if self._own_collator is not None:
                dataset = _for_own_collator(dataset, self._own_collator, name)
            return self._shuffled(dataset)

    def _shuffled(self, dataset: Any) -> Any:
        return dataset.shuffle(seed=self.args.seed) if self.args.shuffle_dataset else dataset

    def model_inputs(self, batch: Batch) -> Batch:
        return batch

    def metric_labels(self, batch: Batch) -> Tensor:
        return batch["labels"]

    def objectives(self, batches: Sequence[Batch]) -> list[Likelihood]:
        return [Likelihood(unpad(batch), self.args.loss_type, self.args.label_smoothing_factor) for batch in batches]

    def items_in(self, batches: Sequence[Batch]) -> Tensor | None:
        """Only the labels that are predicted count."""
        if "labels" not in batches[0]:
            raise DataError("The data collator must give `labels`, with -100 where a token is not trained on.")
        if not self.needs_whole_batch(batches[0]):
            return None
        count = sum(each.counts["tokens"] for each in self.objectives(batches))
        return self.accelerator.reduce(torch.tensor(count, device=self.args.device), "sum")


def _check_arguments(args: SFTConfig, collator: Any, loss_func: Any, formatting_func: Any) -> None:
    if collator is not None and (args.packing or args.eval_packing) and args.packing_strategy != "wrapped":
        raise ValueError("A `data_collator` would let packed rows see each other. Leave it out, or turn off `packing`.")
    if loss_func is not None and args.loss_type != "nll":
        raise ValueError("Pass `compute_loss_func` or set `loss_type`, but not both.")
    if formatting_func is not None and args.completion_only_loss:
        raise ValueError("`formatting_func` gives one text, in which `completion_only_loss` finds no completion.")


def _for_own_collator(dataset: Any, collator: Any, name: str) -> Any:
    """Give a user's collator the columns that it can expect."""
    from_transformers = type(collator).__module__.startswith("transformers.")
    makes_labels = isinstance(collator, transformers.DataCollatorForLanguageModeling)

    def adapt(row: Row) -> Row:
        if len(row.get("seq_lengths", ())) > 1:
            raise DataError(f"{name} has rows of several sequences, which a `data_collator` would join. Leave it out.")
        if makes_labels and IGNORE in row["labels"]:
            raise DataError(f"{name} has masked tokens, which this `data_collator` would train on. Leave it out.")
        return {} if from_transformers else {"completion_mask": [int(label != IGNORE) for label in row["labels"]]}

    unwanted = {"seq_lengths", "labels"} if makes_labels else {"seq_lengths"}
    return dataset.map(adapt, remove_columns=sorted(unwanted & set(column_names(dataset))))
