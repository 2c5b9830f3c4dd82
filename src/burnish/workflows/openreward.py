"""An environment on an OpenReward server, whose actions are tool calls."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from burnish.data.formats import Message, Row
from burnish.declare import check, check_choice
from burnish.extras import require
from burnish.rewards.inputs import answer_of
from burnish.rollout.model import Model
from burnish.workflows.conversation import Conversation, Response, with_system
from burnish.workflows.inputs import index_in
from burnish.workflows.task import Auxiliary, Outcome, Task

_HOSTED = "https://sessions.openreward.ai"


class OpenReward:
    """`base_url` is a server of your own. Without it, `environment` is `owner/name` on the hosted service.

    `secrets` names environment variables to pass on, so that no value stands in a config.
    """

    columns = ("index",)

    def __init__(
        self,
        environment: str,
        base_url: str | None = None,
        variant: str | None = None,
        split: str = "train",
        api_key_env: str | None = None,
        secrets: Sequence[str] = (),
        rewards: str = "last",
        max_turns: int = 30,
        history: int | None = None,
        system_prompt: str | None = None,
        success_reward: float = 1.0,
    ) -> None:
        self._sdk = require("openreward", extra="openreward", feature="The `openreward` workflow")
        self._url = (base_url or _HOSTED).rstrip("/")
        check(urlsplit(self._url).scheme in ("http", "https"), "`base_url` must start with http:// or https://.")
        check_choice("rewards", rewards, ("last", "sum"))
        # The hosted service's key goes to another server only if it is named.
        key_name = api_key_env or (None if base_url else "OPENREWARD_API_KEY")
        self._key = _variable(key_name) if key_name else ""
        self._secrets = {name: _variable(name) for name in ([secrets] if isinstance(secrets, str) else secrets)}
        self._name, self._variant, self._split, self._sums = environment, variant, split, rewards == "sum"
        self._conversation, self._system_prompt = Conversation(max_turns, history), system_prompt
        self._success_reward = float(success_reward)
        # The SDK's top-level client would ask PyPI for updates, and can upload rollouts. This part does neither.
        self._client = self._sdk.AsyncEnvironmentsAPI(base_url=self._url, api_key=self._key)
        self._in_use = asyncio.Lock()

    @staticmethod
    def check_row(row: Row) -> None:
        index_in(row, "index")

    async def run(self, model: Model, task: Task, auxiliary: Mapping[str, Auxiliary]) -> Outcome:
        environment = self._client.get(self._name, self._variant)
        chosen = {"split": task.row.get("split") or self._split, "index": index_in(task.row, "index")}
        async with self._in_use, environment.session(secrets=self._secrets, **chosen) as session:
            episode = _Episode(session, self._sdk.api.errors.ToolCallError)
            tools = [self._schema(tool) for tool in await session.list_tools()]
            messages = [_plain(message) for message in await session.get_messages()]
            opening = with_system(messages, task.system_prompt or self._system_prompt)
            metrics = await self._conversation.hold(model, opening, episode.respond, tools)
        reward = sum(episode.rewards if self._sums else episode.rewards[-1:], 0.0)
        success = float(reward >= self._success_reward)
        return {"reward": reward, "success": success, **metrics, "tool_failures": episode.failures}

    async def close(self) -> None:
        async with self._in_use:  # a cancelled episode still has to end its session on the server
            await self._client.aclose()

    def _schema(self, tool: Any) -> dict[str, Any]:
        parameters = dict(tool.input_schema or {"type": "object", "properties": {}})
        function = {"name": tool.name, "description": tool.description.strip(), "parameters": parameters}
        return {"type": "function", "function": function}


class _Episode:
    def __init__(self, session: Any, bad_call: type[Exception]) -> None:
        self.rewards: list[float] = []
        self.failures = 0
        self._session, self._bad_call = session, bad_call

    async def respond(self, reply: Message) -> Response:
        calls = [call["function"] for call in reply.get("tool_calls") or []]
        if not calls and await self._session.is_assistant_message_final():
            self._record(await self._session.call_terminal_tool(answer_of([reply])))
        results: list[Message] = []
        for call in calls:
            try:
                output = self._record(await self._session.call_tool(call["name"], call["arguments"]))
            except self._bad_call as error:  # the model's fault, unlike any other error
                self.failures += 1
                content = str({"error": str(error)})
            else:
                if output.finished:
                    return Response(done=True)
                content = _text(output.blocks)
            results.append({"role": "tool", "name": call["name"], "content": content})
        return Response(results, done=not calls)

    def _record(self, output: Any) -> Any:
        self.rewards += [] if output.reward is None else [float(output.reward)]
        return output


def _variable(name: str) -> str:
    check(bool(os.environ.get(name)), f"The `openreward` workflow needs the environment variable {name}.")
    return os.environ[name].strip()


def _plain(message: Any) -> Message:
    return {"role": message.role, "content": _text(message.blocks)}


def _text(blocks: Sequence[Any]) -> str:
    others = ", ".join({block.type for block in blocks} - {"text"})
    check(not others, f"The environment sent a block of type {others}, but the `openreward` workflow takes only text.")
    return "\n".join(block.text for block in blocks)
