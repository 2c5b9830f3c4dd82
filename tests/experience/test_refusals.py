"""What the endpoint refuses."""

import json
from dataclasses import replace

import openai
import pytest

from burnish.data.tokens import PassageTokenizer
from burnish.experience.options import GatewayOptions, check_gateway
from tests import tiny
from tests.experience.groups import counts
from tests.experience.servers import ASKED, BODY, CHAT, TOOLS


def test_bad_requests_are_refused_by_name_and_harm_nothing(serve):
    served = serve(max_request_bytes=200_000, max_request_messages=3, max_request_tools=2)
    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": "{"}}]}
    picture = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    for param, values in {
        "messages": [None, [], "hi", ASKED * 4],
        "messages[0]": [[1]],
        "messages[0].role": [tiny.turn("robot", ""), tiny.turn([], "")],
        "messages[0].content": [tiny.turn("user", None), tiny.turn("user", {})],
        "messages[0].content[0].type": [tiny.turn("user", picture)],
        "messages[0].tool_calls[0].function.arguments": [[called]],
        "tools": [TOOLS * 3, {}],
        "tools[0].type": [[{"type": "custom"}]],
        "tools[0].function.parameters.properties": [[{"function": {"name": "f", "parameters": {"properties": []}}}]],
        "tool_choice": ["required", TOOLS[0]],
        "n": [0, 129, 1.5, True],
        "max_tokens": [0, -1, "9", 10**30],
        "temperature": [-1, 3, "hot", 10**400],
        "stop": ["", [1], ["a"] * 17, "a" * 257],
        "seed": [2**70],
        "stream": ["yes"],
        "logprobs": [True],
        "frequency_penalty": [0.5],
        "response_format": [{"type": "json_object"}],
        "invented": [1],
    }.items():
        for value in values:
            status, body = served.send(CHAT, BODY | {param.partition("[")[0]: value}, X_Episode_Id="e")
            assert (status, body["error"]["param"], body["error"]["type"]) == (400, param, "invalid_request_error")
    whole = json.dumps(BODY | {"metadata": "HERE"})
    odd = ["NaN", "1e999", '"\\ud800"', "[" * 64 + "]" * 64, "[" * 90_000 + "]" * 90_000, "9" * 5000]
    for text in [
        b"",
        b"[]",
        b"\xff\xfe{",
        b'{"a": "\xff"}',
        whole[:-1],
        *(whole.replace('"HERE"', each) for each in odd),
    ]:
        assert served.send(CHAT, text)[1]["error"]["param"] == "body", text[:80]
    for status, path, body, headers in [
        (413, CHAT, b" " * 200_001, {}),
        (413, CHAT, iter([b" " * 100_001] * 2), {}),
        (400, CHAT, BODY, {"X_Episode_Id": "x" * 257}),
        (400, CHAT, BODY, {"X_Episode_Id": b"\xff"}),
        (400, CHAT, BODY, {"X_Episode_Id": ""}),
        (400, f"/episodes/a{CHAT}", BODY, {"X_Episode_Id": "b"}),
        (400, "/episodes?limit=-1", None, {}),
        (404, "/v1/embeddings", BODY, {}),
        (405, CHAT, None, {}),
    ]:
        found, answer = served.send(path, body, **headers)
        assert found == status and answer["error"]["message"]
    with pytest.raises(openai.BadRequestError, match="context holds 1,000") as caught:
        served.chat("e", tiny.turn("user", "é" * 999), stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert not served.speaker.requests and counts(served.buffer) == {}
    assert served.send(CHAT, b"\xef\xbb\xbf" + whole.replace('"HERE"', "[" * 63 + "]" * 63).encode())[0] == 200


def test_a_body_that_never_comes_gives_up_its_place(serve, monkeypatch):
    monkeypatch.setattr("burnish.experience.refusals.CLIENT_SECONDS", 0.05)
    served = serve(max_concurrent_requests=1)
    assert served.send(CHAT, b"{", Content_Length="9")[0] == 408
    assert served.send(CHAT, BODY)[0] == 200


def test_a_web_page_cannot_drive_it(serve):
    served = serve()
    assert served.url.startswith("http://127.0.0.1:")
    for status, headers in [
        (403, {"Origin": "https://site.example"}),
        (403, {"Origin": "null"}),
        (403, {"Host": "site.example:8000"}),
        (403, {"Host": "localhost.site.example"}),
        (415, {"Content_Type": "text/plain"}),
        (200, {"Host": "[::1]:8000"}),
        (200, {"Host": "localhost:8000"}),
    ]:
        assert served.send(CHAT, BODY, **headers)[0] == status


def test_a_token_is_needed_off_loopback_and_always_checked(serve, monkeypatch):
    for host in ("0.0.0.0", "", "::", "site.example"):
        with pytest.raises(ValueError, match="Set BURNISH_API_KEY"):
            check_gateway(GatewayOptions(host=host))
    with pytest.raises(ValueError, match="max_episode_calls"):
        check_gateway(replace(GatewayOptions(), max_episode_calls=0))
    monkeypatch.setenv("BURNISH_API_KEY", "sesame\n")
    check_gateway(GatewayOptions(host="0.0.0.0"))
    served = serve()
    with pytest.raises(openai.AuthenticationError):
        served.chat()
    for given in (b"", b"Bearer ", b"Bearer \xff", b"Basic sesame"):
        assert served.send("/episodes", Authorization=given)[0] == 401
    assert served.client().with_options(api_key="sesame").models.list().data


def test_a_request_far_past_the_context_is_refused_before_it_is_tokenized(serve, monkeypatch):
    served, lengths, tokenize = serve(), [], PassageTokenizer._encode

    def record_lengths(self, texts):
        lengths.extend(map(len, texts := list(texts)))
        return tokenize(self, texts)

    monkeypatch.setattr(PassageTokenizer, "_encode", record_lengths)
    text = "the cat " * 500_000
    tools = [{"type": "function", "function": {"name": "add", "description": text}}]
    for body in ({"messages": tiny.turn("user", text)}, {"tools": tools}):
        status, response = served.send(CHAT, BODY | body)
        assert (status, response["error"]["code"]) == (400, "context_length_exceeded")
    assert sum(lengths) < 100_000
