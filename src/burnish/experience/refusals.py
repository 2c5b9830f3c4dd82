"""How the gateway says no: errors in OpenAI's shape, and the checks that every request must pass."""

import asyncio
import hmac
import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web

from burnish.background import within
from burnish.experience.buffer import AlreadyRewarded, BufferFull, UnknownEpisode
from burnish.experience.options import TOKEN_VARIABLE, is_loopback
from burnish.rollout.model import ContextFull
from burnish.rollout.service import GeneratorFailed

logger = logging.getLogger(__name__)

MAX_DEPTH = 64
CLIENT_SECONDS = 60.0  # for a body to arrive, or a piece of a reply to be taken

_BY_KIND: dict[type[Exception], tuple[int, str | None]] = {
    ContextFull: (400, "context_length_exceeded"),
    UnknownEpisode: (404, "unknown_episode"),
    AlreadyRewarded: (409, "episode_closed"),
    BufferFull: (429, "buffer_full"),
    GeneratorFailed: (503, "generator_failed"),
    OSError: (503, "buffer_unavailable"),
    ValueError: (400, None),
}


class Refusal(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, web.HTTPException):
            return cls(error.text or error.reason, status=error.status)
        for kind, (status, code) in _BY_KIND.items():
            if isinstance(error, kind):
                return cls(f"{error!s:.1000}", status=status, code=code)
        logger.error("A request failed.", exc_info=error)
        return cls("The request failed. The server's log says why.", status=500)

    def response(self) -> web.Response:
        # OpenAI's clients would try a 409 again.
        headers = {409: {"X-Should-Retry": "false"}, 401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return web.json_response(self.body, status=self.status, headers=headers.get(self.status))


def demand(holds: object, param: str, complaint: str) -> None:
    if not holds:
        raise Refusal(f"`{param:.100}` {complaint}.", param[:100])


def check_access(request: web.Request, token: str) -> None:
    if token:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(*(each.strip().encode(errors="surrogateescape") for each in (given, token)))
        if not (matches and scheme.lower() == "bearer"):
            raise Refusal(f"The API key must be the server's {TOKEN_VARIABLE}.", status=401, code="invalid_api_key")
        return
    # A page on another site sends its Origin. One whose name was pointed at this machine sends that name as the Host.
    host = request.headers.get("Host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if "Origin" in request.headers or not is_loopback(name):
        raise Refusal(f"Without {TOKEN_VARIABLE}, only programs that call a loopback address are served.", status=403)


async def read_object(request: web.Request) -> dict[str, Any]:
    if request.content_type != "application/json":
        raise Refusal("The Content-Type must be application/json.", status=415)
    if (request.content_length or 0) > request.client_max_size:
        raise web.HTTPRequestEntityTooLarge(request.client_max_size, request.content_length or 0)
    try:
        body = await within(CLIENT_SECONDS, request.read())
    except (asyncio.TimeoutError, ConnectionError, web.RequestPayloadError):
        raise Refusal(f"The whole body did not arrive within {CLIENT_SECONDS:g} seconds.", status=408) from None
    return parse_object(body, "body")


def parse_object(text: str | bytes, param: str) -> dict[str, Any]:
    """Strict JSON, which every later step can handle."""
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
        level = [value]
        for _ in range(MAX_DEPTH + 1):
            nests = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
            level = [item for nest in nests for item in nest]
        if nests:
            raise RecursionError
        json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        demand(False, param, f"is nested more than {MAX_DEPTH} deep")
    except UnicodeEncodeError:
        demand(False, param, "has a lone surrogate, which is not text")
    except ValueError as error:
        demand(False, param, f"is not valid JSON: {error}")
    demand(isinstance(value, dict), param, "must be a JSON object")
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number


class Slots:
    """Counts work in progress, and refuses what is more than `limit`."""

    def __init__(self, limit: int) -> None:
        self._limit, self._taken = limit, 0

    @contextmanager
    def taken(self, count: int = 1) -> Iterator[None]:
        if self._taken + count > self._limit:
            raise Refusal(f"The server takes {self._limit:,} requests at once.", status=429, code="too_many_requests")
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count
