"""What the trainers on a dataset's own answers share: loading, encoding, and for some a reference."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import tqdm
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from burnish.data.chat import tokenizer_of
from burnish.data.collators import DataCollatorForLanguageModeling, DataCollatorForPreference, with_answer_labels
from burnish.data.deferred import deferred
from burnish.data.images import has_images
from burnish.data.prepare import Encoder, prepare
from burnish.declare import check
from burnish.models import vocabulary
from burnish.models.loading import disable_dropout
from burnish.models.scores import Scores
from burnish.ops.transfer import copy_to_device
from burnish.trainers import setup
from burnish.trainers.base import BaseTrainer, Batch
from burnish.trainers.config import TrainerConfig
from burnish.trainers.fingerprints import hash_dataset
from burnish.trainers.objective import Objective
from burnish.trainers.step import Step

_PRECOMPUTE_BATCH = 64
_BUILT_IN_COLLATORS = (DataCollatorForLanguageModeling, DataCollatorForPreference)


class OfflineTrainer(BaseTrainer):
    config_class: ClassVar[type[TrainerConfig]]
    encoder_class: ClassVar[type[Encoder]]

    train_dataset: Any
    eval_dataset: Any

    def __init__(
        self,
        model: setup.ModelSource,
        args: Any = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
        quantization_config: Any = None,
        **trainer_arguments: Any,
    ) -> None:
        """`trainer_arguments` are those of `transformers.Trainer`, such as `preprocess_logits_for_metrics`."""
        check(trainer_arguments.pop("model_init", None) is None, "`model_init` is not supported. Pass `model`.")
        self.args = args = self.config_class.coerce(args, setup.default_output_dir(model, self.method))
        loaded = self.load(model, quantization_config, peft_config)
        self.load_processing_class(processing_class, model, loaded, [train_dataset, eval_dataset])
        processing_class = self.processing_class
        self._own_collator = None if isinstance(data_collator, _BUILT_IN_COLLATORS) else data_collator
        self.policy_model = loaded = setup.with_adapter(loaded, peft_config, args, self.fit_vocabulary())
        if getattr(args, "disable_dropout", False):
            disable_dropout(loaded)
        super().__init__(
            loaded,
            args,
            data_collator=data_collator or self.default_collator(tokenizer_of(processing_class).pad_token_id or 0),
            train_dataset=self.tokenised(train_dataset, "train_dataset"),
            eval_dataset=self.map_eval_datasets(self.tokenised, eval_dataset),
            processing_class=processing_class,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            **trainer_arguments,
        )
        self.dataset_hash = hash_dataset(train_dataset)

    def default_collator(self, pad_token_id: int) -> Callable[..., Any]:
        args = self.args
        return DataCollatorForPreference(pad_token_id, args.max_length, args.truncation_mode, args.padding_multiple)

    def load(self, model: setup.ModelSource, quantization_config: Any, peft_config: Any) -> Any:
        return setup.get_model(model, self.args, quantization_config, peft_config)

    def fit_vocabulary(self) -> Sequence[int]:
        """Returns the ids of any new tokens."""
        return vocabulary.apply_options(self._transformer, self.processing_class, self.args)

    def tokenised(self, dataset: Any, name: str) -> Any:
        return self.tokenised_with(self.encoder_class, dataset, name)

    def tokenised_with(self, encoder_class: type[Encoder], dataset: Any, name: str, **overrides: Any) -> Any:
        args, limits = self.args, setup.input_limits(self._transformer)
        encoder = encoder_class.from_options(args, self.processing_class, **limits, **overrides)
        return self.encoded(dataset, encoder, name)

    def encoded(self, dataset: Any, encoder: Encoder, name: str) -> Any:
        args = self.args
        if encoder.image_reader and has_images(dataset):
            if self._own_collator is None:
                return deferred(dataset, encoder, name)
            args.remove_unused_columns = False  # as in TRL, the collator gets the rows as they are
            return dataset
        with args.main_process_first(desc="preparing the dataset"):
            keep_text = not args.remove_unused_columns
            return prepare(dataset, encoder, name, num_proc=args.dataset_num_proc, keep_text=keep_text)

    def prepare_eval_dataset(self, dataset: Any, name: str) -> Any:
        return self.tokenised(dataset, name)

    def model_inputs(self, batch: Batch) -> Batch:
        return with_answer_labels(batch)

    def get_train_dataloader(self) -> Any:
        """Batches stay on the host, where their trees are built. Only a pack's tensors are copied to the device."""
        loader = super().get_train_dataloader()
        if isinstance(loader, DataLoaderShard):
            loader.device = None
        return loader

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device) -> Any:
        batches = list(islice(epoch_iterator, num_batches))
        return batches, self.items_in(batches) if batches else None

    def items_in(self, batches: Sequence[Batch]) -> Tensor | None:
        """What a loss that goes through `compute_loss` divides by. With None, it is a mean over its batch."""
        return None


