"""Play a dataset's row: the model speaks, tools answer, and so on until it calls none."""

import asyncio
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from burnish.data.formats import Row
from burnish.data.prompts import Prompt, PromptEncoder, get_template_options
from burnish.data.replies import Replies
from burnish.data.rows import DataError
from burnish.data.sample import Images, Ints
from burnish.generation.protocol import Request, Sampling
from burnish.rollout.driver import ModelHandle
from burnish.rollout.episode import Episode
from burnish.rollout.tools import Seat, Toolbox

_Encoded = tuple[Prompt, Ints, Images | None]


class Player:
    """`max_tokens` bounds all that follows the prompt, tools' results included."""

    def __init__(
        self,
        encoder: PromptEncoder,
        sampling: Sampling,
        max_tokens: int | None,
        toolbox: Toolbox | None = None,
        max_tool_turns: int | None = None,
    ) -> None:
        if not (max_tokens or encoder.context_length):
            raise ValueError("The model's context has no limit, so set `max_completion_length`.")
        self.sampling, self.toolbox = sampling, toolbox
        self._max_tokens, self._max_tool_turns = max_tokens, math.inf if max_tool_turns is None else max_tool_turns
        schemas = toolbox.schemas if toolbox else {None: []}
        self.encoders = {kind: replace(encoder, tools=tools) for kind, tools in schemas.items()}
        self._tokenizer, self._context_length = encoder.processing_class, encoder.context_length
        self._schemas, self._template_options = schemas, encoder.chat_template_kwargs or {}
        self._get_cached_replies = lru_cache(self._create_replies)
        if self._tokenizer.chat_template or any(schemas.values()):
            for kind in schemas:
                self._get_replies(kind, {})  # a template that cannot take the tools fails now

    def _get_replies(self, kind: str | None, row: Row) -> Replies:
        return self._get_cached_replies(kind, json.dumps(get_template_options(row)))

    def _create_replies(self, kind: str | None, row_options: str) -> Replies:
        return Replies(self._tokenizer, self._schemas[kind], {**self._template_options, **json.loads(row_options)})

    def limit_length(self, length: int | None) -> None:
        """Keep episodes within a generator's limit, where that is below the model's."""
        if length and length < (self._context_length or math.inf):
            self._context_length = length
            self.encoders = {kind: replace(each, context_length=length) for kind, each in self.encoders.items()}

    def encode(self, row: Row, kind: str | None = None) -> _Encoded:
        try:
            return self.encoders[kind].encode(row)
        except DataError as error:
            raise DataError(f"A row cannot be played: {error}. It begins {row!r:.200}") from error

    def request(self, episode: Episode, seed: int) -> Request:
        return Request(episode.ids, self._room(episode), self.sampling, seed, images=episode.images)

    def _room(self, episode: Episode) -> int:
        in_context = (self._context_length or math.inf) - len(episode.prompt_ids)
        return int(min(in_context, self._max_tokens or math.inf)) - len(episode.completion_ids)

    def read(self, prompt: Prompt, context: Ints, ids: Ints, kind: str | None = None) -> Prompt:
        """A completion in the prompt's form."""
        if isinstance(prompt, str):
            return self._tokenizer.decode(ids, skip_special_tokens=True)
        return [self._get_replies(kind, {}).parse(context.tolist(), ids.tolist())]

    async def play_all(
        self, model: ModelHandle, rows: Sequence[Row], seeds: Sequence[int]
    ) -> list[tuple[Episode, Any]]:
        """An episode for each row, with its environment if it has one."""
        if self.toolbox:
            self.toolbox.take_back()
        encoded: dict[int, _Encoded] = {}  # a group's rows are one object
        plays = (self._play(model, row, seed, encoded) for row, seed in zip(rows, seeds, strict=True))
        tasks = [asyncio.ensure_future(play) for play in plays]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _play(self, model: ModelHandle, row: Row, seed: int, encoded: dict[int, _Encoded]) -> tuple[Episode, Any]:
        toolbox, random = self.toolbox, np.random.default_rng(seed)
        kind = toolbox.kind_of(row) if toolbox else None
        seat = await toolbox.take(kind) if toolbox else None
        if seat and seat.environment is not None:
            episode = Episode(*self.encode(await _reset(seat, row, named=kind is not None), kind))
        else:
            if id(row) not in encoded:
                encoded[id(row)] = self.encode(row)
            episode = Episode(*encoded[id(row)])
        if seat and seat.tools and isinstance(episode.prompt, str):
            raise DataError("With tools, each `prompt` must be a list of messages.")

        messages: list[Any] = []
        turns = 0
        while True:
            request = self.request(episode, int(random.integers(2**63)))
            completion = await model.generate(request)
            episode.add_completion(completion)
            said = self.read(episode.prompt, request.prompt, completion.ids, kind)
            episode.completion = messages = said if isinstance(said, str) else messages + said  # type: ignore[assignment]
            calls = None if isinstance(said, str) else said[0].get("tool_calls")
            if not (toolbox and seat and calls) or turns >= self._max_tool_turns or self._room(episode) < 1:
                break
            answers = [await toolbox.answer(seat, call) for call in calls]
            episode.tool_calls += len(answers)
            episode.tool_failures += sum(failed for _, failed in answers)
            results = [message for message, _ in answers]
            replies = self._get_replies(kind, row)
            between = replies.after(messages[-1], completion.ids.tolist(), results, self._room(episode))
            if len(between) >= self._room(episode):
                break
            episode.add_tokens(between, sampled=False)
            messages, turns = messages + results, turns + 1
        return episode, seat and seat.environment


async def _reset(seat: Seat, row: Row, named: bool) -> Row:
    """The row's prompt, followed by what the environment has to say."""
    columns = {name: value for name, value in row.items() if not (named and name == "environment")}
    observation = await seat.call(seat.environment.reset, **columns)
    prompt = row.get("prompt") or [{"role": "user", "content": ""}]
    if observation is None:
        return row | {"prompt": prompt}
    if isinstance(prompt, str):
        return row | {"prompt": prompt + observation}
    parts = [
        [{"type": "text", "text": each}] if isinstance(each, str) else each
        for each in (prompt[-1]["content"], observation)
    ]
    return row | {"prompt": [*prompt[:-1], {**prompt[-1], "content": parts[0] + parts[1]}]}
