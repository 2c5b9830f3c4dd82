"""A language model behind an OpenAI-compatible URL."""

import asyncio
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from burnish.declare import check

_ADVICE = {401: "Check the key", 403: "Check the key", 404: "Check `base_url`, which often ends in /v1, and `model`"}
_REFUSALS = (400, 413, 422)
_OPENAI_URL = "https://api.openai.com/v1"


class EndpointError(RuntimeError):
    """The model cannot be asked."""

    is_refusal = False  # of the request itself, so that asking again would not help


@dataclass
class Endpoint:
    title: str  # what errors call it
    base_url: str
    api_key: str | None = field(default=None, repr=False)
    api_key_env: str = "JUDGE_API_KEY"
    max_concurrency: int = 16
    timeout: float = 120
    max_retries: int = 3
    # One limit for all the batches in flight. A semaphore works only on one event loop.
    _slots: dict[Any, asyncio.Semaphore] = field(default_factory=dict, repr=False, init=False)

    def __post_init__(self) -> None:
        check(urlsplit(self.base_url).scheme in ("http", "https"), "`base_url` must start with http:// or https://.")
        check(self.max_concurrency >= 1, f"`max_concurrency` is {self.max_concurrency}, but must be at least 1.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_slots": {}}

    async def complete(
        self, requests: Sequence[Mapping[str, Any]], on_answer: Callable[[int, Any], None] | None = None
    ) -> list[Any]:
        """For each request its first choice, or an `EndpointError` that may concern it alone. Any other is raised.

        `on_answer` gets each of those as it comes, after the index of its request.
        """
        loop = asyncio.get_running_loop()
        slots = self._slots.get(loop) or asyncio.Semaphore(self.max_concurrency)
        self._slots = {loop: slots}

        async def ask(index: int) -> Any:
            async with slots:
                answer = await self.ask(client, requests[index])
            if on_answer:
                on_answer(index, answer)
            return answer

        async with self.client() as client:
            asked = [asyncio.create_task(ask(index)) for index in range(len(requests))]
            try:
                return await asyncio.gather(*asked)
            finally:
                for task in asked:
                    task.cancel()

    def client(self) -> Any:
        import openai

        # Given no key, the client would send OPENAI_API_KEY to whatever this URL is.
        key = (self.api_key or os.environ.get(self.api_key_env, "")).strip() or "no-key"
        headers = {"Authorization": f"Bearer {key}", "Accept": "application/json", "Content-Type": "application/json"}

        class IsolatedClient(openai.AsyncOpenAI):
            """Sends no header from OPENAI_ORG_ID, OPENAI_PROJECT_ID, OPENAI_CUSTOM_HEADERS or any other variable."""

            @property
            def default_headers(self) -> dict[str, Any]:
                return headers | {"User-Agent": self.user_agent}

        # The OPENAI_* variables configure one server. Its scheme, host and port must all match.
        is_openai_server = urlsplit(self.base_url)[:2] == urlsplit(os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL)[:2]
        client_class = openai.AsyncOpenAI if is_openai_server else IsolatedClient
        options: dict[str, Any] = {"timeout": self.timeout, "max_retries": self.max_retries}
        return client_class(base_url=self.base_url, api_key=key, **options)

    async def ask(self, client: Any, request: Mapping[str, Any]) -> Any:
        """One answer of `complete`, whatever else is in flight."""
        import openai

        try:
            choice = (await client.chat.completions.create(**request)).choices[0]
            if not isinstance(choice.message.content, str | None):
                raise TypeError
            return choice
        except openai.APIStatusError as error:
            said = str(error.body or error.message).replace(client.api_key, "[key]")[:300]  # some servers echo the key
            if advice := _ADVICE.get(error.status_code):
                raise self._error(f"answered {error.status_code}. {advice}. It said: {said}") from None
            failure = self._error(f"answered {error.status_code}: {said}")
            failure.is_refusal = error.status_code in _REFUSALS
            return failure
        except openai.APITimeoutError:
            return self._error(f"did not answer within {self.timeout:g} s.")
        except openai.APIConnectionError:
            return self._error("cannot be reached. Check `base_url`.")
        except (AttributeError, TypeError, IndexError, json.JSONDecodeError):
            return self._error("did not answer with a chat completion. Check `base_url`.")

    def _error(self, problem: str) -> EndpointError:
        return EndpointError(f"{self.title} at {re.sub('//[^/]*@', '//', self.base_url)} {problem}")
