"""The latest actions of a batch of environments, from which their state can be rebuilt."""

from collections.abc import Sequence

import numpy as np

from burnish.control.spaces import Array, Arrays, Team

LIMIT_BYTES = 2**27


class Journal:
    """A step is one row of bytes, whatever the action spaces."""

    def __init__(self, teams: Sequence[Team], num_envs: int) -> None:
        self._teams, self._bytes = teams, bytearray()
        self._row = np.dtype(
            [
                (f"{index}/{name}", leaf.dtype, (num_envs, team.members, *leaf.shape))
                for index, team in enumerate(teams)
                for name, leaf in team.acted.items()
            ]
        )

    def add(self, actions: Sequence[Arrays]) -> None:
        for team, arrays in zip(self._teams, actions, strict=True):
            for name, leaf in team.acted.items():
                self._bytes += arrays[name].astype(leaf.dtype, copy=False).tobytes()
        if len(self._bytes) > LIMIT_BYTES:
            del self._bytes[: self._row.itemsize]

    def keep(self, steps: int) -> None:
        del self._bytes[: max(0, len(self._bytes) - steps * self._row.itemsize)]

    def last(self, steps: int) -> Array | None:
        """None if the first of them is no longer kept."""
        start = len(self._bytes) - steps * self._row.itemsize
        return None if start < 0 else np.frombuffer(self._bytes[start:], np.uint8)

    def read(self, saved: Array) -> list[list[Arrays]]:
        """The actions of each step of what `last` gave."""
        return [
            [{name: row[f"{index}/{name}"].copy() for name in team.acted} for index, team in enumerate(self._teams)]
            for row in np.frombuffer(saved, self._row)
        ]
