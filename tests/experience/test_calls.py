"""An episode's calls: making them, storing them, and turning them into sequences."""

import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.generation.protocol import Completion, Request
from burnish.rollout.calls import Call, decode_calls, encode_call, encode_calls, episode_of
from burnish.rollout.model import ContextFull, Model
from burnish.rollout.service import GeneratorFailed
from burnish.rollout.transcript import Transcript
from tests import tiny
from tests.experience.servers import TOKENIZER, Speaker, policy_of, spelled

ASKED = tiny.turn("user", "hello")
_TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=3)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(-3, 0), _TOKENS, _TOKENS), min_size=1, max_size=8))
def test_each_sampled_token_is_scored_once_after_the_tokens_that_it_followed(plan):
    calls = []
    for version, (parent, cut, added, said) in enumerate(plan):
        start = calls[parent].ids[: cut or None].tolist() if parent < len(calls) else []
        logps = np.arange(len(said), dtype=np.float32) + 10 * version
        calls.append(Call(np.array(start + added), Completion(np.array(said), "stop_id", logps), version))
    stored = decode_calls(encode_calls(calls) + encode_call(calls[0]))
    assert [(each.ids.tolist(), each.version) for each in stored] == [
        (each.ids.tolist(), each.version) for each in calls
    ]
    expected = [
        (float(logp), call.ids[: len(call.prompt) + at + 1].tolist())
        for call in calls
        for at, logp in enumerate(call.completion.logps)
    ]
    scored = [
        (float(logp), each.ids[: len(each.prompt_ids) + at + 1].tolist())
        for each in episode_of(stored).sequences
        for at, logp in zip(np.flatnonzero(each.sampled), each.logps, strict=True)
    ]
    assert sorted(scored) == expected


def test_a_long_conversation_is_stored_and_remembered_once():
    calls, ids, transcript = [], np.arange(100), Transcript()
    for _ in range(50):
        calls.append(Call(ids, Completion(np.arange(10), "length", None), 0))
        transcript, ids = transcript.plus("x" * len(calls[-1].ids), calls[-1]), np.append(calls[-1].ids, np.arange(10))
    assert len(encode_calls(calls)) == 50 * 36 + 1090 * 4 + 500 * 8
    assert transcript.last_calls == calls[-1:] and len(transcript.known_start("x" * 135 + "y")[1]) == 130
    assert episode_of(decode_calls(encode_calls(calls))).truncated


def test_a_later_call_keeps_the_tokens_that_were_sampled():
    async def talk(model):
        first = [*ASKED, await model.chat(ASKED)]
        for question in ("yes", "no"):
            await model.chat(first + tiny.turn("user", question))
        assert await model.complete("the", stop=" wor") == "hello"
        with pytest.raises(ContextFull, match="context holds 1,000"):
            await model.complete("é" * 100_001)

    with policy_of(Speaker(lambda _: spelled("hello world"))) as policy:
        asyncio.run(talk(model := Model(policy)))
    first, *later, _ = (turn.call for turn in model.turns)
    assert first.ids.tolist() != TOKENIZER.encode(TOKENIZER.decode(first.ids))
    assert all(each.prompt[: len(first.ids)].tolist() == first.ids.tolist() for each in later)


def test_a_template_that_takes_arguments_as_text():
    template = tiny.TEMPLATE.replace(
        "{{ call.function | tojson }}",
        """{{ '<call>' + call.function.name + '<with>' + call.function.arguments + '</call>' }}""",
    )
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]

    async def talk(model):
        reply = await model.chat(ASKED, tools)
        assert reply["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
        await model.chat([*ASKED, reply, *tiny.turn("tool", "1")], tools)

    with policy_of(Speaker(lambda _: spelled('<call>add<with>{"a": 1}</call>')), tiny.tokenizer(template)) as policy:
        asyncio.run(talk(model := Model(policy)))
    assert not episode_of(turn.call for turn in model.turns).branches


def test_each_completion_comes_from_one_version():
    said, request = ["a"], lambda: Request(np.arange(4, 9), 9)

    async def run(service):
        jobs = service.generate(request()), service.update(lambda: said.append("b"), 4), service.generate(request())
        before, _, after = await asyncio.gather(*jobs)
        return [(TOKENIZER.decode(each.completion.ids[:-1]), each.version) for each in (before, after)]

    with policy_of(Speaker(lambda _: spelled(said[-1]))) as policy:
        assert asyncio.run(run(policy.service)) == [("a", 3), ("b", 4)]


@pytest.mark.parametrize("breaks", ["load", "add", "close"])
def test_a_broken_or_closed_generator_leaves_nobody_waiting(breaks):
    speaker = Speaker(lambda _: spelled("a"))
    if breaks == "add":
        speaker.add = lambda request: 1 / 0

    async def run(service):
        first = {
            "load": lambda: service.update(lambda: 1 / 0, 4),
            "add": lambda: asyncio.sleep(0),
            "close": service.close,
        }
        jobs = asyncio.gather(first[breaks](), service.generate(Request(np.arange(4, 9), 9)), return_exceptions=True)
        return (await asyncio.wait_for(jobs, 30))[1]

    with policy_of(speaker) as policy:
        assert isinstance(asyncio.run(run(policy.service)), GeneratorFailed) and policy.service.version == 3
