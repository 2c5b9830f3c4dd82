"""Draw tasks by how much their rewards vary, since a group of equal rewards teaches nothing."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from safetensors.numpy import load_file, save_file

from burnish.data.formats import Row
from burnish.data.rows import SCORES, decoded, decoded_row
from burnish.declare import check
from burnish.trainers.online.config import GroupConfig
from burnish.trainers.online.seeds import DRAWING

NO_STREAM = "`priority_sampling` draws from all the rows, so it cannot take a stream."


class Priorities:
    """A task's priority is a moving average of its groups' spreads, as a share of the widest that rewards allow.

    It starts from the row's curated `priority` or `learnability`, or else from 1, so that new tasks are soon tried.
    Outcomes of different tasks may come in any order, to the same effect.
    """

    def __init__(self, dataset: Any, config: GroupConfig) -> None:
        check(isinstance(dataset, Dataset), NO_STREAM)
        self._dataset, self._config = dataset, config
        self._priors = _first_priorities(dataset)  # what is left of them
        self._spreads = np.zeros(len(dataset))  # in the rewards' own unit
        self._range = np.array([math.inf, -math.inf])  # of all rewards so far

    @property
    def values(self) -> np.ndarray:
        widest = (self._range[1] - self._range[0]) / 2
        return self._priors + (self._spreads / widest if widest > 0 else 0)

    def draw(self, count: int, batch: int) -> list[int]:
        """Different rows, each as likely as its priority and the floor. It is the same on all ranks."""
        random = np.random.default_rng([self._config.order_seed or 0, DRAWING, batch])
        arrivals = random.standard_exponential(len(self._dataset)) / (self.values + self._config.priority_floor)
        return np.sort(np.argpartition(arrivals, count - 1)[:count]).tolist()

    def rows(self, indices: Sequence[int]) -> list[Row]:
        return [decoded_row(self._dataset[index], self._dataset.features) for index in indices]

    def update(self, index: int, rewards: Sequence[float]) -> None:
        """A group with fewer than two rewards has taught nothing either."""
        known, rate = [each for each in rewards if not math.isnan(each)], self._config.priority_update_rate
        if known:
            self._range[:] = min(self._range[0], *known), max(self._range[1], *known)
        self._priors[index] *= 1 - rate
        self._spreads[index] += rate * ((np.std(known) if known else 0.0) - self._spreads[index])

    def save(self, path: Path) -> None:
        save_file({"priors": self._priors, "spreads": self._spreads, "range": self._range}, path)

    def load(self, path: Path) -> None:
        saved = load_file(path)
        check(
            len(saved["priors"]) == len(self._dataset),
            f"{path} has the priorities of {len(saved['priors']):,} tasks, but there are {len(self._dataset):,} now. "
            "Set `ignore_data_skip` to begin them anew.",
        )
        self._priors, self._spreads, self._range = (saved[name].copy() for name in ("priors", "spreads", "range"))


def _first_priorities(dataset: Dataset) -> np.ndarray:
    if SCORES not in dataset.column_names:
        return np.ones(len(dataset))
    batches = dataset.select_columns([SCORES]).iter(10_000)
    rows = (each or {} for batch in batches for each in decoded(batch[SCORES], dataset.features[SCORES]))
    given = (next((row[name] for name in ("priority", "learnability") if row.get(name) is not None), 1) for row in rows)
    return np.nan_to_num(np.fromiter(given, float), nan=1.0).clip(0, 1)
