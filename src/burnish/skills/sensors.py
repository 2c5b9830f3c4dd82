"""Named values from an observation."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from burnish.control.spaces import MASK, OBSERVATION, Space
from burnish.declare import check
from burnish.skills.blame import Blame, UnknownSensor, not_among

BUILT_IN = ("step", "reward", "info", "agent", "agents", MASK)


class Readings:
    """What every function of an agent is given: each sensor and perceptor, as `s.name` or `s["name"]`.

    A single value is a plain number, and several are an array. There are also `step`, and the simulator's last
    `reward`, `info` and `action_mask`. A member of a team has its name in `agent`, and a coach has the members'
    readings in `agents`.
    """

    action_mask: Any = None

    def __init__(self, values: dict[str, Any]) -> None:
        self.__dict__ = values

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        raise UnknownSensor(name, vars(self))

    def __repr__(self) -> str:
        return f"Readings({vars(self)})"


def check_sensor_name(name: Any) -> None:
    check(
        isinstance(name, str) and name[:1] not in ("", "_"), f"{name!r} cannot be a name. Use text, with no `_` first."
    )
    check(name not in BUILT_IN, f"The name `{name}` is taken, as are all of: {', '.join(BUILT_IN)}.")


@dataclass
class Sensor:
    """`observation[at] * scale + offset`.

    `at` is an index, a slice, a list of indices or a key, or a tuple of them for a nested observation. By default it is
    the key `name` of a Dict, or else the whole observation. With PettingZoo, `agents` are those who have the sensor.
    """

    name: str
    at: Any = None
    _: KW_ONLY
    scale: float = 1.0
    offset: float = 0.0
    agents: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_sensor_name(self.name)
        self.scale, self.offset, self.agents = float(self.scale), float(self.offset), _listed(self.agents)
        check(math.isfinite(self.scale + self.offset), f"Sensor `{self.name}`: `scale` and `offset` must be finite.")

    @property
    def path(self) -> tuple[Any, ...]:
        return self.at if isinstance(self.at, tuple) else (self.at,)

    def to_json(self) -> dict[str, Any]:
        path = [
            {"slice": [key.start, key.stop, key.step]} if isinstance(key, slice) else np.asarray(key).tolist()
            for key in self.path
        ]
        return asdict(self) | {"at": None if self.at is None else path}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Sensor":
        path = tuple(slice(*key["slice"]) if isinstance(key, dict) else key for key in record["at"] or ())
        return cls(**{**record, "at": None if record["at"] is None else path})


@dataclass
class Perceptor:
    """A value that `function(readings)` derives from the sensors, and from the perceptors before it.

    To keep state, pass an object that can be called, or its class. Each episode, and each agent, gets its own copy.
    """

    name: str
    function: Callable[..., Any]
    _: KW_ONLY
    agents: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_sensor_name(self.name)
        check(callable(self.function), f"Perceptor `{self.name}` needs a function of the readings.")
        self.agents = _listed(self.agents)


def _listed(agents: Sequence[str] | None) -> list[str] | None:
    return None if agents is None else [agents] if isinstance(agents, str) else list(agents)


def _leaves(space: Space, path: tuple[Any, ...] = ()) -> list[tuple[Any, ...]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [path]
    keys: Any = space.spaces if isinstance(space, spaces.Dict) else range(len(space))
    return [leaf for key in keys for leaf in _leaves(space[key], (*path, key))]


def _for_each_leaf(space: Space) -> list[Sensor]:
    sensors = []
    for path in _leaves(space):
        name = "_".join(map(str, path))
        if name != MASK:
            usable = name[:1].isalpha() and name not in BUILT_IN
            sensors.append(Sensor(name if usable else f"{OBSERVATION}_{name}".rstrip("_"), path))
    return sensors


def as_sensors(given: Sequence[Sensor | str], space: Space) -> list[Sensor]:
    """A bare name is that key of a Dict, or else the entry at the name's own place in the list."""
    keyed = isinstance(space, spaces.Dict)
    return [each if isinstance(each, Sensor) else Sensor(each, None if keyed else at) for at, each in enumerate(given)]


class Reader:
    """Reads one agent's sensors. With none given, each leaf of the observation is one."""

    def __init__(self, sensors: Sequence[Sensor], space: Space) -> None:
        sensors = sensors or _for_each_leaf(space)
        self.names = [sensor.name for sensor in sensors]
        self.spaces: dict[str, Space] = {}  # of categories and pictures, which a network does not read as numbers
        self._entries: list[tuple[str, int, float, float]] = []  # of a plain vector, the usual case
        self._others: list[tuple[Sensor, tuple[Any, ...], tuple[Any, ...], Any]] = []
        self._dtype, self._has_mask = space.dtype, isinstance(space, spaces.Dict) and MASK in space.spaces
        for sensor in sensors:
            with Blame(f"Sensor `{sensor.name}`"):
                whole = sensor.name if isinstance(space, spaces.Dict) else ()
                self._add(replace(sensor, at=whole) if sensor.at is None else sensor, space)

    def _add(self, sensor: Sensor, space: Space) -> None:
        leaf, keys, index = space, (), sensor.path
        while isinstance(leaf, spaces.Dict | spaces.Tuple):
            check(bool(index), f"`at` must go on to one part of {leaf}.")
            known: Any = leaf.spaces if isinstance(leaf, spaces.Dict) else range(len(leaf))
            check(index[0] in list(known), f"The observation has no part {not_among(index[0], map(str, known))}")
            leaf, keys, index = leaf[index[0]], (*keys, index[0]), index[1:]  # type: ignore[assignment]
        try:
            sample = np.zeros(leaf.shape, bool)[index]
        except IndexError:
            sample = np.zeros(0, bool)
        check(sample.size > 0, f"There is nothing at {sensor.at!r} in an observation of the shape {leaf.shape}.")
        is_whole = not index and (sensor.scale, sensor.offset) == (1, 0)
        if is_whole and (isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) or sample.ndim > 1):
            self.spaces[sensor.name] = leaf
        if not keys and len(leaf.shape) == 1 and not sample.ndim:
            self._entries.append((sensor.name, index[0], sensor.scale, sensor.offset))
        else:
            self._others.append((sensor, keys, index, leaf.dtype))

    def __call__(self, observation: Any) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if self._entries:
            numbers = np.asarray(observation, self._dtype).tolist()
            for name, at, scale, offset in self._entries:
                values[name] = numbers[at] * scale + offset
        for sensor, keys, index, dtype in self._others:
            value = np.array(reduce(getitem, keys, observation), dtype)[index]  # a simulator may reuse its arrays
            if sensor.scale != 1 or sensor.offset:
                value = value * sensor.scale + sensor.offset
            values[sensor.name] = value.item() if value.size == 1 else value
        if self._has_mask:
            values[MASK] = observation[MASK]
        return values