class ReferencedTrainer(OfflineTrainer):
    """Without `ref_model`, the reference is the model as it is now, with any adapter that it has."""

    def __init__(
        self,
        model: setup.ModelSource,
        ref_model: setup.ModelSource | None = None,
        args: Any = None,
        *more: Any,
        **named: Any,
    ) -> None:
        args = self.config_class.coerce(args, setup.default_output_dir(model, self.method))
        given = setup.get_reference(ref_model, model, args)
        super().__init__(model, args, *more, **named)
        self.set_up_reference(self.model, given, used_once=args.precompute_ref_log_probs)
        scored = self._with_reference_scores(self.train_dataset, "train_dataset")
        if args.precompute_ref_log_probs and scored is self.train_dataset:  # the rows came with their scores
            self.reference_hash = self.reference_source = None
        self.train_dataset = scored
        self.eval_dataset = self.map_eval_datasets(self._with_reference_scores, self.eval_dataset)
        if self._reference and not self._reference.lasts:
            self._scorers.clear()
            self._reference = None

    @property
    @abstractmethod
    def reference_columns(self) -> Sequence[str]:
        """Where precomputed log-probs stand. A batch has a block of samples for each."""

    @abstractmethod
    def reference_objective(self, batch: Batch) -> Objective:
        """What the reference scores of a batch."""

    def answer_logps(self, scores: Scores) -> Tensor:
        return scores.padded().logps.sum(1)

    def reference_logps(self, batches: Sequence[Batch]) -> list[Tensor]:
        if self.args.precompute_ref_log_probs:
            return [
                copy_to_device(torch.cat([batch[name] for name in self.reference_columns]), self.args.device)
                for batch in batches
            ]
        return self._score_with_reference(batches)

    def prepare_eval_dataset(self, dataset: Any, name: str) -> Any:
        return self._with_reference_scores(self.tokenised(dataset, name), name)

    def _with_reference_scores(self, dataset: Any, name: str) -> Any:
        columns = self.reference_columns
        if not self.args.precompute_ref_log_probs:
            return dataset
        if not isinstance(dataset, Dataset):
            raise ValueError(f"`precompute_ref_log_probs` needs the whole of {name}, which is a stream or has images.")
        if set(columns) <= set(dataset.column_names):
            return dataset
        collated = [column for column in dataset.column_names if column in self.batch_columns]
        rows = dataset.select_columns(collated) if self.args.remove_unused_columns else dataset
        size = self.args.precompute_ref_batch_size or _PRECOMPUTE_BATCH
        batches = self.accelerator.prepare(DataLoader(rows, size, collate_fn=self.data_collator))
        scored = []
        with torch.random.fork_rng(devices=[]):  # a data loader draws a seed
            for batch in tqdm(batches, desc=f"Scoring {name} with the reference", disable=self.args.disable_tqdm):
                (logps,) = self._score_with_reference([batch])
                scored.append(self.accelerator.gather_for_metrics(logps.view(len(columns), -1).T).cpu())
        for column, logps in zip(columns, torch.cat(scored).T, strict=True):
            dataset = dataset.add_column(column, logps.contiguous().numpy())
        return dataset

    @torch.no_grad()
    def _score_with_reference(self, batches: Sequence[Batch]) -> list[Tensor]:
        reference = self._reference
        if reference is None:
            raise ValueError(
                "A new dataset cannot be scored, as `precompute_ref_log_probs` kept no reference model. "
                "Pass the dataset to the trainer as `eval_dataset`, or pass a `ref_model`."
            )
        with reference.active():
            return [
                self.answer_logps(each) for each in self.reference_scores(batches, reference.wrapped, reference.model)
            ]

    def reference_scores(self, batches: Sequence[Batch], wrapped: Any, model: Any) -> Sequence[Scores]:
        objectives = self.with_router_loss([self.reference_objective(batch) for batch in batches])
        scorer, needs = self.scorer(wrapped, model), replace(self.needs, statistics=False)
        return Step(objectives, scorer, needs, self.accelerator).score()
