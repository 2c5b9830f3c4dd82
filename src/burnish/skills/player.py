"""An agent in use, on one plant."""

from collections.abc import Mapping
from typing import Any

from burnish.skills.deciders import Brain
from burnish.skills.design import Design
from burnish.skills.episode import Episode
from burnish.skills.nodes import Cast
from burnish.skills.sensors import Readings
from burnish.skills.validation import check_observation


class Player:
    """Call `act` once in each step, and `reset` between episodes."""

    def __init__(self, design: Design, brains: Mapping[str, Brain]) -> None:
        self._design, self._cast = design, Cast(design, design.root, brains, 1)
        self.reset()

    def reset(self) -> None:
        self._episode = Episode(self._design, 0)

    def act(self, observation: Any, info: Mapping[str, Any] | None = None, reward: Any = 0.0) -> Any:
        """The action for the simulator. With PettingZoo, pass the observations of the agents that are to act.

        `info` and `reward` are needed only for action masks, and where the agent's own functions read them.
        """
        check_observation(self._design.interface, observation)
        episode = self._episode
        episode.sense(observation, info or {}, reward)
        for agent, seat in episode.seats.items() if self._design.interface.agents else ():
            seat.live = agent in observation
        return self._cast.act([episode])[0]

    @property
    def acting(self) -> tuple[str, ...]:
        """What the selectors chose in the last step, from the top down."""
        return self._episode.acting

    @property
    def readings(self) -> Readings:
        return self._episode.readings
