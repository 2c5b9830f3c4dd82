"""Steps kept for replay, and how they are drawn."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import psutil

from burnish.control.collector import Rollout
from burnish.control.spaces import ACTION, Array, Arrays
from burnish.declare import check


class Transitions(NamedTuple):
    """Each `[batch, members]`."""

    slots: Array
    live: Array
    choices: Array
    returns: Array
    discounts: Array  # of the value at `next_slots`
    next_slots: Array


class Replay:
    """A ring of rollouts, in which each observation is stored once.

    A slot is one agent's step. A row is all agents' slots at one time, so the next observation is a row further on.
    The head row has the newest observation and is not live. Nor are rows that are yet to be filled.
    """

    def __init__(self, rollout: Rollout, capacity: int) -> None:
        """`rollout` gives the shapes, and `capacity` is in steps of one environment."""
        _, self.num_envs, self._members = rollout.live.shape
        self._stride, self.rows = (
            self.num_envs * self._members,
            max(capacity // self.num_envs, len(rollout.rewards)) + 2,
        )
        self._slots, self.observed = self.rows * self._stride, list(rollout.observations)
        examples = self._columns(rollout)
        needed, memory = self.rows * sum(each[0].nbytes for each in examples.values()), psutil.virtual_memory().total
        check(needed < memory, f"Replay needs {needed / 2**30:.0f} GiB, more than there is. Lower `buffer_size`.")
        self._rows = {name: np.zeros((self.rows, *each.shape[1:]), each.dtype) for name, each in examples.items()}
        self._flat = {name: each.reshape(self._slots, *each.shape[3:]) for name, each in self._rows.items()}
        self.added = 0  # rows, ever

    @staticmethod
    def _columns(rollout: Rollout) -> Arrays:
        steps = {"choices": rollout.draws[ACTION][..., 0], "rewards": rollout.rewards, "discounts": rollout.discounts}
        return {**rollout.observations, **steps, "live": rollout.live}

    def add(self, rollout: Rollout) -> Array:
        """Returns the rows that have changed."""
        self.added += bool(self.added) and not rollout.continues  # the head stays, as the last step's outcome
        rows = np.arange(self.added, self.added + len(rollout.live)) % self.rows
        for name, values in self._columns(rollout).items():
            self._rows[name][rows[: len(values)]] = values
        self._rows["live"][rows[-1]] = False
        self.added += len(rows) - 1
        return rows

    def playing(self, rows: Array) -> Array:
        """`[rows, envs]`: where any agent is live."""
        return np.asarray(self._rows["live"][rows].any(2))

    def uniform(self, count: int, random: np.random.Generator) -> Array:
        """Places, each a row times the number of environments plus an environment."""
        return random.integers(min(self.added, self.rows) * self.num_envs, size=count)

    def transitions(self, places: Array, n_step: int) -> Transitions:
        """Rewards are summed over `n_step` steps, or as far as the episode or the ring goes."""
        live, rewards, discounts = (self._flat[name] for name in ("live", "rewards", "discounts"))
        slots = places[:, None] * self._members + np.arange(self._members)
        returns, discount, after = rewards[slots], discounts[slots], (slots + self._stride) % self._slots
        for _ in range(n_step - 1):
            goes_on = live[after]
            returns += goes_on * discount * rewards[after]
            discount = np.where(goes_on, discount * discounts[after], discount)
            after = (after + goes_on * self._stride) % self._slots
        return Transitions(slots, live[slots], self._flat["choices"][slots], returns, discount, after)

    def windows(self, slots: Array, length: int) -> tuple[Arrays, Array]:
        """The observations and liveness of the `length` steps that end at `slots`, `[length, batch, members, ...]`."""
        steps = (slots - self._stride * np.arange(length - 1, -1, -1)[:, None, None]) % self._slots
        return {name: self._flat[name].take(steps, 0) for name in self.observed}, self._flat["live"][steps]

    @property
    def place_size(self) -> int:
        return sum(self._rows[name][0, 0].size for name in self.observed)

    def state(self) -> Arrays:
        return {name: each[: self.added + 1] for name, each in self._rows.items()} | {"added": np.array(self.added)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.added = int(state["added"])
        fits = state["live"].shape == self._rows["live"][: self.added + 1].shape
        check(fits, "The saved replay has another `num_envs` or `buffer_size`, so training cannot go on from it.")
        for name, each in self._rows.items():
            each[: self.added + 1] = state[name]


class Priorities:
    """Draws places in proportion to their priorities.

    A square of them with the sum of each line is a sum tree of two levels, which takes few calls to NumPy.
    """

    def __init__(self, places: int) -> None:
        self._side = math.isqrt(places - 1) + 1
        self.values, self._sums = np.zeros(self._side**2), np.zeros(self._side)
        self._lines = self.values.reshape(self._side, self._side)
        self.highest = 1.0

    def set(self, places: Array, priorities: Array) -> None:
        self.values[places] = priorities
        self.highest = max(self.highest, float(priorities.max()))
        lines = np.unique(places // self._side)
        self._sums[lines] = self._lines[lines].sum(1)

    def draw(self, count: int, random: np.random.Generator) -> Array:
        """One from each of `count` equal shares of the total."""
        ends = self._sums.cumsum()
        if not ends[-1]:
            return np.zeros(count, int)
        lines = np.searchsorted(ends, (np.arange(count) + 1 - random.random(count)) / count * ends[-1])
        within = self._lines[lines].cumsum(1)
        return lines * self._side + (within < (1 - random.random((count, 1))) * within[:, -1:]).sum(1)
