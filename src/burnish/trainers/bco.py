"""Binary classifier optimisation: KTO's trainer with the bco loss, and matching of the prompts' distributions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from burnish.data.chat import tokenizer_of
from burnish.declare import check
from burnish.trainers import setup
from burnish.trainers.callbacks.completions import CompletionsAtEvaluation
from burnish.trainers.config import BCOConfig
from burnish.trainers.kto import LOSS_WEIGHT, KTOTrainer
from burnish.trainers.metrics import BatchMetrics, MetricHistory


def fit_log_odds(features: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
    """Logistic regression in which both classes weigh the same, with a penalty of half the squared coefficients."""
    features, targets = features.double(), labels.double()
    weights = 0.5 / torch.where(labels, labels.sum(), (~labels).sum()).double()
    slope, bias = (features.new_zeros(size, requires_grad=True) for size in (features.shape[1], 1))
    optimizer = torch.optim.LBFGS([slope, bias], max_iter=1000, tolerance_change=1e-14, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        misfit = binary_cross_entropy_with_logits(features @ slope + bias, targets, weights, reduction="sum")
        loss = misfit + slope.square().sum() / (2 * len(labels))
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return lambda rows: rows.double() @ slope.detach() + bias.detach()


@dataclass
class _WithLossWeights:
    collator: Callable[..., Any]

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {**self.collator(rows), LOSS_WEIGHT: torch.tensor([row[LOSS_WEIGHT] for row in rows])}


class BCOTrainer(KTOTrainer):
    """Trains a model's reward, less the mean of all rewards so far, to tell good answers from bad ones.

    Takes the arguments of TRL 1.5's `BCOTrainer`. With `embedding_func` and `embedding_tokenizer`, a bad answer weighs
    more the more its prompt is like those of the good ones.
    """

    method = "BCO"
    config_class = BCOConfig
    batch_columns = (*KTOTrainer.batch_columns, LOSS_WEIGHT)

    args: BCOConfig
    data_collator: Callable[..., Any]

    def __init__(
        self,
        model: setup.ModelSource,
        ref_model: setup.ModelSource | None = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        data_collator: Callable[..., Any] | None = None,
        *,
        model_adapter_name: str | None = None,
        ref_adapter_name: str | None = None,
        embedding_func: Callable[..., Tensor] | None = None,
        embedding_tokenizer: Any = None,
        **named: Any,
    ) -> None:
        check(
            model_adapter_name is None and ref_adapter_name is None,
            "`model_adapter_name` and `ref_adapter_name` are not supported: the reference is the model as it is now, "
            "with its active adapter. For another, pass `ref_model`.",
        )
        check(
            (embedding_func is None) == (embedding_tokenizer is None),
            "Pass both `embedding_func` and `embedding_tokenizer`, or neither.",
        )
        self.embedding_func, self.embedding_tokenizer = embedding_func, embedding_tokenizer
        self._log_odds: Callable[[Tensor], Tensor] | None = None
        super().__init__(model, ref_model, args, data_collator, train_dataset, eval_dataset, processing_class, **named)
        if embedding_func is not None:
            self.train_dataset = self._with_density_ratios(self.train_dataset, "train_dataset")
            self.eval_dataset = self.map_eval_datasets(self._with_density_ratios, self.eval_dataset)
            self.data_collator = _WithLossWeights(self.data_collator)
        if self.args.generate_during_eval:
            self.add_callback(CompletionsAtEvaluation(self))

    def arranged(self, dataset: Dataset) -> Dataset:
        return dataset

    def prepare_eval_dataset(self, dataset: Any, name: str) -> Any:
        dataset = super().prepare_eval_dataset(dataset, name)
        return dataset if self.embedding_func is None else self._with_density_ratios(dataset, name)

    def _with_density_ratios(self, dataset: Any, name: str) -> Dataset:
        """The first dataset, which is the training data, also fits the classifier. Its sample follows from the seed."""
        check(isinstance(dataset, Dataset), f"`embedding_func` needs the whole of {name}, which is a stream.")
        args, good = self.args, dataset.select_columns("label").with_format("numpy")[:]["label"].astype(bool)
        sides = np.flatnonzero(good), np.flatnonzero(~good)
        if self._log_odds is None:
            check(all(map(len, sides)), f"`embedding_func` needs both good and bad answers in {name}.")
            random = np.random.RandomState(args.seed)  # draws what TRL does
            drawn = np.concatenate([random.choice(each, min(len(each), args.prompt_sample_size)) for each in sides])
            self._log_odds = fit_log_odds(torch.cat([*self._embedded(dataset, drawn)]), torch.from_numpy(good[drawn]))
        weights = np.ones(len(dataset), dtype=np.float32)
        if len(sides[1]):
            ratios = torch.cat([*map(self._log_odds, self._embedded(dataset, sides[1]))]).exp()
            weights[sides[1]] = ratios.clamp(args.min_density_ratio, args.max_density_ratio).numpy()
        return dataset.select_columns([each for each in dataset.column_names if each != LOSS_WEIGHT]).add_column(
            LOSS_WEIGHT, weights
        )

    @torch.no_grad()
    def _embedded(self, dataset: Dataset, rows: np.ndarray) -> Iterator[Tensor]:
        assert self.embedding_func is not None
        tokenizer, size = tokenizer_of(self.processing_class), self.args.per_device_train_batch_size
        for batch in dataset.select_columns("prompt_ids").select(rows).iter(size):
            texts = [tokenizer.decode(ids).removeprefix(tokenizer.bos_token or "") for ids in batch["prompt_ids"]]
            inputs = self.embedding_tokenizer(
                texts, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt"
            ).to(self.args.device)
            vectors = self.embedding_func(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
            is_table = vectors.dim() == 2 and len(vectors) == len(texts)
            check(is_table and bool(vectors.isfinite().all()), "`embedding_func` must give a finite vector per prompt.")
            yield vectors.cpu()

    def append_batch_metrics(self, history: MetricHistory, metrics: BatchMetrics) -> None:
        """A side's metrics are means over its answers since the last log, where KTO's are over micro-batches."""
        for name, value in metrics.items():
            history[name] += [float(value)] * int(value.count) if name.startswith(("rewards/", "logps/")) else [value]
        if history["rewards/chosen"] and history["rewards/rejected"]:
            history["rewards/margins"] = [fmean(history["rewards/chosen"]) - fmean(history["rewards/rejected"])]
