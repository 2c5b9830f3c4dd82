"""The step `select`."""

import heapq
import math
from array import array
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.curate.content import content_of
from burnish.curate.items import Bench, Item, Spool
from burnish.curate.options import SelectOptions
from burnish.curate.reading import Source
from burnish.curate.scoring import DIVERSITY_WIDTH, diversity_text
from burnish.curate.shingles import Shingles
from burnish.declare import check

_USUAL = ("quality", "learnability", "difficulty")
_TAKEN, _PASSED_OVER = ("selected_before", "an earlier round took it"), ("not_selected", "others come first")
_COVER_BITS = 26
# A row is taken if its novelty may be this far from the best. That bounds how often any row is looked at again.
_TOLERANCE = 0.03


class Selecting:
    def __init__(self, options: SelectOptions) -> None:
        self._options, self._earlier = options, [Source(each) for each in options.after or ()]

    def __call__(self, items: Iterator[Item], bench: Bench) -> Iterator[Item]:
        options, cover, taken, last_round = self._options, _Cover(), set[bytes](), 0
        for item in (item for source in self._earlier for item in source.whole()):
            cover.add(cover.cells(item))
            taken.add(_identity(item))
            last_round = max(last_round, int(item.scores.get("round", 1)))
        names = [name for name, weight in options.weights.items() if weight] if options.weights else _USUAL
        values = {name: array("d") for name in names if name != "diversity"}
        was_taken = bytearray()
        with Spool[Item](bench.folder) as spool:
            for item in items:
                spool.append(item)  # even if it was taken, so that scores are scaled alike in each round
                was_taken.append(bool(taken) and _identity(item) in taken)
                for name, column in values.items():
                    column.append(_number(item.scores.get(name, item.row.get(name) if options.weights else None)))
            if not spool:
                return
            fixed, of_novelty = self._priorities(
                {name: np.asarray(each) for name, each in values.items()}, len(spool), bench
            )
            assert options.count is not None
            is_left = np.ones(len(spool), bool)
            picks = _best_first(spool, np.where(np.frombuffer(was_taken, bool), np.nan, fixed), of_novelty, cover)
            for number, (index, priority) in zip(range(options.count * options.rounds), picks, strict=False):
                item, is_left[index] = spool[index], False
                item.scores = item.scores | {
                    "priority": round(priority, 6),
                    "round": last_round + 1 + number // options.count,
                }
                yield item
            for index in map(int, np.flatnonzero(is_left)):
                bench.drop(spool[index], *_TAKEN if was_taken[index] else _PASSED_OVER)

    def _priorities(self, values: Mapping[str, NDArray[Any]], rows: int, bench: Bench) -> tuple[NDArray[Any], float]:
        """What each row's scores give, and what being wholly new would add. Together they are at most 1."""
        present = [name for name, column in values.items() if not np.isnan(column).all()]
        weights = self._options.weights or dict.fromkeys(
            [*(name for name in present if name != "difficulty" or "learnability" not in present), "diversity"], 1.0
        )
        fixed, total = np.zeros(rows), sum(map(abs, weights.values()))
        for name in (name for name in values if name in weights):
            check(name in present, f"No row has a score or a numeric column `{name}`. `score` can add scores.")
            column = values[name] * math.copysign(1, weights[name])
            low, high = np.nanmin(column), np.nanmax(column)
            scaled = (column - low) / (high - low) if high > low else column * 0 + 1
            fixed += abs(weights[name]) * np.nan_to_num(scaled)
            if missing := int(np.isnan(column).sum()):
                bench.notes[f"Rows with no {name}, which count as the worst"] += missing
        return fixed / total, weights.get("diversity", 0) / total


def _number(value: Any) -> float:
    """A CSV file's numbers are text."""
    try:
        return number if math.isfinite(number := float(value)) else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _identity(item: Item) -> bytes:
    return blake2b(repr(content_of(item.row)).encode(), digest_size=16).digest()


class _Cover:
    """The wording of the rows that are taken."""

    def __init__(self) -> None:
        self._is_covered = np.zeros(2**_COVER_BITS, bool)

    def cells(self, item: Item) -> NDArray[Any]:
        return Shingles.of([diversity_text(item)], DIVERSITY_WIDTH).cells(_COVER_BITS)

    def add(self, cells: NDArray[Any]) -> None:
        self._is_covered[cells] = True

    def novelty(self, cells: NDArray[Any]) -> float:
        return np.count_nonzero(~self._is_covered[cells]) / max(len(cells), 1)


def _best_first(
    spool: Spool[Item], fixed: NDArray[Any], of_novelty: float, cover: _Cover
) -> Iterator[tuple[int, float]]:
    """Novelty only falls as rows are taken, so a row's last priority bounds its next, and few need another look."""
    bounds = [
        (-priority - of_novelty, index) for index, priority in enumerate(fixed.tolist()) if not math.isnan(priority)
    ]
    heapq.heapify(bounds)
    while bounds:
        bound, index = heapq.heappop(bounds)
        priority = -bound
        if of_novelty:
            cells = cover.cells(spool[index])
            priority = float(fixed[index] + of_novelty * cover.novelty(cells))
            if priority < -bound - _TOLERANCE * of_novelty:
                heapq.heappush(bounds, (-priority, index))
                continue
            cover.add(cells)
        yield index, priority
