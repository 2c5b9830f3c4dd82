"""The endpoint, on a real server and through OpenAI's own client."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import pytest
import torch

from burnish.experience.answering import Growth
from burnish.experience.buffer import Group, Record, Rules
from burnish.experience.queue import QueueBuffer
from burnish.rollout.calls import decode_calls, episode_of
from tests import tiny
from tests.experience.groups import counts
from tests.experience.servers import ASKED, BODY, CHAT, TOKENIZER, TOOLS, Speaker, policy_of, spelled


@pytest.fixture(scope="module")
def real_policy():
    with policy_of(max_tokens=24, temperature=0.7, banned_ids=(0, 1, 2)) as policy:
        yield policy


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_reply_and_its_limits(serve):
    served = serve(served_model_name="tutor")
    assert (
        [each.id for each in served.client("e").models.list()]
        == ["tutor"]
        == [served.client().models.retrieve("a/b").id]
    )
    parts = [{"role": "developer", "content": [{"type": "text", "text": text} for text in ("be ", "brief")]}, *ASKED]
    reply = served.chat(messages=parts, user="me", presence_penalty=0, logprobs=None)
    prompt = TOKENIZER.apply_chat_template(tiny.turn("system", "be brief") + ASKED, add_generation_prompt=True)[
        "input_ids"
    ]
    assert served.speaker.requests[0].prompt.tolist() == prompt
    assert (reply.model, reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "tutor",
        "hello world",
        "stop",
    )
    assert reply.usage.to_dict() == {
        "prompt_tokens": len(prompt),
        "completion_tokens": 12,
        "total_tokens": len(prompt) + 12,
    }
    for name in ("max_tokens", "max_completion_tokens"):
        (choice,) = served.chat(**{name: 4}).choices
        assert (choice.message.content, choice.finish_reason) == ("hell", "length")
    assert counts(served.buffer) == {} and served.send("/health") == (200, {"status": "ok", "version": 3})


def test_sampling_is_the_callers_only_outside_an_episode(serve, real_policy):
    served = serve(real_policy)

    def texts(episode=None, **options):
        return [each.message.content for each in served.chat(episode, n=3, **options).choices]

    assert texts(seed=-1) == texts(seed=-1) != texts(seed=2) and len(set(texts(seed=2))) == 3
    assert (
        len({*texts(temperature=0), *texts(temperature=1e-42), *texts(top_p=0), *texts(extra_body={"top_k": 1})}) == 1
    )
    assert len({*texts("a", temperature=0, seed=1), *texts("b", temperature=0, seed=1)}) == 6
    assert len(served.calls("a")) == 3


def test_a_stream_adds_up_to_the_whole_reply(serve, real_policy):
    served = serve(real_policy)
    whole = served.chat(n=4, seed=0, temperature=1.5)
    stop = whole.choices[0].message.content[9:11]
    for options in ({}, {"stop": stop}):
        options |= {"n": 4, "seed": 0, "temperature": 1.5}
        expected = served.chat(**options)
        *chunks, last = served.chat(stream=True, stream_options={"include_usage": True}, **options)
        for choice in expected.choices:
            own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
            assert "".join(each.delta.content or "" for each in own) == choice.message.content
            assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
        assert last.usage == expected.usage and not last.choices
    assert expected.choices[0].message.content == whole.choices[0].message.content.partition(stop)[0]


@pytest.mark.parametrize("metaspace", [False, True])
def test_text_is_shown_once_it_is_certain(metaspace):
    tokenizer, text = tiny.tokenizer(metaspace=metaspace), "the cat" + " sat" * metaspace + " é😀" * (not metaspace)
    growth, shown = Growth(tokenizer, ["cat sat on", " dog!"]), []
    for token in tokenizer.encode(f"{text} a dog! hello"):
        growth.ids.append(token)
        shown.append(growth.advance())
    assert "".join(shown) == f"{text} a" and shown[0]


def test_text_streams_before_the_call_is_stored_and_its_end_after(serve):
    served = serve()
    served.speaker.may_end.clear()
    stream, text = served.chat("e", stream=True), ""
    while text != "hello world":
        text += next(stream).choices[0].delta.content
    assert served.calls("e") == []
    served.speaker.may_end.set()
    next(chunk for chunk in stream if chunk.choices[0].finish_reason)
    assert len(served.calls("e")) == 1
    stream.close()


@pytest.mark.parametrize("streams", [False, True])
def test_tool_calls_go_both_ways(serve, streams):
    calls = '{"name": "add", "arguments": {"a": 2, "b": "é"}}{"name": "add", "arguments": {}}'
    served = serve(lambda prompt: "four" if "<|start|>tool\n" in prompt else calls)

    def chat(messages):
        if not streams:
            return served.chat("e", messages, tools=TOOLS).choices[0]
        with served.client("e").chat.completions.stream(model="m", messages=messages, tools=TOOLS) as stream:
            return stream.get_final_completion().choices[0]

    asked = chat(ASKED)
    first, second = asked.message.tool_calls
    assert asked.finish_reason == "tool_calls" and not asked.message.content and first.id != second.id
    assert (first.function.name, json.loads(first.function.arguments)) == ("add", {"a": 2, "b": "é"})
    results = [{"role": "tool", "tool_call_id": each.id, "content": "4"} for each in (first, second)]
    assert chat([*ASKED, asked.message.model_dump(), *results]).message.content == "four"
    episode = episode_of(served.calls("e"))
    assert not episode.branches and episode.sample().targets.tolist() == spelled(calls) + spelled("four")
    assert len(served.chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert served.chat(tools=TOOLS, tool_choice="none").choices[0].message.content == calls


@pytest.mark.parametrize("value", ["NaN", '"\\ud800"', "[" * 70 + "]" * 70], ids=["nan", "surrogate", "deep"])
def test_a_call_that_could_not_be_sent_back_is_text(serve, value):
    said = '{"name": "add", "arguments": {"a": VALUE}}'.replace("VALUE", value)
    message = serve(said).chat(tools=TOOLS).choices[0].message
    assert (message.content, message.tool_calls) == (said, None)


def test_an_episode_with_a_branch_and_a_restart_trains_on_exactly_what_was_sampled(serve, real_policy, monkeypatch):
    sampled, generate = [], real_policy.service.generate

    async def watched(request):
        sampled.append(await generate(request))
        return sampled[-1]

    monkeypatch.setattr(real_policy.service, "generate", watched)
    served = serve(real_policy)

    def go_on(messages, text):
        messages = messages + tiny.turn("user", text)
        return [
            *messages,
            served.chat("run/7", messages, temperature=0, top_p=0.1, seed=0).choices[0].message.to_dict(),
        ]

    first = go_on([], "hello")
    second = go_on(first, "yes")
    served = serve(real_policy, served.buffer)  # a gateway that has seen none of this
    go_on(first, "no")
    last = go_on(second, "the cat")
    assert served.send("/episodes")[1]["data"] == [
        {"id": "run/7", "version": 3, "info": {"prompt": last[:-1], "completion": last[-1:]}}
    ]
    assert served.send("/episodes/run%2F7/reward", {"reward": 1})[0] == 200
    ((record,),) = (each.episodes for each in served.buffer.take(0, 1))
    branch, trunk = episode_of(decode_calls(record.data)).sequences
    assert TOKENIZER.encode(TOKENIZER.decode(trunk.ids)) != trunk.ids.tolist()
    assert branch.prompt_ids[: len(sampled[0].ids)].tolist() == sampled[0].ids.tolist()
    model = tiny.model()
    model.lm_head.weight.data /= 0.7
    for sequence, turns in ((branch, [2]), (trunk, [0, 1, 3])):
        assert (
            sequence.sample().targets.tolist() == np.concatenate([sampled[at].completion.ids for at in turns]).tolist()
        )
        with torch.no_grad():
            np.testing.assert_allclose(sequence.logps, tiny.plain_logps(model, sequence.sample()), atol=1e-4)


def test_concurrent_calls_of_an_episode_up_to_its_limit(serve):
    served = serve(max_episode_calls=6)
    served.speaker.may_end.clear()
    with ThreadPoolExecutor(8) as threads:
        bodies = [BODY | {"messages": tiny.turn("user", f"hello {at}")} for at in range(8)]
        jobs = [threads.submit(served.send, CHAT, body, X_Episode_Id="e") for body in bodies]
        until(lambda: sum(job.done() for job in jobs) == 2 and len(served.speaker.requests) == 6)
        served.speaker.may_end.set()
    assert sorted(job.result()[0] for job in jobs) == [200] * 6 + [400] * 2
    stored = [each.prompt.tolist() for each in served.calls("e")]
    assert sorted(stored) == sorted(each.prompt.tolist() for each in served.speaker.requests)
    with pytest.raises(openai.BadRequestError, match="at most 6 replies"):
        serve(buffer=served.buffer, max_episode_calls=6).chat("e")


@pytest.mark.parametrize("streams", [False, True])
def test_a_call_whose_client_left_holds_its_place_and_is_not_recorded(serve, streams):
    served = serve(max_concurrent_requests=1, max_episode_calls=1)
    served.speaker.may_end.clear()
    with closing(served.start(CHAT, BODY | {"stream": streams}, X_Episode_Id="e")):
        until(lambda: served.speaker.requests)
    with pytest.raises(openai.RateLimitError):
        served.chat("e")
    assert served.send("/episodes")[0] == 200
    served.speaker.may_end.set()
    until(lambda: served.send(CHAT, BODY, X_Episode_Id="e")[0] == 200)
    assert len(served.calls("e")) == 1 and len(served.speaker.requests) == 2


def test_idle_episodes_are_forgotten_and_recalled(serve, monkeypatch):
    monkeypatch.setattr("burnish.experience.recorder._EPISODE_BYTES", 400_000)
    served, recalled = serve(max_episode_cache_mb=1), []
    recall = served.buffer.recall
    monkeypatch.setattr(served.buffer, "recall", lambda name: recalled.append(name) or recall(name))
    for name in "abc":
        served.chat(name)
    for name in "ca":
        served.chat(name, ASKED + tiny.turn("assistant", "hello world") + ASKED)
    assert recalled == list("abca")
    assert len(recall("a")) == len(recall("c"))
    assert episode_of(served.calls("a")).ids.tolist() == episode_of(served.calls("c")).ids.tolist()


def test_what_is_shown_of_a_long_episode_is_bounded(serve):
    with policy_of(Speaker(lambda _: spelled("no"))) as policy:
        policy.context_length = math.inf
        served = serve(policy)
        served.chat(
            "e", [*ASKED, *tiny.turn("assistant", "yes " * 3000), *tiny.turn("user", "the cat " * 99) * 60, *ASKED]
        )
    (record,) = served.buffer.awaiting(9)
    first, long, gap, *_, last = record.info["prompt"]
    assert len(json.dumps(record.info)) < 17_000 and [first] == [last] == ASKED
    assert "[8,000 characters left out]" in long["content"] and "messages left out" in gap["content"]
    assert served.send("/health")[0] == served.send(CHAT, BODY)[0] == 503


def test_rewards(serve, closes):
    served = serve(buffer=closes(QueueBuffer(Rules(2, capacity=3))))
    served.buffer.put([Group("task", [Record("task {0}", b"", 1, None, {"metrics": {"x": math.nan}})])])
    for name in "abcd":
        served.chat(name)
    with pytest.raises(openai.RateLimitError, match="buffer is full"):
        served.chat("e")
    assert served.send("/episodes?limit=1")[1]["data"] == [
        {"id": "task {0}", "version": 1, "info": {"metrics": {"x": None}}}
    ]
    for name, body, status in [
        ("task%20%7B0%7D", {"reward": 0.5}, 200),
        ("a", {"reward": 1, "group": "7"}, 200),
        ("a", {"reward": 1.0, "group": "7"}, 200),
        ("a", {"reward": 0}, 409),
        ("b", {"reward": -2}, 200),
        ("c", {"reward": 3, "group": 7}, 200),
        ("e", {"reward": 1}, 404),
        *(("d", {"reward": bad}, 400) for bad in (None, True, "1", math.nan, math.inf, 10**400)),
        *(("d", {"reward": 1} | bad, 400) for bad in ({"group": []}, {"group": "x" * 257}, {"label": "x"})),
    ]:
        assert served.send(f"/episodes/{name}/reward", body)[0] == status, body
    assert [[each.reward for each in group.episodes] for group in served.buffer.take(0, 2)] == [[0.5], [1, 3]]
    with pytest.raises(openai.ConflictError, match="already has the reward"):
        served.chat("a")
    assert len(served.speaker.requests) == 4


def test_a_reply_that_cannot_be_stored_is_an_error(serve, monkeypatch):
    served = serve()
    served.chat("e")
    served.speaker.may_end.clear()
    next(stream := served.chat("e", stream=True))
    served.buffer.reward("e", 1)
    served.speaker.may_end.set()
    with pytest.raises(openai.APIError, match="already has the reward"):
        list(stream)

    def away(*_):
        raise ConnectionError("Could not reach the buffer.")

    monkeypatch.setattr(served.buffer, "append", away)
    with pytest.raises(openai.InternalServerError, match="Could not reach"):
        served.chat("f")
