"""Between the plain values of users' functions and the arrays of policies and simulators, a batch at a time."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from gymnasium import spaces

from burnish.control.spaces import ACTION, OBSERVATION, Array, Arrays, Space, categories, clip_array, join, split
from burnish.declare import check

_NUMBERS = "_numbers"  # no sensor can have this name
_LARGEST = 3e38  # of float32


def _as_array(label: str, values: Any, dtype: Any) -> Array:
    try:
        array = np.array(values, dtype)
    except (TypeError, ValueError):
        raise ValueError(f"{label} must be numbers of one shape, but is {values[0]!r:.200}.") from None
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        found = next(value for value, row in zip(values, array, strict=True) if not np.isfinite(row).all())
        raise ValueError(f"{label} is not finite: {found!r:.200}.")
    return array


class Layout:
    """How some named values make a policy's observation: one vector, and any categories and pictures beside it."""

    def __init__(self, names: Sequence[str], example: Sequence[Any], known: Mapping[str, Space]) -> None:
        self._names = list(names)
        arrays = [_as_array(f"`{name}`", [value], np.float32)[0] for name, value in zip(names, example, strict=True)]
        leaves = {
            name: known[name] if name in known else spaces.Box(-np.inf, np.inf, array.shape)
            for name, array in zip(names, arrays, strict=True)
            if name in known or array.ndim > 1
        }
        self._size = sum(array.size for name, array in zip(names, arrays, strict=True) if name not in leaves)
        check(bool(self._size or leaves), "Its policy would see nothing.")
        self._apart, self._is_plain = leaves, not leaves and not any(array.ndim for array in arrays)
        vector = {_NUMBERS: spaces.Box(-np.inf, np.inf, (self._size,))} if self._size else {}
        self.space: Space = spaces.Dict([*vector.items(), *leaves.items()]) if leaves else vector[_NUMBERS]

    def arrays(self, rows: Sequence[Sequence[Any]]) -> Arrays:
        if self._is_plain:
            try:
                flat = list(chain.from_iterable(rows))
                if math.hypot(*flat) < _LARGEST and set(map(len, rows)) == {self._size}:
                    return {OBSERVATION: np.fromiter(flat, np.float32, len(flat)).reshape(-1, self._size)}
            except (TypeError, ValueError):
                pass  # the way below finds the value at fault
        check(all(len(row) == len(self._names) for row in rows), "The number of values that it sees has changed.")
        arrays, numbers = {}, []
        for name, column in zip(self._names, zip(*rows, strict=True), strict=True):
            if (leaf := self._apart.get(name)) is None:
                numbers.append(_as_array(f"`{name}`", column, np.float32).reshape(len(rows), -1))
            else:
                arrays[f"{OBSERVATION}.{name}"] = _as_array(f"`{name}`", column, leaf.dtype).reshape(-1, *leaf.shape)
        if numbers:
            vector = arrays[f"{OBSERVATION}.{_NUMBERS}" if arrays else OBSERVATION] = np.concatenate(numbers, 1)
            check(vector.shape[1] == self._size, f"It saw {self._size} numbers at first, and now {vector.shape[1]}.")
        return arrays


def as_actions(space: Space, leaves: Mapping[str, Array]) -> list[Any]:
    """One action for each row of the leaves."""
    if ACTION in leaves:
        return leaves[ACTION].tolist() if leaves[ACTION].ndim == 1 else list(leaves[ACTION])
    return [join(space, dict(zip(leaves, row, strict=True)), ACTION) for row in zip(*leaves.values(), strict=True)]


def fitted(space: Space | None, actions: Sequence[Any]) -> list[Any]:
    """As a simulator with that space takes them, clipped to a Box's bounds. With no space, as a reading."""
    if space is None:
        return [_as_reading(action) for action in actions]
    if isinstance(space, spaces.Discrete) and set(map(type, actions)) == {int}:
        if space.start <= min(actions) and max(actions) < space.start + space.n:
            return list(actions)
    elif isinstance(space, spaces.Box):
        return as_actions(space, {ACTION: _fitted_leaf(space, actions)})
    try:
        parts = [split(space, action, ACTION) for action in actions]
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"Its action must be in {space}, but is {actions[0]!r:.200}.") from None
    leaves = split(space, space, ACTION).items()
    return as_actions(space, {name: _fitted_leaf(leaf, [each[name] for each in parts]) for name, leaf in leaves})


def _fitted_leaf(leaf: Space, actions: Sequence[Any]) -> Array:
    try:
        array = np.array(actions, float)
    except (TypeError, ValueError):  # some may be numbers, and others lists of one
        array = _as_array("Its action", [np.ravel(action) for action in actions], float)
    if array.size != len(actions) * math.prod(leaf.shape):
        raise ValueError(f"Its action must be in {leaf}, but is {actions[0]!r:.200}.")
    if not np.isfinite(array).all():
        _as_array("Its action", actions, float)
    array = array.reshape(len(actions), *leaf.shape)
    if isinstance(leaf, spaces.Box):
        return clip_array(array, leaf.low, leaf.high).astype(leaf.dtype)
    sizes, starts = categories(leaf)
    index = array.reshape(len(actions), -1) - starts
    if (wrong := ((index < 0) | (index >= sizes) | (index % 1 != 0)).any(1)).any():
        raise ValueError(f"Its action must be in {leaf}, but is {actions[wrong.argmax()]!r:.200}.")
    return array.astype(leaf.dtype)


def _as_reading(action: Any) -> Any:
    if isinstance(action, np.ndarray) and action.size == 1:
        action = action.item()
    if action is None or (isinstance(action, float) and not math.isfinite(action)):
        raise ValueError(f"Its action is not finite: {action}.")
    return action
