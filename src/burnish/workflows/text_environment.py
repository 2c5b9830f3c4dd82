"""The model plays an environment that takes text and gives text."""

import asyncio
import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from burnish.data.formats import Message, Row
from burnish.declare import check
from burnish.rewards.inputs import answer_of
from burnish.rewards.named import imported
from burnish.rollout.model import Model
from burnish.rollout.worker import Worker
from burnish.workflows.conversation import Conversation, Response, user, with_system
from burnish.workflows.task import Auxiliary, Outcome, Task

_FORMAT = "Take one action in each turn. You may reason first. End with the action between <action> and </action>."
_TAGGED = re.compile(r"<action>((?:(?!</?action>).)*)", re.DOTALL | re.IGNORECASE)
_CLOSING_SECONDS = 10


class Environment(Protocol):
    """Its methods may be async. It may also have `close()`, and `instructions` for the system prompt."""

    def reset(self, row: Row, seed: int) -> Any:
        """Begin an episode, and give the first observation."""

    def step(self, action: str) -> Any:
        """Give the observation, this step's reward, and whether the episode is over."""


def action_in(reply: str) -> str:
    """What follows the last `<action>`, or else the last line, as one line of printable text."""
    said = reply.rpartition("</think>")[2]
    tagged = _TAGGED.findall(said)
    action = tagged[-1] if tagged else said.strip().rpartition("\n")[2]
    return " ".join("".join(each if each.isprintable() else " " for each in action).split())


class TextEnvironment:
    """`environment` is a class or its import path. The reward is the sum over the steps.

    The environment is made with `environment_options` when the first episode begins, on a thread of its own.
    """

    def __init__(
        self,
        environment: str | Callable[..., Environment],
        environment_options: Mapping[str, Any] | None = None,
        *,
        max_turns: int = 30,
        history: int | None = None,
        system_prompt: str | None = None,
        success_reward: float = 1.0,
    ) -> None:
        factory = imported(environment) if isinstance(environment, str) else environment
        try:
            inspect.signature(factory).bind(**environment_options or {})
        except TypeError as error:
            raise ValueError(f"`environment_options` does not suit {environment}: {error}.") from error
        self._factory = partial(factory, **environment_options or {})
        self._conversation, self._system_prompt = Conversation(max_turns, history), system_prompt
        self._success_reward = float(success_reward)
        self._environment: Any = None
        self._worker, self._is_busy = Worker(), False

    async def run(self, model: Model, task: Task, auxiliary: Mapping[str, Auxiliary]) -> Outcome:
        if self._environment is None:
            await self._call(self._make)
        rewards: list[float] = []

        async def respond(reply: Message) -> Response:
            result = await self._call(self._environment.step, action_in(answer_of([reply])))
            is_step = isinstance(result, tuple | list) and len(result) == 3
            check(is_step, f"`step` must give an observation, a reward and whether it is done, not {result!r:.200}.")
            rewards.append(float(result[1]))
            return Response([user(str(result[0]))], bool(result[2]))

        observation = await self._call(self._environment.reset, task.row, task.seed)
        metrics = await self._conversation.hold(model, self._opening(task, observation), respond)
        reward = round(sum(rewards), 12)  # so that shares of a full score add up to it
        return {"reward": reward, "success": float(reward >= self._success_reward), **metrics}

    async def close(self) -> None:
        # A call that timed out still has the thread, and may need `close` to end it.
        worker = Worker() if self._is_busy and self._environment is not None else self._worker
        closing = asyncio.ensure_future(worker.run(self._close))
        if (await asyncio.wait([closing], timeout=_CLOSING_SECONDS))[0]:
            closing.result()

    def _opening(self, task: Task, observation: Any) -> list[Message]:
        check(isinstance(observation, str), f"`reset` must give text, not {observation!r:.200}.")
        messages = task.messages
        if messages and messages[-1]["role"] == "user":  # many templates insist that roles alternate
            observation = f"{answer_of([{'content': messages.pop()['content']}])}\n\n{observation}"
        usual = f"{getattr(self._environment, 'instructions', '')}\n\n{_FORMAT}".strip()
        system_prompt = usual if self._system_prompt is None else self._system_prompt
        return with_system([*messages, user(observation)], task.system_prompt or system_prompt)

    async def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._is_busy = True
        try:
            result = await self._worker.run(partial(function, *arguments))
        except Exception:  # unlike a cancellation, this leaves the thread free
            self._is_busy = False
            raise
        self._is_busy = False
        return result

    def _make(self) -> None:
        # Kept from the thread, so that it can be closed even if the episode has given up waiting.
        self._environment = self._factory()

    def _close(self) -> Any:
        environment, self._environment = self._environment, None
        return environment.close() if hasattr(environment, "close") else None
