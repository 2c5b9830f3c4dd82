"""Store served episodes' calls in a buffer, and remember their tokens for the calls that follow."""

import asyncio
import json
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from burnish.data.formats import Message
from burnish.experience.buffer import Buffer
from burnish.experience.options import GatewayOptions
from burnish.experience.refusals import Refusal
from burnish.rollout.calls import decode_calls, encode_call
from burnish.rollout.model import Turn
from burnish.rollout.transcript import Transcript

T = TypeVar("T")

_THREADS = 32
_EPISODE_BYTES = 2048  # what remembering one costs, apart from its transcript
# In characters, for whoever rewards an episode. Each call stores these anew, so they must not grow with it.
_SHOWN_MESSAGE, _SHOWN_PROMPT, _SHOWN_REPLY = 4000, 16_000, 16_000


@dataclass
class OpenEpisode:
    id: str
    # Only calls that the buffer has acknowledged, since a stored call refers to the tokens of earlier ones.
    transcript: Transcript | None = None
    calls: int = 0  # stored or under way
    users: int = 0
    is_doubtful: bool = False  # a call failed, so the buffer may have closed it, or have more of it
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)


class Recorder:
    """The buffer has everything. This is only a cache, so forgetting an episode, or a restart, loses nothing."""

    def __init__(self, buffer: Buffer, tokenizer: Any, options: GatewayOptions) -> None:
        self._buffer, self._tokenizer, self._options = buffer, tokenizer, options
        self._active: dict[str, OpenEpisode] = {}
        self._idle: OrderedDict[str, tuple[OpenEpisode, int]] = OrderedDict()
        self._idle_bytes = 0
        # Its own, so that calls which wait for a database do not take the loop's threads from other work.
        self._threads = ThreadPoolExecutor(_THREADS, "burnish-buffer")

    async def off_loop(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    @asynccontextmanager
    async def opened(self, episode_id: str, calls: int) -> AsyncIterator[OpenEpisode]:
        """An episode with room for so many more calls. Unless the block fails, it has stored them."""
        episode = self._active.get(episode_id) or self.forget(episode_id) or OpenEpisode(episode_id)
        self._active[episode_id] = episode
        episode.users += 1
        try:
            async with episode.loading:
                if episode.transcript is None:
                    episode.transcript, episode.calls = await self.off_loop(self._recall, episode_id)
            if episode.calls + calls > (limit := self._options.max_episode_calls):
                raise Refusal(f"An episode has at most {limit:,} replies.", code="too_many_calls")
            episode.calls += calls
            try:
                yield episode
            except BaseException:
                episode.calls -= calls
                episode.is_doubtful = True
                raise
        finally:
            episode.users -= 1
            if not episode.users:
                self._set_aside(self._active.pop(episode_id))

    async def store(self, episode: OpenEpisode, turns: Sequence[Turn]) -> None:
        """The choices of one request, all or none."""
        assert episode.transcript is not None
        await self.off_loop(self._append, episode.id, episode.transcript, turns)
        for turn in turns:
            episode.transcript = episode.transcript.plus(turn.text, turn.call)

    def forget(self, episode_id: str) -> OpenEpisode | None:
        episode, size = self._idle.pop(episode_id, (None, 0))
        self._idle_bytes -= size
        return episode

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _recall(self, episode_id: str) -> tuple[Transcript, int]:
        calls = decode_calls(self._buffer.recall(episode_id))
        return Transcript.of(calls, self._tokenizer.decode), len(calls)

    def _append(self, episode_id: str, transcript: Transcript, turns: Sequence[Turn]) -> None:
        calls, earlier = [turn.call for turn in turns], transcript.last_calls
        data = b"".join(encode_call(call, [*earlier, *calls[: min(at, 1)]]) for at, call in enumerate(calls))
        prompt, reply = turns[0].prompt, turns[0].reply
        assert isinstance(prompt, list) and isinstance(reply, list)
        info = {"prompt": _abridged(prompt), "completion": [_shortened(reply[0], _SHOWN_REPLY)]}
        self._buffer.append(episode_id, data, min(call.version for call in calls), info)

    def _set_aside(self, episode: OpenEpisode) -> None:
        if episode.transcript is None or episode.is_doubtful:
            return
        size = _EPISODE_BYTES + episode.transcript.size
        self._idle[episode.id] = episode, size
        self._idle_bytes += size
        while self._idle_bytes > self._options.max_episode_cache_mb * 2**20:
            self.forget(next(iter(self._idle)))


def _size(message: Message) -> int:
    return len(json.dumps(message, ensure_ascii=False))


def _shortened(message: Message, limit: int) -> Message:
    if _size(message) <= limit:
        return message
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
    text = (message.get("content") or "") + calls
    if len(text) > limit:
        text = f"{text[: limit // 2]} [{len(text) - limit:,} characters left out] {text[-limit // 2 :]}"
    return {"role": message["role"], "content": text}


def _abridged(messages: list[Message]) -> list[Message]:
    """The first two, which set the task, and as many of the last as fit."""
    first = [_shortened(message, _SHOWN_MESSAGE) for message in messages[:2]]
    last: list[Message] = []
    room = _SHOWN_PROMPT - sum(map(_size, first))
    for message in reversed(messages[2:]):
        shown = _shortened(message, _SHOWN_MESSAGE)
        room -= _size(shown)
        if room < 0 and last:
            last.append({"role": "system", "content": f"[{len(messages) - 2 - len(last):,} messages left out]"})
            break
        last.append(shown)
    return first + last[::-1]
