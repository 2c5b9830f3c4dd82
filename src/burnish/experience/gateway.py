"""An OpenAI-compatible endpoint that records each episode's calls in a buffer, and takes its reward later."""

import asyncio
import hashlib
import json
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from burnish.experience.answering import Answer
from burnish.experience.asking import Ask, read_ask
from burnish.experience.buffer import MAX_NAME_LENGTH, Buffer
from burnish.experience.options import GatewayOptions, api_token, check_gateway
from burnish.experience.recorder import Recorder
from burnish.experience.refusals import Refusal, Slots, check_access, demand, read_object
from burnish.rollout.model import Model, Policy, Turn

_EPISODE = r"/episodes/{episode:[\s\S]+}"
_LISTED, _MAX_LISTED = 100, 1000
_CLOSING_SECONDS = 5.0


@asynccontextmanager
async def serving(policy: Policy, buffer: Buffer, options: GatewayOptions) -> AsyncIterator[str]:
    """Serve inside this block, at the URL that it gives. The policy and the buffer stay the caller's to close."""
    check_gateway(options)
    with closing(Recorder(buffer, policy.tokenizer, options)) as recorder:
        application = _Gateway(policy, buffer, recorder, options).application()
        runner = web.AppRunner(application, access_log=None, auto_decompress=False, shutdown_timeout=_CLOSING_SECONDS)
        await runner.setup()
        try:
            await web.TCPSite(runner, options.host, options.port, backlog=options.max_concurrent_requests).start()
            host, port, *_ = runner.addresses[0]
            host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
            yield f"http://{host}:{port}"
        finally:
            await runner.cleanup()


class _Gateway:
    def __init__(self, policy: Policy, buffer: Buffer, recorder: Recorder, options: GatewayOptions) -> None:
        self._policy, self._buffer, self._recorder, self._options = policy, buffer, recorder, options
        self._token = api_token()
        self._knows_developer = "developer" in str(policy.tokenizer.chat_template)
        self._card = {
            "id": options.served_model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "burnish",
        }
        # Apart, so that rewards get through while generation is at its limit.
        self._generating, self._rewarding = (Slots(options.max_concurrent_requests) for _ in range(2))

    def application(self) -> web.Application:
        @web.middleware
        async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
            try:
                check_access(request, self._token)
                return await handler(request)
            except Exception as error:
                return Refusal.of(error).response()

        application = web.Application(middlewares=[guarded], client_max_size=self._options.max_request_bytes)
        routes = application.router
        for base in ("/v1", f"{_EPISODE}/v1"):
            routes.add_post(f"{base}/chat/completions", self._chat)
            routes.add_get(f"{base}/models", self._models)
            routes.add_get(base + "/models/{model:.+}", self._model)
        routes.add_post(f"{_EPISODE}/reward", self._reward)
        routes.add_get("/episodes", self._awaiting)
        routes.add_get("/health", self._health)
        return application

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._card]})

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(self._card)

    async def _health(self, request: web.Request) -> web.Response:
        if failure := self._policy.service.failure:
            return Refusal.of(failure).response()
        return web.json_response({"status": "ok", "version": self._policy.service.version})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        with self._generating.taken():
            episode_id = _episode_id(request)
            ask = read_ask(await read_object(request), self._options, self._knows_developer)
            answer = Answer(request, ask, self._options.served_model_name, self._policy.tokenizer)
            with self._generating.taken(ask.choices - 1):
                try:
                    if episode_id is None:
                        return await answer.finish(await self._unrecorded(ask, answer))
                    return await answer.finish(await self._recorded(ask, answer, episode_id))
                except Exception as error:
                    return await answer.fail(Refusal.of(error))

    async def _unrecorded(self, ask: Ask, answer: Answer) -> list[Turn]:
        seed = None if ask.seed is None else ask.seed % 2**64
        return await _generate(Model(self._policy, seed, replace(self._policy.sampling, **ask.sampling)), ask, answer)

    async def _recorded(self, ask: Ask, answer: Answer, episode_id: str) -> list[Turn]:
        seed = None
        if ask.seed is not None:  # an agent's fixed seed must not make all episodes of a group the same
            seed = int(hashlib.sha256(json.dumps([ask.seed, episode_id, ask.messages]).encode()).hexdigest(), 16)
        async with self._recorder.opened(episode_id, ask.choices) as episode:
            turns = await _generate(Model(self._policy, seed, past=episode.transcript), ask, answer)
            if answer.client_left:  # it has not acted on this reply, and may well ask again
                raise Refusal("The client left before the reply.", status=408)
            await self._recorder.store(episode, turns)
        return turns

    async def _reward(self, request: web.Request) -> web.Response:
        with self._rewarding.taken():
            episode_id, body = _episode_id(request), await read_object(request)
            assert episode_id is not None
            for name in body:
                demand(name in ("reward", "group"), name, "is not supported")
            reward, label = body.get("reward"), body.get("group")
            is_number = type(reward) in (int, float) and abs(body["reward"]) <= sys.float_info.max
            demand(is_number, "reward", "must be a finite number")
            label = "" if label is None else str(label) if type(label) is int else label
            demand(
                isinstance(label, str) and len(label) <= MAX_NAME_LENGTH,
                "group",
                f"must be text of at most {MAX_NAME_LENGTH} characters",
            )
            await self._recorder.off_loop(self._buffer.reward, episode_id, float(body["reward"]), label)
            self._recorder.forget(episode_id)
            return web.json_response({"id": episode_id, "reward": reward})

    async def _awaiting(self, request: web.Request) -> web.Response:
        limit = request.query.get("limit", str(_LISTED))
        fits = limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= _MAX_LISTED
        demand(fits, "limit", f"must be a whole number from 1 to {_MAX_LISTED}")
        with self._rewarding.taken():
            records = await self._recorder.off_loop(self._buffer.awaiting, int(limit))
        episodes = [{"id": each.id, "version": each.version, "info": _without_nan(each.info)} for each in records]
        return web.json_response({"object": "list", "data": episodes})


async def _generate(model: Model, ask: Ask, answer: Answer) -> list[Turn]:
    """A generator cannot drop a request, so this waits for every choice, even if one fails or the client leaves."""
    question, listeners = await model.read(ask.messages, ask.tools), map(answer.listener, range(ask.choices))
    choices = (model.sample(question, max_tokens=ask.max_tokens, stop=ask.stop, on_token=each) for each in listeners)
    work = asyncio.gather(*choices, return_exceptions=True)
    try:
        await answer.follow(work)
    finally:
        if work.cancel():
            await asyncio.gather(work, return_exceptions=True)
    for result in work.result():
        if isinstance(result, BaseException):
            raise result
    return [result for result in work.result() if isinstance(result, Turn)]


def _episode_id(request: web.Request) -> str | None:
    given = {*request.headers.getall("X-Episode-Id", ()), request.match_info.get("episode")} - {None}
    demand(len(given) <= 1, "X-Episode-Id", "names another episode than the URL does")
    episode_id = next(iter(given), None)
    if episode_id is not None:
        is_text = episode_id.encode(errors="replace").decode() == episode_id
        demand(
            is_text and 0 < len(episode_id) <= MAX_NAME_LENGTH,
            "episode",
            f"must be text of 1 to {MAX_NAME_LENGTH} characters",
        )
    return episode_id


def _without_nan(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
