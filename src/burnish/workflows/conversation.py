"""The loop of every built-in workflow that has several turns."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from burnish.data.formats import Message
from burnish.rollout.model import ContextFull, Model, Tools
from burnish.workflows.inputs import check_count


class Response(NamedTuple):
    """What follows a reply of the model's."""

    messages: Sequence[Message] = ()
    done: bool = False


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def with_system(messages: Sequence[Message], system_prompt: str | None) -> list[Message]:
    """A conversation's own system message is kept in place of `system_prompt`."""
    has_own = any(message["role"] in ("system", "developer") for message in messages)
    return list(messages) if has_own or not system_prompt else [{"role": "system", "content": system_prompt}, *messages]


class Conversation:
    """With `history`, the model sees the opening and only that many of the latest turns."""

    def __init__(self, max_turns: int, history: int | None = None) -> None:
        check_count("max_turns", max_turns)
        if history is not None:
            check_count("history", history)
        self._max_turns, self._history = max_turns, history or max_turns

    async def hold(
        self,
        model: Model,
        opening: Sequence[Message],
        respond: Callable[[Message], Awaitable[Response]],
        tools: Tools = None,
    ) -> dict[str, Any]:
        """Returns its metrics. A full context ends it, unless even the opening does not fit."""
        turns: list[list[Message]] = []
        done = full = False
        while not done and len(turns) < self._max_turns:
            recent = [message for turn in turns[-self._history :] for message in turn]
            try:
                reply = await model.chat([*opening, *recent], tools)
            except ContextFull:
                if not turns:
                    raise
                full = True
                break
            following, done = await respond(reply)
            turns.append([reply, *following])
        return {"turns": len(turns), "out_of_turns": float(not (done or full)), "context_full": float(full)}
