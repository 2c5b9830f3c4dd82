"""Metrics between two log entries. They stay on the device until they are read."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from burnish.ops.transfer import copy_to_device
from burnish.trainers.objective import Extreme, Metrics

MetricHistory = defaultdict[str, list[float]]
BatchMetrics = dict[str, "BatchValue"]  # of one micro-batch, over all ranks

_MAX_PENDING_STEPS = 1000
_TOKEN_BASE = 2**20  # a token count is sent as two digits, each of which is exact in fp32


class BatchValue(float):
    """One batch's value of a metric, with what an evaluation needs to combine it with those of other batches."""

    count: float  # of the items that it averages
    kind: str  # "mean", "min" or "max"

    def __new__(cls, value: float, count: float = 1, kind: str = "mean") -> "BatchValue":
        self = super().__new__(cls, value)
        self.count, self.kind = count, kind
        return self


def combine_batch_values(values: Sequence[float]) -> float:
    """Return the metric over all items of all batches. A plain float, as a subclass may append, counts as one item."""
    kind = getattr(values[0], "kind", "mean")
    if kind != "mean":
        return float(min(values) if kind == "min" else max(values))
    counts = [getattr(value, "count", 1) for value in values]
    return math.fsum(value * count for value, count in zip(values, counts, strict=True)) / sum(counts)


class _PendingStep(NamedTuple):
    mode: str
    kinds: list[dict[str, str]]  # for each micro-batch, whether each metric is a "mean", a "min" or a "max"
    numbers: Tensor  # [ranks, columns]: the token count, then a value and a count for each metric


class MetricLog(Mapping[str, MetricHistory]):
    """The history of each mode, with one value for each micro-batch, taken across all ranks.

    As in TRL, training logs their mean. Evaluation logs the metric over all items, whatever the batch size.

    `append_batch` adds the metrics of one micro-batch to a history. Subclasses of a trainer may also append to it.
    """

    def __init__(self, accelerator: Accelerator, append_batch: Callable[[MetricHistory, BatchMetrics], None]) -> None:
        self._accelerator, self._append_batch = accelerator, append_batch
        self._histories: dict[str, MetricHistory] = {"train": defaultdict(list), "eval": defaultdict(list)}
        self._pending: list[_PendingStep] = []
        self._token_count = 0

    def __getitem__(self, mode: str) -> MetricHistory:
        self._read_pending()
        return self._histories[mode]

    def __iter__(self) -> Iterator[str]:
        return iter(self._histories)

    def __len__(self) -> int:
        return len(self._histories)

    @property
    def tokens(self) -> int:
        """The number of tokens trained on so far, over all ranks."""
        self._read_pending()
        return self._token_count

    @tokens.setter
    def tokens(self, token_count: int) -> None:
        self._read_pending()
        self._token_count = token_count

    def add(self, mode: str, micro_batches: Sequence[Metrics], tokens: int) -> None:
        """Every rank must make the call. It does not synchronize the device."""
        numbers: list[Tensor | float] = [*divmod(tokens, _TOKEN_BASE)]
        for metrics in micro_batches:
            for metric in metrics.values():
                numbers += (metric.value, 0) if isinstance(metric, Extreme) else metric
        device = self._accelerator.device
        on_device = {index: number for index, number in enumerate(numbers) if isinstance(number, Tensor)}
        on_host = {index: number for index, number in enumerate(numbers) if index not in on_device}
        columns = [copy_to_device(list(on_host.values()), device, torch.float32)]
        if on_device:
            columns.append(torch.stack([number.detach().to(device, torch.float32) for number in on_device.values()]))
        kinds = [
            {name: metric.kind if isinstance(metric, Extreme) else "mean" for name, metric in metrics.items()}
            for metrics in micro_batches
        ]
        # Ranks may differ in which numbers are tensors, so the order is restored before gathering.
        order = [*on_host, *on_device]
        row = torch.cat(columns)[copy_to_device(sorted(range(len(order)), key=order.__getitem__), device)]
        self._pending.append(_PendingStep(mode, kinds, self._accelerator.gather(row[None])))
        if len(self._pending) == _MAX_PENDING_STEPS:
            self._read_pending()

    def _read_pending(self) -> None:
        pending, self._pending = self._pending, []
        for mode, kinds, numbers in pending:
            pairs = iter(numbers.cpu().double().numpy().reshape(len(numbers), -1, 2).transpose(1, 2, 0))
            high_digits, low_digits = next(pairs)
            for batch_kinds in kinds:
                batch: BatchMetrics = {}
                for (name, kind), (values, counts) in zip(batch_kinds.items(), pairs, strict=False):
                    if kind != "mean":
                        if math.isfinite(extreme := float(getattr(values, kind)())):
                            batch[name] = BatchValue(extreme, kind=kind)
                    elif counts.any():
                        batch[name] = BatchValue(sum(values.tolist()) / float(counts.sum()), int(counts.sum()))
                self._append_batch(self._histories[mode], batch)
            if mode == "train":
                self._token_count += int(high_digits.sum() * _TOKEN_BASE + low_digits.sum())
            self._histories[mode]["num_tokens"] = [self._token_count]

    def take(self, mode: str) -> dict[str, float]:
        combine = combine_batch_values if mode == "eval" else fmean
        metrics = {name: combine(values) for name, values in self[mode].items() if values}
        self[mode].clear()
        return metrics
