"""The model as an agent sees it: messages in and out, with the exact tokens of each call kept."""

import asyncio
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from burnish.data.chat import Piece, tokenizer_of
from burnish.data.formats import Message, Row
from burnish.data.prepare import Draft
from burnish.data.prompts import Prompt, PromptEncoder, get_template_options, get_tool_schemas
from burnish.data.replies import Replies
from burnish.data.rows import drop_arrow_nulls
from burnish.data.sample import Ints
from burnish.declare import check
from burnish.generation.protocol import Request, Sampling
from burnish.rollout.calls import Call
from burnish.rollout.service import GeneratorService
from burnish.rollout.transcript import Transcript

Tools = Sequence[Mapping[str, Any]] | None

_KEPT_TOOL_LISTS = 64
_LONG_TEXT = 100_000  # characters; tokenising more would hold up the other episodes on the event loop


class ContextFull(ValueError):
    """A prompt leaves no room for an answer."""


class Policy:
    """What the episodes on one model share. `max_tokens` bounds each reply."""

    def __init__(
        self, service: GeneratorService, encoder: PromptEncoder, sampling: Sampling, max_tokens: int | None
    ) -> None:
        self.service, self.sampling, self.max_tokens = service, sampling, max_tokens
        self.tokenizer = tokenizer_of(encoder.processing_class)
        self.context_length = min(filter(None, [encoder.context_length, service.max_length]), default=math.inf)
        check(
            bool(max_tokens) or self.context_length < math.inf, "Set `max_completion_length`: the model has no limit."
        )
        self.encoder = replace(encoder, context_length=None, tools=(), has_sampled_history=True)
        self._get_cached_replies = lru_cache(_KEPT_TOOL_LISTS)(self._create_replies)

    def get_replies(self, tools: Tools, template_options: Mapping[str, Any]) -> Replies:
        """The parser of replies under `tools`, and `template_options` added to the encoder's."""
        return self._get_cached_replies(json.dumps([tools or [], template_options]))

    def _create_replies(self, key: str) -> Replies:
        tools, options = json.loads(key)
        return Replies(self.encoder.processing_class, tools, {**(self.encoder.chat_template_kwargs or {}), **options})


class Question(NamedTuple):
    prompt: Prompt
    text: str
    ids: Ints
    reader: Replies | None  # for messages


class Turn(NamedTuple):
    prompt: Prompt
    reply: Prompt  # text for text, and one message in a list for messages
    call: Call
    text: str  # all that the model read and wrote


class Model:
    """One episode's handle on the model. Its calls may overlap, and need not continue each other."""

    def __init__(
        self,
        policy: Policy,
        seed: int | None = None,
        sampling: Sampling | None = None,
        past: Transcript | None = None,
        row: Row | None = None,
    ) -> None:
        """It goes on from the calls in `past`, and leaves that as it is.

        Its prompts are rendered with the `tools` and `chat_template_kwargs` of the task's `row`.
        """
        self._row_tools = get_tool_schemas(drop_arrow_nulls(row or {}))
        self._template_options = get_template_options(row or {})
        self.turns: list[Turn] = []
        self._transcript = past or Transcript()
        self._policy, self._sampling = policy, sampling or policy.sampling
        self._random = np.random.default_rng(seed)

    async def chat(self, messages: Sequence[Message], tools: Tools = None, **limits: Any) -> Message:
        """The assistant's next message, with any `tool_calls`. `tools` are JSON schemas."""
        reply = (await self.answer(list(messages), tools, **limits)).reply[0]
        assert isinstance(reply, dict)
        return reply

    async def complete(self, text: str, **limits: Any) -> str:
        return str((await self.answer(text, **limits)).reply)

    async def answer(self, prompt: Prompt, tools: Tools = None, **limits: Any) -> Turn:
        """`limits` are those of `sample`."""
        return await self.sample(await self.read(prompt, tools), **limits)

    async def read(self, prompt: Prompt, tools: Tools = None) -> Question:
        """Raises `ContextFull` if the prompt is too long."""
        policy, options = self._policy, self._template_options
        row = {"prompt": prompt, "chat_template_kwargs": options}
        draft = policy.encoder.draft(row, tools or self._row_tools)
        ((text, _),) = draft.passages[0]
        encoding = (policy, draft, *self._transcript.known_start(text))
        ids = await asyncio.to_thread(_encode, *encoding) if len(text) > _LONG_TEXT else _encode(*encoding)
        # Last, as it renders and keeps `tools`, which may be far too long.
        reader = None if isinstance(prompt, str) else policy.get_replies(tools, options)
        return Question(draft.row["prompt"], text, ids, reader)

    async def sample(
        self,
        question: Question,
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        on_token: Callable[[int], None] | None = None,
    ) -> Turn:
        """A reply ends before any text in `stop`."""
        policy, stop = self._policy, (stop,) if isinstance(stop, str) else tuple(stop)
        prompt, text, ids, reader = question
        room = min(
            each for each in (policy.context_length - len(ids), policy.max_tokens, max_tokens) if each is not None
        )
        sampling = replace(self._sampling, stop_strings=self._sampling.stop_strings + stop)
        seed = int(self._random.integers(2**63))
        call = await policy.service.generate(Request(ids, int(room), sampling, seed, on_token))

        said = call.completion.ids.tolist()
        if reader is None:
            reply: Prompt = _before(policy.tokenizer.decode(said, skip_special_tokens=True), stop)
        else:
            message = reader.parse(ids.tolist(), said)
            reply = [message | {"content": _before(message.get("content") or "", stop)} if stop else message]
        turn = Turn(prompt, reply, call, text + policy.tokenizer.decode(said))
        self.turns.append(turn)
        self._transcript = self._transcript.plus(turn.text, call)
        return turn


def _encode(policy: Policy, draft: Draft, known_text: str, known_ids: Ints) -> Ints:
    """Text that an earlier call read and wrote keeps its tokens, which tokenising it again might not give."""
    encoder, limit = policy.encoder, policy.context_length
    rest = draft.passages[0][0].text[len(known_text) :]
    if len(encoder.tokenize.shorten(rest, limit)) < len(rest):
        raise ContextFull(f"The prompt is too long: the context holds {limit:,} tokens.")
    if known_text:
        ((_, added),) = encoder.tokenize([[Piece(known_text, False), Piece(rest, False)]])
        ids = np.append(known_ids, np.array(added, dtype=np.int64))
        encoder.check_vocabulary(ids)
    else:
        ids = encoder.finish(draft, encoder.tokenize(draft.passages)).columns["input_ids"]
    if len(ids) >= limit:
        raise ContextFull(f"The prompt has {len(ids):,} tokens, but the context holds {limit:,}.")
    return ids


def _before(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]
