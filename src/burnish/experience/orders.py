"""The read orders. Each gives a group a rank: the lowest is read first, and ties go to the first to arrive."""

import math
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from burnish.experience.buffer import Rules
from burnish.experience.tables import State


class Place(NamedTuple):
    """All that a rank depends on."""

    arrival: int
    priority: float
    uses: int
    since: float  # the random order's clock when it arrived or was last read

    def columns(self, rules: Rules) -> dict[str, Any]:
        if self.uses >= rules.max_uses:
            return {**self._asdict(), "state": State.SPENT.value, "rank": None}
        state = State.USED if self.uses else State.UNREAD
        return {**self._asdict(), "state": state.value, "rank": _RANKS[rules.order](self, rules.seed)}


def _by_chance(place: Place, seed: int) -> float:
    """Each group waits for an exponential time, and a read moves the clock to the last that it took.

    Such waits have no memory, so every read is uniform over all groups, however long each has been there.
    """
    return place.since + random.Random(f"{seed} {place.arrival} {place.uses}").expovariate(1.0)


def _by_priority(place: Place, seed: int) -> float:
    return -(place.priority / (1 + place.uses) if place.priority > 0 else place.priority - place.uses)


_RANKS: dict[str, Callable[[Place, int], float]] = {
    "fifo": lambda place, seed: 0.0,
    "newest": lambda place, seed: -float(place.arrival),
    "least_used": lambda place, seed: float(place.uses),
    "random": _by_chance,
    "priority": _by_priority,
}


def spread(rewards: Iterable[float | None]) -> float:
    """The standard deviation of those that there are."""
    given = [reward for reward in rewards if reward is not None]
    mean = math.fsum(reward / len(given) for reward in given)
    return math.hypot(*sorted(reward - mean for reward in given)) / math.sqrt(len(given) or 1)
