"""A row on its way through a pipeline, and what a step has at hand."""

import pickle
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from burnish.data.formats import Row
from burnish.data.rows import PROVENANCE, SCORES, SOURCE, DataError

T = TypeVar("T")

OPENING_ROWS = 1000  # they show which columns the data has
_FORMAT_VERSION = 1  # of a row's provenance, which states it only from 2 on


@dataclass(slots=True)
class Item:
    """Steps replace its parts, and never change one in place, as the rows made from it share them."""

    row: Row
    source: str  # where it was first read
    steps: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    model_made: dict[str, str] = field(default_factory=dict)  # by column or score, the model that made it

    @classmethod
    def read(cls, row: Row, source: str) -> "Item":
        """It takes the row over. One that was curated before keeps its first source."""
        source = row.pop(SOURCE, None) or source
        before, scores = row.pop(PROVENANCE, None) or {}, row.pop(SCORES, None) or {}
        if not (before or scores):
            return cls(row, source)
        if not (isinstance(before, dict) and isinstance(scores, dict)):
            raise DataError(f"`{PROVENANCE}` and `{SCORES}` must be objects")
        if before.get("format_version", _FORMAT_VERSION) != _FORMAT_VERSION:
            raise DataError("a later version of Burnish wrote it")
        item = cls(row, before.get("source") or source, before.get("steps", []), scores, before.get("model_made", {}))
        has_shape = isinstance(item.steps, list) and isinstance(item.model_made, dict)
        if not (
            has_shape and all(isinstance(each, str) for each in (item.source, *item.steps, *item.model_made.values()))
        ):
            raise DataError(f"`{PROVENANCE}` must have a `source` and a list of `steps`, as text")
        if not all(isinstance(each, int | float) for each in scores.values()):
            raise DataError(f"`{SCORES}` must hold numbers")
        return item

    def written(self) -> Row:
        provenance: dict[str, Any] = {"source": self.source, "steps": self.steps}
        if self.model_made:
            provenance["model_made"] = self.model_made
        return {**self.row, **({SCORES: self.scores} if self.scores else {}), PROVENANCE: provenance}


@dataclass(frozen=True)
class Bench:
    """Where a step works."""

    folder: Path  # outlasts a kill, and is removed once the output is whole
    drop: Callable[[Item, str, str], None]  # with a reason to count by, and the cause in words
    features: dict[str, Any]  # the Arrow types of the input's columns; a step takes out those that it rewrites
    notes: Counter[str]  # what the user should know, with the number of rows


class Step(Protocol):
    """Making one checks all that can be checked without the rows."""

    def __call__(self, items: Iterator[Item], bench: Bench) -> Iterator[Item]: ...


class Spool(Generic[T]):
    """A list on disk. Its file has no name and ends with the process, so nothing can tamper with its pickles."""

    def __init__(self, folder: Path | None) -> None:
        self._file, self._ends = tempfile.TemporaryFile(dir=folder), array("q", [0])  # noqa: SIM115

    def append(self, value: T) -> None:
        """Before anything is read."""
        self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(value, pickle.HIGHEST_PROTOCOL)))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> T:
        self._file.seek(self._ends[index])
        return pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index]))

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __enter__(self) -> "Spool[T]":
        return self

    def __exit__(self, *_: Any) -> None:
        self._file.close()


def batched(values: Iterable[T], size: int) -> Iterator[list[T]]:
    values = iter(values)
    return iter(lambda: list(islice(values, size)), [])
