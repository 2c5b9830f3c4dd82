"""The model calls functions until it answers without one."""

import asyncio
from collections.abc import Mapping, Sequence

from transformers.utils import get_json_schema

from burnish.data.formats import Message
from burnish.declare import check
from burnish.rewards.named import imported
from burnish.rollout.model import Model
from burnish.rollout.tools import Toolbox
from burnish.workflows.conversation import Conversation, Response, with_system
from burnish.workflows.task import Auxiliary, Outcome, Task


class ToolUse:
    """`tools` are import paths. The task's reward functions rate the last reply."""

    columns = ("prompt",)

    def __init__(
        self,
        tools: str | Sequence[str],
        max_turns: int = 10,
        tool_timeout: float | None = 60,
        system_prompt: str | None = None,
    ) -> None:
        self._tools = [imported(name) for name in ([tools] if isinstance(tools, str) else tools)]
        self._schemas = [get_json_schema(tool) for tool in self._tools]
        names = {tool.__name__ for tool in self._tools}
        check(0 < len(names) == len(self._tools), "`tools` must list one or more functions, with different names.")
        check(tool_timeout is None or tool_timeout > 0, f"`tool_timeout` is {tool_timeout}, but must be positive.")
        self._conversation, self._timeout, self._system_prompt = Conversation(max_turns), tool_timeout, system_prompt
        self._toolbox: Toolbox | None = None

    async def run(self, model: Model, task: Task, auxiliary: Mapping[str, Auxiliary]) -> Outcome:
        # Making one waits for an event loop, which may be this one.
        toolbox = self._toolbox = self._toolbox or await asyncio.to_thread(Toolbox, self._tools, None, self._timeout)
        toolbox.take_back()
        seat = await toolbox.take(None)
        failures: list[bool] = []

        async def respond(reply: Message) -> Response:
            answers = [await toolbox.answer(seat, call) for call in reply.get("tool_calls") or []]
            failures.extend(failed for _, failed in answers)
            return Response([message for message, _ in answers], done=not answers)

        opening = with_system(task.messages, self._system_prompt)
        metrics = await self._conversation.hold(model, opening, respond, self._schemas)
        return {"reward": None, **metrics, "tool_calls": len(failures), "tool_failures": sum(failures)}
