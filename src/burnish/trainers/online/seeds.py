"""The random streams of an online run, kept apart."""

from collections.abc import Sequence

import numpy as np

TRAINING, EVALUATION, SHUFFLING, DRAWING = range(4)


def episode_seeds(stream: Sequence[int], count: int) -> list[int]:
    """`stream` is the run's seed, one of the above, and the batch's number."""
    return np.random.default_rng(stream).integers(2**63, size=count).tolist()
