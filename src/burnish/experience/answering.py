"""Write chat completions as OpenAI does: whole, or as a stream of events."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web

from burnish.background import within
from burnish.experience.asking import Ask
from burnish.experience.refusals import CLIENT_SECONDS, Refusal, parse_object
from burnish.rollout.model import Turn


class Growth:
    """A reply's text as its tokens come, short of what may yet turn out to be a stop string or part of a character."""

    def __init__(self, tokenizer: Any, stop: Sequence[str]) -> None:
        self.ids: list[int] = []
        self.shown = 0  # characters
        self._tokenizer, self._stop, self._held = tokenizer, stop, ""
        self._context = self._read = 0  # a token is decoded after the last ones read, on which its text may depend

    def advance(self) -> str:
        end = len(self.ids)  # the generator's thread adds to them
        before, text = (
            self._tokenizer.decode(self.ids[self._context : each], skip_special_tokens=True)
            for each in (self._read, end)
        )
        if len(text) <= len(before) or text.endswith("\ufffd"):
            return ""
        self._context, self._read = self._read, end
        text = self._held + text[len(before) :]
        doubtful = (at for at in range(len(text)) for each in self._stop if each.startswith(text[at : at + len(each)]))
        sure = next(doubtful, len(text))
        self._held, self.shown = text[sure:], self.shown + sure
        return text[:sure]


class Answer:
    """The answer to one request. A stream begins with its first event, so earlier errors keep their status."""

    def __init__(self, request: web.Request, ask: Ask, model_name: str, tokenizer: Any) -> None:
        self._request, self._ask, self._tokenizer = request, ask, tokenizer
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model_name}
        self._stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        self._growths = [Growth(tokenizer, ask.stop) for _ in range(ask.choices)]
        self._grown = asyncio.Event()
        self._begun = False

    @property
    def client_left(self) -> bool:
        return self._request.transport is None or self._request.transport.is_closing()

    def listener(self, index: int) -> Callable[[int], None] | None:
        """What takes a choice's tokens. A reply that must be parsed for calls or reasoning is sent only when whole."""
        if not self._ask.streams or self._ask.tools or getattr(self._tokenizer, "response_template", None):
            return None
        loop = asyncio.get_running_loop()

        def on_token(token: int) -> None:
            self._growths[index].ids.append(token)
            with suppress(RuntimeError):  # the loop has closed, which must not stop the generator
                loop.call_soon_threadsafe(self._grown.set)

        return on_token

    async def follow(self, work: asyncio.Future[Any]) -> None:
        """Send text as it comes, until `work` is done."""
        work.add_done_callback(lambda _: self._grown.set())
        while await self._grown.wait() and not work.done():
            self._grown.clear()
            texts = [(index, growth.advance()) for index, growth in enumerate(self._growths)]
            if chunks := [self._chunk(index, {"content": text}) for index, text in texts if text]:
                await self._send(*chunks)

    async def finish(self, turns: Sequence[Turn]) -> web.StreamResponse:
        prompt, sampled = len(turns[0].call.prompt), sum(len(turn.call.completion.ids) for turn in turns)
        usage = {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
        choices = [self._choice(index, turn) for index, turn in enumerate(turns)]
        if not self._ask.streams:
            return web.json_response({**self._head, "object": "chat.completion", "choices": choices, "usage": usage})
        chunks = []
        for index, (choice, growth) in enumerate(zip(choices, self._growths, strict=True)):
            rest = {name: value for name, value in choice["message"].items() if value and name != "role"}
            if "content" in rest:
                rest["content"] = rest["content"][growth.shown :]
            if "tool_calls" in rest:
                rest["tool_calls"] = [{"index": at, **each} for at, each in enumerate(rest["tool_calls"])]
            chunks += [self._chunk(index, rest), self._chunk(index, {}, choice["finish_reason"])]
        if self._ask.streams_usage:
            chunks.append(chunks[-1] | {"choices": [], "usage": usage})
        await self._send(*chunks, last=True)
        return self._stream

    async def fail(self, refusal: Refusal) -> web.StreamResponse:
        if not self._begun:
            return refusal.response()
        await self._send(refusal.body, last=True)
        return self._stream

    def _choice(self, index: int, turn: Turn) -> dict[str, Any]:
        reply = turn.reply[0]
        assert isinstance(reply, dict)
        message = {"role": "assistant", "content": reply.get("content") or ""}
        if thought := reply.get("reasoning_content") or reply.get("thinking"):
            message["reasoning_content"] = thought
        try:
            calls = [_wire_call(each["function"]) for each in reply.get("tool_calls") or ()]
        except (Refusal, RecursionError):  # the agent could not send such a call back, so it is only text
            calls = []
            message["content"] = self._tokenizer.decode(turn.call.completion.ids.tolist(), skip_special_tokens=True)
        if calls:
            message |= {
                "content": message["content"] or None,
                "tool_calls": calls[: 1 if self._ask.one_tool_call else None],
            }
        reason = "length" if turn.call.completion.stop == "length" else "tool_calls" if calls else "stop"
        return {"index": index, "message": message, "logprobs": None, "finish_reason": reason}

    def _chunk(self, index: int, delta: dict[str, Any], reason: str | None = None) -> dict[str, Any]:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    async def _send(self, *events: dict[str, Any], last: bool = False) -> None:
        if not self._begun:
            self._begun, opening = True, {"role": "assistant", "content": ""}
            events = (*(self._chunk(index, opening) for index in range(self._ask.choices)), *events)
        lines = [*map(json.dumps, events), *(["[DONE]"] if last else [])]
        try:
            await self._stream.prepare(self._request)
            text = "".join(f"data: {line}\n\n" for line in lines)
            await within(CLIENT_SECONDS, self._stream.write(text.encode()))
        except (ConnectionError, asyncio.TimeoutError):
            if self._request.transport is not None:
                self._request.transport.abort()


def _wire_call(function: dict[str, Any]) -> dict[str, Any]:
    written = {"name": function["name"], "arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    parse_object(written["arguments"], "arguments")
    parse_object(json.dumps(written), "function")
    # Some templates insist on nine letters or digits.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": written}
