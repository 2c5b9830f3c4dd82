"""Nested spaces as flat dictionaries of named leaves, and as JSON."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from burnish.declare import check

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]
Space: TypeAlias = Any

OBSERVATION, ACTION, MASK, STATE = "observation", "action", "action_mask", "state"
OWN_MASK = f"{OBSERVATION}.{MASK}"

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_SMALLEST_PICTURE, _SMALLEST_GREY_PICTURE = 5, 16


def clip_array(values: Any, low: Any, high: Any) -> Array:
    """Faster than `np.clip` on small arrays. Nested in one expression, these calls take mypy minutes to check."""
    bounded_below: Any = np.maximum(values, low)
    return np.minimum(bounded_below, high)


def _children(space: Space) -> Any:
    if isinstance(space, _LEAVES):
        return None
    known = isinstance(space, spaces.Dict | spaces.Tuple)
    check(known, f"{space} is not supported. Use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple.")
    return space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)


def split(space: Space, value: Any, name: str) -> dict[str, Any]:
    """The leaves of a value, of a batch of values, or of the space itself, under names like `name.key.0`."""
    if (children := _children(space)) is None:
        return {name: value}
    return {path: leaf for key, child in children for path, leaf in split(child, value[key], f"{name}.{key}").items()}


def join(space: Space, leaves: Mapping[str, Any], name: str) -> Any:
    """Undoes `split`."""
    if (children := _children(space)) is None:
        return leaves[name]
    parts = {key: join(child, leaves, f"{name}.{key}") for key, child in children}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def categories(leaf: Space) -> tuple[Array, Array]:
    """The number of values and the first value of each part of a leaf. A Box has no such parts."""
    if isinstance(leaf, spaces.Box):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    if isinstance(leaf, spaces.MultiBinary):
        return np.full(math.prod(leaf.shape), 2), np.zeros(math.prod(leaf.shape), np.int64)
    sizes = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return np.ravel(sizes).astype(np.int64), np.ravel(leaf.start).astype(np.int64)


def channel_axes(leaf: Space) -> tuple[int, ...] | None:
    """The axes of a picture that are neither its height nor its width, or None if the leaf is no picture."""
    shape = leaf.shape
    if not isinstance(leaf, spaces.Box) or not 2 <= len(shape) <= 4:
        return None
    if len(shape) == 2:
        return () if leaf.dtype == np.uint8 and min(shape) >= _SMALLEST_GREY_PICTURE else None
    axes = (0, 3) if len(shape) == 4 else (0,) if shape[0] != shape[1] and shape[0] < shape[2] else (2,)
    return axes if np.delete(shape, axes).min() >= _SMALLEST_PICTURE else None


@dataclass(frozen=True)
class Team:
    """Agents with equal spaces, whose arrays are `[envs, members, ...]`. A Gymnasium environment has a team of one."""

    observation_space: Space
    action_space: Space
    agents: tuple[str, ...] = ()  # PettingZoo's names for them
    masked: bool = False
    state_space: Space | None = None  # what a central critic may see

    @property
    def members(self) -> int:
        return len(self.agents) or 1

    @cached_property
    def seen(self) -> dict[str, Space]:
        leaves = split(self.observation_space, self.observation_space, OBSERVATION)
        return {name: leaf for name, leaf in leaves.items() if name != OWN_MASK}

    @cached_property
    def acted(self) -> dict[str, Space]:
        return split(self.action_space, self.action_space, ACTION)

    @cached_property
    def choices(self) -> Array:
        """The size of each discrete part of an action. A mask has an entry for each value of each."""
        return np.concatenate([categories(leaf)[0] for leaf in self.acted.values()])

    def read(self, observation: Any, mask: Any = None) -> dict[str, Any]:
        """The leaves of an observation, and its mask. Its own `action_mask` comes before `mask`."""
        leaves = split(self.observation_space, observation, OBSERVATION)
        mask = leaves.pop(OWN_MASK, mask)
        if self.masked:
            check(mask is not None, f"The agent needs an `{MASK}` with every observation, but this one has none.")
            leaves[MASK] = mask
        return leaves

    def legal(self, mask: Array, live: Array) -> Array:
        """`mask` as booleans. Where no action is wanted, a part with no legal value has all."""
        mask, width = mask.astype(bool), self.choices.sum()
        check(
            mask.shape == (*live.shape, width), f"An `{MASK}` must be flat, with one entry for each of {width} values."
        )
        stuck = ~np.logical_or.reduceat(mask, self.choices.cumsum() - self.choices, axis=-1)
        if stuck.any():
            check(not stuck[live].any(), f"An `{MASK}` leaves no legal action, though the episode goes on.")
            mask |= stuck.repeat(self.choices, axis=-1)
        return mask

    def to_json(self) -> dict[str, Any]:
        described = {name: _to_json(getattr(self, name)) for name in _SPACE_FIELDS if getattr(self, name) is not None}
        return {"agents": list(self.agents), "masked": self.masked, **described}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Team":
        built = {name: _from_json(record[name]) for name in _SPACE_FIELDS if name in record}
        return cls(agents=tuple(record["agents"]), masked=record["masked"], **built)


_SPACE_FIELDS = ("observation_space", "action_space", "state_space")


def _bound(values: Array) -> Any:
    """As text, since JSON has no infinity, and once if all are equal."""
    values = values.astype(np.uint8) if values.dtype == bool else values
    return (values.flat[0] if (values == values.flat[0]).all() else values).astype(str).tolist()


def _to_json(space: Space) -> dict[str, Any]:
    if (children := _children(space)) is not None:
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        return {"type": kind, "spaces": [[key, _to_json(child)] for key, child in children]}
    record = {"shape": list(map(int, space.shape)), "dtype": space.dtype.name}
    record["type"] = next(kind.__name__ for kind in _LEAVES if isinstance(space, kind))
    if isinstance(space, spaces.Box):
        return record | {"low": _bound(space.low), "high": _bound(space.high)}
    sizes, starts = categories(space)
    return record | {"sizes": sizes.tolist(), "starts": starts.tolist()}


def _from_json(record: Mapping[str, Any]) -> Space:
    kind = record["type"]
    if kind in ("Dict", "Tuple"):
        children = [(key, _from_json(child)) for key, child in record["spaces"]]
        return spaces.Dict(children) if kind == "Dict" else spaces.Tuple(child for _, child in children)
    shape, dtype = tuple(record["shape"]), record["dtype"]
    if kind == "Box":
        number = np.uint8 if dtype == "bool" else dtype
        low, high = (np.full(shape, np.array(record[side]).astype(number)) for side in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    sizes, starts = (np.reshape(record[name], shape) for name in ("sizes", "starts"))
    if kind == "Discrete":
        return spaces.Discrete(int(sizes), start=int(starts))
    return spaces.MultiDiscrete(sizes, dtype, start=starts)
