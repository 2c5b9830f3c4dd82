"""What happened in episodes, and its summary. Evaluation and the logs of training share this."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np

from burnish.control.spaces import Array
from burnish.skills.design import Design, Place
from burnish.skills.episode import Episode
from burnish.skills.simulators.plant import ALONE
from burnish.skills.teachers import LOST

_WIDEST = 32  # numbers in a sensor that is recorded
KEPT_STEPS = 30_000  # of an episode: its last


@dataclass
class Record:
    scenario: str
    seed: int
    values: dict[str, Any]  # as they were drawn from the scenario
    names: list[str]
    # Rows laid end to end, since a tuple for each would keep the garbage collector busy.
    readings: deque[Any]  # one row more than there are steps
    steps: deque[Any] = field(default_factory=lambda: deque(maxlen=3 * KEPT_STEPS))  # who acted, how, and the reward
    length: int = 0
    total: float = 0.0
    ended: str | None = None
    success: bool | None = None


def _is_recorded(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size <= _WIDEST and value.dtype.kind in "biuf"
    return isinstance(value, Real | np.bool_)


class Recorder:
    """Keeps the sensors and perceptors that are numbers or small arrays at the first reset."""

    def __init__(self, design: Design, focus: Place) -> None:
        self._design, self._alone = design, (focus.lead.name,)
        self._names: list[str] = []
        self._pickers: dict[str, tuple[Any, tuple[Any, ...]]] | None = None  # by agent, with what stands for absence

    def _choose(self, episode: Episode) -> None:
        self._pickers = {}
        for agent, subject in (episode.seats if self._design.interface.agents else {ALONE: episode}).items():
            values = vars(subject.readings)
            if names := [name for name in self._design.sensed(agent) if _is_recorded(values[name])]:
                pick = itemgetter(*names) if len(names) > 1 else lambda values, name=names[0]: (values[name],)
                self._pickers[agent] = pick, tuple(values[name] * math.nan for name in names)
                self._names += [f"{agent}.{name}" if agent else name for name in names]
        self._pick = self._pickers[ALONE][0] if ALONE in self._pickers else None

    def _row(self, episode: Episode) -> tuple[Any, ...]:
        if self._pick is not None:
            return self._pick(episode.readings.__dict__)
        present, pickers = vars(episode.readings).get("agents", {}), (self._pickers or {}).items()
        return tuple(chain(*(pick(vars(present[name])) if name in present else gap for name, (pick, gap) in pickers)))

    def begin(self, episode: Episode, scenario: str, seed: int, values: dict[str, Any]) -> Record:
        if self._pickers is None:
            self._choose(episode)
        return Record(
            scenario, seed, values, self._names, deque(self._row(episode), len(self._names) * (KEPT_STEPS + 1))
        )

    def note(self, episode: Any, acting: tuple[str, ...], action: Any) -> None:
        record = episode.record
        record.readings.extend(self._row(episode))
        record.steps.extend((acting or self._alone, action, episode.earned))
        record.length += 1
        record.total += episode.earned


def _flat(name: str, values: Sequence[Any]) -> Iterator[tuple[str, Array]]:
    """A column for each number in a series of values. What is missing is NaN."""
    example = next((value for value in values if value is not None), None)
    if isinstance(example, Mapping):
        for key in dict.fromkeys(key for value in values for key in value or ()):
            yield from _flat(f"{name}.{key}", [None if value is None else value.get(key) for value in values])
    elif isinstance(example, tuple):
        yield from _flat(name, [value and dict(enumerate(value)) for value in values])
    elif example is not None and np.size(example) <= _WIDEST:
        try:
            table = np.array(values, float).reshape(len(values), -1)
        except (TypeError, ValueError):
            table = np.array([_numbers(value, np.size(example)) for value in values])
        yield from ((f"{name}[{at}]" if table.shape[1] > 1 else name, each) for at, each in enumerate(table.T))


def _numbers(value: Any, size: int) -> Array:
    return np.ravel(value).astype(float) if _is_recorded(value) and np.size(value) == size else np.full(size, math.nan)


def sensor_columns(records: Sequence[Record]) -> dict[str, Array]:
    names, rows = records[0].names, list(chain.from_iterable(record.readings for record in records))
    return dict(each for index, name in enumerate(names) for each in _flat(name, rows[index :: len(names)]))


def outcomes(records: Sequence[Record]) -> dict[str, Any]:
    """An episode whose simulator was lost counts only in `ended`."""
    whole = [record for record in records if record.ended != LOST]
    result: dict[str, Any] = {
        "episodes": len(whole),
        "ended": dict(Counter(each.ended for each in records).most_common()),
    }
    if whole:
        verdicts = [record.success for record in whole if record.success is not None]
        paths = Counter(list(chain.from_iterable(record.steps for record in whole))[::3])
        result |= {
            "success_rate": sum(verdicts) / len(verdicts) if verdicts else None,
            "mean_return": sum(record.total for record in whole) / len(whole),
            "mean_length": sum(record.length for record in whole) / len(whole),
            "acted": {_label(path): count / paths.total() for path, count in paths.items()},
        }
    return result


def statistics(records: Sequence[Record]) -> dict[str, dict[str, float]]:
    finite = {name: column[np.isfinite(column)] for name, column in sensor_columns(records).items()}
    return {
        name: {kind: float(getattr(column, kind)()) for kind in ("mean", "std", "min", "max")}
        for name, column in finite.items()
        if len(column)
    }


def _label(path: Sequence[str]) -> str:
    return " > ".join(path)


def plain(value: Any) -> Any:
    """As JSON can hold it."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else repr(value)


def trace(record: Record) -> dict[str, Any]:
    """Sensors are from before each step, and after the last."""
    paths, actions, rewards = (list(record.steps)[index::3] for index in range(3))
    return plain(
        {
            "seed": record.seed,
            "values": record.values,
            "ended": record.ended,
            "success": record.success,
            "return": record.total,
            "first_step": record.length - len(paths),
            "acting": list(map(_label, paths)),
            "reward": rewards,
            "actions": dict(_flat("action", actions)),
            "sensors": sensor_columns([record]),
        }
    )


def by_scenario(records: Sequence[Record]) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(record.scenario, []).append(record)
    return groups


def summary(records: Sequence[Record], traces: int) -> dict[str, Any]:
    """Of one scenario. Up to half of the traces are kept for failures, however rare."""
    failures = [index for index, record in enumerate(records) if record.success is False][: traces // 2]
    shown = sorted(list(dict.fromkeys([*failures, *range(len(records))]))[:traces])
    return outcomes(records) | {"sensors": statistics(records), "traces": [trace(records[index]) for index in shown]}


def metrics(records: Sequence[Record]) -> dict[str, float]:
    """The same as a flat line of numbers: over all, and then under each scenario's name."""
    nested = outcomes(records)
    nested = {name: nested[name] for name in ("success_rate", "ended", "acted") if name in nested}
    nested["scenario"] = {
        name: outcomes(own) | {"sensors": statistics(own)} for name, own in by_scenario(records).items()
    }
    return dict(_flattened(nested, ""))


def _flattened(nested: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in nested.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}/")
        elif value is not None:
            yield prefix + name, value
