"""Hashes of every few consecutive bytes of many texts at once, and how common each is."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from burnish.curate.items import Spool

_BATCH_BYTES, _BATCH_TEXTS = 2**17, 4096  # so that a batch's arrays stay in the processor's cache
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_TABLE_BITS = 22


class Shingles(NamedTuple):
    hashes: NDArray[np.uint64]  # text after text
    offsets: NDArray[np.int64]  # [texts + 1]

    @classmethod
    def of(cls, texts: Sequence[bytes], width: int) -> "Shingles":
        """One for each byte, as a text is padded. `width` is at most 8."""
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        data = bytes(8).join([*texts, bytes(8)])
        windows = np.ndarray(len(data) - 8, "<u8", data, strides=(1,))
        is_text = np.ones(len(windows), bool)
        is_text[(np.cumsum(lengths + 8) - 8)[:, None] + np.arange(8)] = False
        hashes = (windows[is_text] & np.uint64(2 ** (8 * width) - 1)) * _MIXER
        return cls(hashes, np.append(0, np.cumsum(lengths)))

    def cells(self, bits: int = _TABLE_BITS) -> NDArray[np.int64]:
        """Their places in a table."""
        return (self.hashes >> np.uint64(64 - bits)).view(np.int64)

    def sums(self, values: NDArray[Any]) -> NDArray[Any]:
        """For each text, of one value for each shingle."""
        return np.diff(np.append(0, np.cumsum(values))[self.offsets])

    def only(self, kept: NDArray[np.bool_]) -> "Shingles":
        return Shingles(self.hashes[kept], np.append(0, np.cumsum(self.sums(kept))))


class Corpus:
    """Texts on disk, with a count of their shingles in a table of fixed size."""

    def __init__(self, folder: Path, width: int) -> None:
        self._width, self._batches = width, Spool[list[bytes]](folder)
        self._batch: list[bytes] = []
        self._held = self.texts = 0
        self.counts = np.zeros(2**_TABLE_BITS, np.uint32)

    def add(self, text: bytes) -> None:
        self._batch.append(text)
        self._held, self.texts = self._held + len(text), self.texts + 1
        if self._held >= _BATCH_BYTES or len(self._batch) == _BATCH_TEXTS:
            self._flush()

    def _flush(self) -> None:
        if self._batch:
            np.add.at(self.counts, Shingles.of(self._batch, self._width).cells(), np.uint32(1))
            self._batches.append(self._batch)
            self._batch, self._held = [], 0

    def read(self) -> Iterator[tuple[list[bytes], Shingles]]:
        """Once, after the last text. The counts are whole from this call on."""
        self._flush()
        return ((batch, Shingles.of(batch, self._width)) for batch in self._batches)

    def __enter__(self) -> "Corpus":
        return self

    def __exit__(self, *_: Any) -> None:
        self._batches.__exit__()
