"""Policies to serve, and a gateway on a thread of its own."""

import asyncio
import http.client
import json
import threading
from contextlib import closing, contextmanager

from burnish.data.prompts import PromptEncoder
from burnish.experience.gateway import serving
from burnish.experience.options import GatewayOptions
from burnish.generation.builtin import BuiltInGenerator
from burnish.generation.protocol import Sampling
from burnish.rollout.calls import decode_calls
from burnish.rollout.model import Policy
from burnish.rollout.service import GeneratorService
from tests import tiny
from tests.online.runs import Scripted

TOKENIZER = tiny.tokenizer()
END = TOKENIZER.eos_token_id
ASKED = tiny.turn("user", "what is two plus two")
BODY = {"model": "any", "messages": ASKED}
CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


def spelled(text):
    """A token for each character, which is not how the tokenizer would cut it."""
    return [token for character in text for token in TOKENIZER.encode(character)] + [END]


class Speaker(Scripted):
    """Answers with `speak(prompt text)`, one token a step. It holds each reply's last token until `may_end` is set."""

    def __init__(self, speak):
        self.requests, self.may_end, self._left = [], threading.Event(), {}
        self.may_end.set()
        super().__init__(lambda request: speak(TOKENIZER.decode(request.prompt)))

    def add(self, request):
        self.requests.append(request)
        super().add(request)

    def step(self):
        self._left |= {request: (done, done.ids.tolist()) for request, done in super().step()}
        finished = []
        for request, (done, ids) in list(self._left.items()):
            if len(ids) > 1 or self.may_end.wait(0.002):
                (request.on_token or int)(ids.pop(0))
            if not ids:
                finished.append((request, self._left.pop(request) and done))
        return finished


@contextmanager
def policy_of(generator=None, tokenizer=TOKENIZER, max_tokens=200, **sampling):
    """By default, of a tiny model with random weights."""
    service = GeneratorService(generator or BuiltInGenerator(tiny.model(), tokenizer, cache_bytes=2**22), version=3)
    encoder = PromptEncoder(processing_class=tokenizer, context_length=1000, vocabulary=tiny.VOCABULARY)
    try:
        yield Policy(service, encoder, Sampling(stop_ids=(END,), **sampling), max_tokens)
    finally:
        asyncio.run(service.close())


@contextmanager
def gateway(policy, buffer, **options):
    loop, manager = asyncio.new_event_loop(), serving(policy, buffer, GatewayOptions(port=0, **options))
    url = loop.run_until_complete(manager.__aenter__())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield url
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(manager.__aexit__(None, None, None))
        loop.close()


class Served:
    def __init__(self, url, client, buffer, speaker):
        self.url, self.buffer, self.speaker, self._client = url, buffer, speaker, client

    def client(self, episode=None):
        return self._client.with_options(base_url=f"{self.url}/episodes/{episode}/v1" if episode else f"{self.url}/v1")

    def chat(self, episode=None, messages=ASKED, **options):
        return self.client(episode).chat.completions.create(model="gpt-4o", messages=messages, **options)

    def start(self, path, body=None, **headers):
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | {
            name.replace("_", "-"): each for name, each in headers.items()
        }
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def send(self, path, body=None, **headers):
        with closing(self.start(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def calls(self, episode):
        return decode_calls(self.buffer.recall(episode))
