"""Tools and environments, called so that one which fails or hangs harms only its own episode."""

import asyncio
import inspect
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from burnish.background import in_background, within
from burnish.data.formats import Message, Row
from burnish.data.rows import DataError
from burnish.rollout.worker import Worker
from burnish.terminal import printable

logger = logging.getLogger(__name__)

_REWARD = "get_reward"

Tool = Callable[..., Any]
Factory = Callable[[], Any]


class Seat:
    """What one episode at a time works with. An environment is made and called on one thread of its own."""

    def __init__(self, timeout: float | None) -> None:
        self.environment: Any = None
        self.tools: dict[str, Tool] = {}
        self.hung = False
        self._worker, self._timeout = Worker(), math.inf if timeout is None else timeout

    async def call(self, function: Tool, /, **arguments: Any) -> Any:
        name, seconds = getattr(function, "__name__", "The environment"), self._timeout
        late = TimeoutError(f"{name} gave no answer within `tool_timeout`, {seconds:g} seconds.")
        try:
            return await within(seconds, self._worker.run(partial(function, **arguments)), late=late, trusts=False)
        except TimeoutError as error:
            if error is late:
                self._worker, self.hung = Worker(), True
            raise


class Toolbox:
    """The tools that all episodes have, and a pool of environments, whose public methods are tools too."""

    def __init__(
        self, tools: Sequence[Tool], factories: Factory | Mapping[str, Factory] | None, timeout: float | None
    ) -> None:
        self._tools, self._timeout = tools, timeout
        self.has_environments = factories is not None
        self._factories: Mapping[Any, Factory | None] = (
            factories if isinstance(factories, Mapping) else {None: factories}
        )
        self._idle: defaultdict[str | None, list[Seat]] = defaultdict(list)
        self._taken: list[tuple[str | None, Seat]] = []
        self._reported: set[str] = set()
        seats = {kind: in_background(self.take(kind)).result() for kind in self._factories}
        self.schemas = {kind: [get_json_schema(tool) for tool in seat.tools.values()] for kind, seat in seats.items()}
        rewarding = (type(seat.environment) for seat in seats.values() if hasattr(seat.environment, _REWARD))
        self.reward_funcs = [self._reward_func(each) for each in dict.fromkeys(rewarding)]
        self.take_back()

    def kind_of(self, row: Row) -> str | None:
        """Which environment the row asks for, if there is a choice."""
        if None not in self._factories and row.get("environment") not in self._factories:
            known = ", ".join(self._factories)
            raise DataError(f"its `environment` is {row.get('environment')!r}, but must be one of: {known}")
        return None if None in self._factories else row["environment"]

    async def take(self, kind: str | None) -> Seat:
        seat = self._idle[kind].pop() if self._idle[kind] else await self._new_seat(self._factories[kind])
        self._taken.append((kind, seat))
        return seat

    def take_back(self) -> None:
        """Reward functions see the environments, so they are in use until the next batch begins."""
        for kind, seat in reversed(self._taken):
            self._idle[kind] += [] if seat.hung else [seat]
        self._taken = []

    async def _new_seat(self, factory: Factory | None) -> Seat:
        seat, tools = Seat(self._timeout), list(self._tools)
        if factory is not None:
            seat.environment = await seat.call(factory)
            methods = [name for name, _ in inspect.getmembers(type(seat.environment), inspect.isfunction)]
            if "reset" not in methods:
                raise ValueError(f"The environment {type(seat.environment).__name__} has no `reset` method.")
            public = (name for name in methods if name not in ("reset", _REWARD) and not name.startswith("_"))
            tools += [getattr(seat.environment, name) for name in public]
        seat.tools = {tool.__name__: tool for tool in tools}
        return seat

    def _reward_func(self, kind: type) -> Tool:
        async def reward_of(seat: Seat) -> Any:
            return None if type(seat.environment) is not kind else await seat.call(getattr(seat.environment, _REWARD))

        async def rewards(environments: Sequence[Any], **_: Any) -> list[Any]:
            seats = {id(seat.environment): seat for _, seat in self._taken}
            return await asyncio.gather(*(reward_of(seats[id(each)]) for each in environments))

        rewards.__name__ = kind.__name__
        return rewards

    async def answer(self, seat: Seat, call: Mapping[str, Any]) -> tuple[Message, bool]:
        """The message that the model sees, and whether the call failed."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            if name not in seat.tools:
                raise LookupError(f"Tool {name} not found.")
            result, failed = await seat.call(seat.tools[name], **arguments), False
        except Exception as error:
            if "only works in main thread" in str(error):  # it would fail each time, and training would go on
                message = f"Tools run on threads, so {name} cannot use `signal`. `tool_timeout` limits its time."
                raise ValueError(message) from error
            if name in seat.tools and name not in self._reported:
                self._reported.add(name)
                logger.warning("The tool %s failed, and the model is told so: %.200s", name, printable(repr(error)))
            result, failed = {"error": str(error)}, True
        return {"role": "tool", "name": name, "content": _as_text(result)}, failed


def _as_text(result: Any) -> str:
    is_parts = isinstance(result, list) and result and all(isinstance(each, dict) and "type" in each for each in result)
    if is_parts and any(part["type"] == "image" for part in result):
        raise ValueError("A tool returned an image, but only a prompt can have images.")
    if is_parts and all(part["type"] == "text" for part in result):
        return "".join(part["text"] for part in result)
    return str(result)
