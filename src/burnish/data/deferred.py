"""Rows with images are encoded as they are drawn, since their pixels would be far larger than the dataset."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from datasets import IterableDataset

from burnish.data.formats import Row
from burnish.data.prepare import Encoder, check_rows

logger = logging.getLogger(__name__)


def deferred(dataset: Any, encoder: Encoder, name: str) -> torch.utils.data.Dataset[Row]:
    """Check the rows now, and encode each when it is asked for."""
    check_rows(dataset, name, encoder=encoder)
    return (_DeferredStream if isinstance(dataset, IterableDataset) else _DeferredRows)(dataset, encoder, name)


class _Deferred:
    def __init__(self, source: Any, encoder: Encoder, name: str) -> None:
        self._source, self._encoder, self._name = source, encoder, name
        self._reported = False

    def _encoded(self, row: Row, index: int) -> Row:
        batch = {column: [value] for column, value in row.items()}
        (encoded,) = self._encoder.encode_batch(batch, [index], self._name, self._source.features)
        if encoded.cut and not self._reported:
            self._reported, limit = True, self._encoder.max_length
            logger.warning("%s: `max_length=%s` cuts row %s, and maybe others.", self._name, limit, index)
        return encoded.columns


class _DeferredRows(_Deferred, torch.utils.data.Dataset[Row]):
    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Row:
        return self._encoded(self._source[index], index)


class _DeferredStream(_Deferred, torch.utils.data.IterableDataset[Row]):
    def set_epoch(self, epoch: int) -> None:
        self._source.set_epoch(epoch)

    def __iter__(self) -> Iterator[Row]:
        return (self._encoded(row, index) for index, row in enumerate(self._source))
