"""Ask a model that is local or behind a URL. Replies are saved as they come, so a killed run asks only the rest."""

import gc
import json
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from burnish.background import in_background
from burnish.curate.content import standard
from burnish.curate.destination import REPLIES
from burnish.curate.layouts import Example, Said
from burnish.curate.options import ModelOptions
from burnish.data.rows import IMAGE_COLUMNS, DataError, as_messages
from burnish.extras import require
from burnish.imports import import_quickly
from burnish.rewards.endpoint import Endpoint, EndpointError

_FORMAT_VERSION = 1  # is part of each key
_SURELY_MISCONFIGURED = 8  # requests that are all refused, before any was answered


class Ask(NamedTuple):
    prompt: Said
    seed: int = 0
    tools: Any = None
    template_options: Any = None


class Reply(NamedTuple):
    said: Said  # text only for a local model that was given text
    is_whole: bool = True  # and not cut short
    ids: list[int] | None = None
    failure: str = ""

    @classmethod
    def failed(cls, cause: str) -> "Reply":
        return cls("", False, None, cause.rstrip("."))


def asks_for(example: Example, prompt: Said, seed: Sequence[int], count: int) -> list[Ask]:
    """`count` samples, with the row's tools."""
    is_pictured = any(
        isinstance(turn["content"], list) for turn in as_messages(prompt, "user") if turn["role"] != "tool"
    )
    if is_pictured or any(example.rest.get(name) for name in IMAGE_COLUMNS):
        raise DataError("it has images, which curation does not show to models")
    settings = standard({name: example.rest.get(name) for name in ("tools", "chat_template_kwargs")})
    seeds = np.random.default_rng(seed).integers(2**31, size=count).tolist()
    return [Ask(prompt, each, settings.get("tools"), settings.get("chat_template_kwargs")) for each in seeds]


