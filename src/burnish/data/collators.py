"""Rows of token ids as padded batches, in TRL's layouts.

Callbacks, metrics and subclasses see these batches. The model sees no padding: see `sample.unpad`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.sample import IGNORE, IMAGES
from burnish.overrides import raise_if_overridden

REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


def kept_slice(max_length: int | None, truncation_mode: str) -> slice:
    """The part of a sequence that `max_length` keeps."""
    if truncation_mode not in ("keep_start", "keep_end"):
        raise ValueError(f"Unknown truncation_mode {truncation_mode!r}: use keep_start or keep_end.")
    return slice(-max_length, None) if max_length and truncation_mode == "keep_end" else slice(max_length)


def masked_labels(row: Mapping[str, Any], completion_only: bool) -> np.ndarray:
    """The labels of a tokenised row, with its mask columns applied."""
    labels = np.asarray(row["input_ids"] if row.get("labels") is None else row["labels"])
    for mask in ("assistant_masks", "completion_mask") if completion_only else ("assistant_masks",):
        if row.get(mask) is not None:
            labels = np.where(np.asarray(row[mask]) != 0, labels, IGNORE)
    return labels


def _pad(rows: Sequence[Any], value: int, multiple: int | None) -> Tensor:
    width = max(map(len, rows))
    padded = np.full((len(rows), width + -width % (multiple or 1)), value, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


class _Collator(ABC):
    """As in TRL, a subclass may override `torch_call`."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        collator = super().__new__(cls)
        raise_if_overridden(collator, ["get_position_ids_from_packed_seq_lengths"], "Override `torch_call`.")
        return collator

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        return self.torch_call(examples)

    @abstractmethod
    def torch_call(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]: ...


@dataclass
class DataCollatorForLanguageModeling(_Collator):
    """Gives `input_ids`, `labels` and `attention_mask`, and `position_ids` if a row holds several sequences."""

    pad_token_id: int
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    completion_only_loss: bool = True
    padding_free: bool = False  # no effect, as padding is never computed
    pad_to_multiple_of: int | None = None

    def torch_call(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        kept = kept_slice(self.max_length, self.truncation_mode)
        input_ids = [row["input_ids"][kept] for row in examples]
        labels = [masked_labels(row, self.completion_only_loss)[kept] for row in examples]
        batch = _padded_rows(input_ids, self) | {"labels": _pad(labels, IGNORE, self.pad_to_multiple_of)}
        if any(len(row.get("seq_lengths", ())) > 1 for row in examples):
            positions = [np.concatenate([np.arange(n) for n in row["seq_lengths"]])[kept] for row in examples]
            batch["position_ids"] = _pad(positions, 0, self.pad_to_multiple_of)
            batch["labels"][batch["position_ids"] == 0] = IGNORE
        return batch | _images([row.get(IMAGES) for row in examples])


@dataclass
class DataCollatorForPreference(_Collator):
    """Gives `input_ids`, `attention_mask` and `completion_mask`: the chosen rows, then the rejected ones."""

    pad_token_id: int
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    pad_to_multiple_of: int | None = None

    def torch_call(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        parts = [(row["prompt_ids"], row[side]) for side in ("chosen_ids", "rejected_ids") for row in examples]
        images = [row.get(IMAGES) and [row[IMAGES][side]] for side in range(2) for row in examples]
        return _answers(parts, self) | _numbers(examples, REFERENCE_COLUMNS) | _images(images)


@dataclass
class DataCollatorForUnpairedPreference(_Collator):
    """Gives `input_ids`, `attention_mask`, `completion_mask` and `label`, and the first three again after `KL_`."""

    pad_token_id: int
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    truncation_mode: str = "keep_start"

    def torch_call(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        batch = _numbers(examples, ("label", "ref_logps", "ref_KL_logps"))
        for prefix in ("", "KL_") if "KL_completion_ids" in examples[0] else ("",):
            parts = [(row["prompt_ids"], row[f"{prefix}completion_ids"]) for row in examples]
            batch |= {prefix + name: value for name, value in _answers(parts, self).items()}
        return batch


@dataclass
class DataCollatorForRewardModeling(_Collator):
    """Gives `input_ids` and `attention_mask`, for the chosen rows and then the rejected ones, and `margin`."""

    pad_token_id: int
    pad_to_multiple_of: int | None = None

    def torch_call(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        rows = [row[side] for side in ("chosen_ids", "rejected_ids") for row in examples]
        return _padded_rows(rows, self) | _numbers(examples, ("margin",))


def _numbers(examples: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> dict[str, Tensor]:
    return {name: torch.tensor([row[name] for row in examples]) for name in columns if name in examples[0]}


def _images(by_row: list[Any]) -> dict[str, Any]:
    return {IMAGES: by_row} if any(by_row) else {}


def _padded_rows(rows: Sequence[Any], collator: Any) -> dict[str, Tensor]:
    return {
        "input_ids": _pad(rows, collator.pad_token_id, collator.pad_to_multiple_of),
        "attention_mask": _pad([np.ones(len(row)) for row in rows], 0, collator.pad_to_multiple_of),
    }


def _answers(parts: Sequence[tuple[Any, Any]], collator: Any) -> dict[str, Tensor]:
    kept = kept_slice(collator.max_length, collator.truncation_mode)
    masks = [np.repeat([0, 1], [len(prompt), len(answer)])[kept] for prompt, answer in parts]
    rows = _padded_rows([np.concatenate(part)[kept] for part in parts], collator)
    return rows | {"completion_mask": _pad(masks, 0, collator.pad_to_multiple_of)}


def with_answer_labels(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A preference batch as a language-modelling batch that scores the answers."""
    inputs = {name: value for name, value in batch.items() if name != "completion_mask" and not name.startswith("ref_")}
    return inputs | {"labels": batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORE)}
