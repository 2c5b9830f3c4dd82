"""The one unit of training data."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORE = -100

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]


IMAGES = "sequence_images"  # in an encoded row, the `Images` or None of each sequence; in a batch, that of each row


@dataclass(frozen=True, eq=False)
class Images:
    """All the images in a sequence, whose tokens lie from `start` to `end`."""

    key: int  # below 0, and a hash of the images and of the tokens up to `end`
    start: int
    end: int
    pixels: Mapping[str, np.ndarray]  # the model's inputs, whose first axis runs over sequences or images
    per_token: Mapping[str, np.ndarray]  # more of them, such as token types; the last entry stands for later tokens


def distinguished(ids: Ints, images: Images | None) -> Ints:
    """Tokens under which sequences share a prefix only as far as their images are equal too."""
    if images is None or len(ids) <= images.start:
        return ids
    keys = ids.copy()
    keys[images.start] = images.key
    return keys


@dataclass(frozen=True, eq=False)
class Sample:
    """A token sequence. `labels[i]` is predicted from `input_ids[:i]`, unless it is `IGNORE` or `i` is 0."""

    input_ids: Ints
    labels: Ints
    images: Images | None = None

    def __len__(self) -> int:
        return len(self.input_ids)

    @cached_property
    def predicting(self) -> Ints:
        """The positions whose next label is scored."""
        return np.flatnonzero(self.labels[1:] != IGNORE)

    @property
    def targets(self) -> Ints:
        return self.labels[self.predicting + 1]

    @property
    def context(self) -> Ints:
        """The tokens that can affect a score."""
        if not len(self.predicting):
            return self.input_ids[:0]
        return self.input_ids[: max(self.predicting[-1] + 1, self.images.end if self.images else 0)]


def real_tokens(batch: Mapping[str, Any]) -> NDArray[np.bool_]:
    """Which of a batch's `[rows, tokens]` are not padding."""
    mask = batch.get("attention_mask")
    if mask is None or mask.dim() != 2:
        return np.ones(batch["input_ids"].shape, dtype=bool)
    return mask.cpu().numpy() != 0


def unpad(batch: Mapping[str, Any]) -> list[Sample]:
    """The samples in a collator's `[rows, tokens]` tensors. A row holds several where `position_ids` restart."""
    input_ids = batch["input_ids"].cpu().numpy().astype(np.int64)
    labels = batch["labels"].cpu().numpy().astype(np.int64)
    real = real_tokens(batch)
    restarts = np.zeros_like(real)
    if "position_ids" in batch and batch["position_ids"].shape == real.shape:
        restarts |= batch["position_ids"].cpu().numpy() == 0

    samples: list[Sample] = []
    for row, keep in enumerate(real):
        cuts = np.flatnonzero(restarts[row, keep][1:]) + 1
        images = batch[IMAGES][row] if IMAGES in batch and batch[IMAGES][row] else repeat(None)
        samples += map(Sample, np.split(input_ids[row, keep], cuts), np.split(labels[row, keep], cuts), images)
    return samples


def pooled_sample(ids: Ints, pad_token_id: int | None) -> Sample:
    """One that is scored after its last token which is not padding, as sequence classifiers pool."""
    ids = ids[: np.flatnonzero(ids != pad_token_id).max(initial=0) + 1]
    return Sample(np.append(ids, 0), np.append(np.full(len(ids), IGNORE), 0))