class Speaker:
    """`title` is what errors call it. A local model is loaded when it is first needed."""

    def __init__(self, options: ModelOptions, title: str, skips_failures: bool = False) -> None:
        self.name, self._options, self._skips_failures = str(options.model), options, skips_failures
        self._endpoint: Endpoint | None = None
        self._local: Any = None
        self._saved: sqlite3.Connection | None = None
        self._folder: Path | None = None
        if options.base_url:
            require("openai", extra="studio", feature="`base_url`")
            limits = (options.max_concurrency, options.timeout, options.max_retries)
            self._endpoint = Endpoint(title, options.base_url, None, options.api_key_env, *limits)

    @property
    def is_remote(self) -> bool:
        return self._endpoint is not None

    @property
    def local(self) -> Any:
        if self._local is None:
            self._local = import_quickly("burnish.curate.local").LocalModel(self._options)
        return self._local

    @contextmanager
    def session(self, folder: Path | None) -> Iterator[None]:
        """Replies are saved in `folder`."""
        self._folder = folder
        try:
            yield
        finally:
            if self._saved:
                self._saved.close()
            had_model, self._local, self._saved = self._local is not None, None, None
            if had_model:
                gc.collect()
                sys.modules["torch"].cuda.empty_cache()

    def _memory(self) -> sqlite3.Connection:
        if self._saved is None:
            # The thread that asks a URL writes while this one waits.
            path = self._folder / REPLIES if self._folder else ":memory:"
            self._saved = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._saved.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS replies (key BLOB PRIMARY KEY, reply TEXT NOT NULL)"
            )
        return self._saved

    def _keys(self, asks: Sequence[Ask]) -> list[bytes]:
        """No reply is reused after its row, options or weights have changed. A server may move."""
        own, weights = self._options, [] if self.is_remote else sorted(Path(self.name).glob("*.safetensors"))
        sampling = [own.max_new_tokens, own.temperature, own.top_p, own.dtype, own.request_options]
        stamps = [each.stat().st_mtime_ns for each in weights]
        texts = (json.dumps([_FORMAT_VERSION, self.name, stamps, sampling, ask], default=repr) for ask in asks)
        return [blake2b(text.encode(), digest_size=16).digest() for text in texts]

    def answer(self, asks: Sequence[Ask]) -> list[Reply]:
        keys, replies = self._keys(asks), dict[int, Reply]()
        is_first = self._saved is None and not (self._folder and (self._folder / REPLIES).exists())
        for index, key in enumerate(() if is_first else keys):
            if found := self._memory().execute("SELECT reply FROM replies WHERE key = ?", [key]).fetchone():
                replies[index] = Reply(*json.loads(found[0]))
        missing = [index for index in range(len(asks)) if index not in replies]

        def note(at: int, reply: Reply) -> None:
            replies[missing[at]] = reply
            if not reply.failure:
                self._memory().execute("REPLACE INTO replies VALUES (?, ?)", [keys[missing[at]], json.dumps(reply)])

        if missing and self.is_remote:
            self._ask_remote([asks[index] for index in missing], note, is_first)
        elif missing:
            self.local.answer([asks[index] for index in missing], note)
        return [replies[index] for index in range(len(asks))]

    def _ask_remote(self, asks: Sequence[Ask], note: Callable[[int, Reply], None], is_first: bool) -> None:
        def on_answer(index: int, choice: Any) -> None:
            note(index, Reply.failed(str(choice)) if isinstance(choice, EndpointError) else _reply_of(choice))

        assert self._endpoint is not None
        asking = in_background(self._endpoint.complete(list(map(self._request, asks)), on_answer))
        try:
            failures = [each for each in asking.result() if isinstance(each, EndpointError)]
            if is_first and len(failures) == len(asks) >= _SURELY_MISCONFIGURED:
                raise failures[0]
            if passing := [each for each in failures if not (each.is_refusal or self._skips_failures)]:
                raise passing[0]
        except EndpointError as error:
            saved = " The replies so far are saved: run this again to go on." * bool(self._saved and self._folder)
            raise ConnectionError(f"{str(error).rstrip('.')}.{saved}") from None
        finally:
            asking.cancel()

    def _request(self, ask: Ask) -> dict[str, Any]:
        own = self._options
        body = {"max_completion_tokens": own.max_new_tokens, "temperature": own.temperature, "seed": ask.seed}
        body |= {"top_p": own.top_p if own.top_p < 1 else None, "tools": ask.tools}  # type: ignore[dict-item]
        body |= {"chat_template_kwargs": ask.template_options, **(own.request_options or {})}
        messages = [_for_server(message) for message in as_messages(ask.prompt, "user")]
        return {
            "model": self.name,
            "messages": messages,
            "extra_body": {k: v for k, v in body.items() if v is not None},
        }


def _with_arguments(message: Any, change: Callable[[Any], Any]) -> Any:
    """Chat templates take a call's arguments as an object, and OpenAI's API as JSON text."""
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        if isinstance(call, dict) and isinstance(call.get("function"), dict) and "arguments" in call["function"]
        else call
        for call in message.get("tool_calls") or ()
    ]
    return message | {"tool_calls": calls} if calls else message


def _for_server(message: Any) -> Any:
    return _with_arguments(message, lambda each: each if isinstance(each, str) else json.dumps(each))


def _reply_of(choice: Any) -> Reply:
    given = choice.message.model_dump(warnings=False)
    message = {"role": "assistant", "content": given.get("content") or ""}
    if reasoning := given.get("reasoning_content") or given.get("reasoning"):
        message["reasoning_content"] = reasoning
    if given.get("tool_calls"):
        message["tool_calls"] = given["tool_calls"]
    try:
        message = _with_arguments(message, json.loads)
        json.dumps(message, ensure_ascii=False).encode()
    except (ValueError, TypeError):
        return Reply.failed("the reply has broken text, or a tool call whose arguments are not JSON")
    return Reply([message], choice.finish_reason not in ("length", "content_filter"))
