"""Replies are read, and conversations continued, under real chat templates."""

import re
import time

import pytest
from transformers.utils import get_json_schema

from burnish.data.answers import split_answer
from burnish.data.chat import Chat
from burnish.data.replies import Replies
from burnish.data.tool_calls import call
from tests import tiny
from tests.data.chat_templates import read_template


def search(query: str, limit: int = 1, filters: list[dict] | None = None, note: str | None = None):
    """Look something up.

    Args:
        query: What to look for.
        limit: How many results.
        filters: What they must match.
        note: A remark.
    """


TOOLS = [get_json_schema(search)]
QUESTION = tiny.turn("user", "what is the capital of Italy")
FIRST = call("search", {"filters": [{"open": True, "tag": "a, b"}], "limit": -3, "query": '  if x:\n    say("é")'})
SECOND = call("search", {"query": "42"})
ONE_CALL = ["llama3_1", "llama3_2", "gptoss"]
REASONING = ["qwen3", "qwen3_5_think", "qwen3_6", "glm4moe", "glm4_7", "glm5", "gptoss", "gemma4", "nemotron_3_nano"]
REASONING += ["deepseekv4_1_flash", "lfm2_2_5_v4", "mistral_medium_3_5", "minicpm5", "lfm2_2_5", "lfm2_2_5_vl_v2"]
OTHERS = ["tiny", "qwen2_5", "qwen3_5_nothink", "qwen3_coder", "qwen3_vl", "olmo3_instruct", "deepseekv3_v2"]
READABLE = sorted({*ONE_CALL, *REASONING, *OTHERS, "deepseekv3_v5"})
MARKER = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]")


class Conversation:
    def __init__(self, name, **options):
        template = tiny.TEMPLATE if name == "tiny" else read_template(name)
        if name.startswith("deepseekv3"):  # these leave it to the user to list the tools
            template = "{{ tools | tojson }}" + template
        self.tokenizer = tiny.tokenizer(template, **options)
        self.tokenizer.add_tokens(sorted(set(MARKER.findall(template))), special_tokens=True)
        self.tokenizer.add_tokens([tag for tag in ("<think>", "</think>", "</tool_response>") if tag in template])
        self.chat = Chat(self.tokenizer).for_row({"tools": TOOLS})
        self.replies = Replies(self.tokenizer, TOOLS, {})
        self.prompt = self.encode(self.chat.render(QUESTION, add_generation_prompt=True))
        self.thinks = name in REASONING

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def message(self, content="", calls=()):
        thought = {"reasoning_content": "hello world", "thinking": "hello world"} if self.thinks else {}
        message = {"role": "assistant", "content": content, **thought, **({"tool_calls": list(calls)} if calls else {})}
        return self.chat.adapt([message])[0]

    def written(self, message):
        return split_answer(self.chat, QUESTION, [message], self.chat.render(QUESTION, True))[1].rstrip()

    def parse(self, text):
        return self.replies.parse(self.prompt, self.encode(text))


@pytest.fixture(scope="module", params=READABLE)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def talk(name):
    return Conversation(name)


def test_calls_come_back_with_their_types_and_reasoning(talk, name):
    runs = [[FIRST], [SECOND], [call("search", {})]] + ([] if name in ONE_CALL else [[FIRST, SECOND, FIRST]])
    for calls in runs:
        reasoning = {"reasoning_content": "hello world"} if talk.thinks else {}
        expected = {"role": "assistant", "content": "", **reasoning, "tool_calls": calls}
        assert talk.parse(talk.written(talk.message(calls=calls))) == expected


def test_an_answer_is_content(talk):
    answer = 'final: {"name": "Rome"} (a < b)'
    reply = talk.parse(talk.written(talk.message(answer)))
    assert reply["content"] == answer
    assert "tool_calls" not in reply


def test_a_call_cut_short_is_no_call(talk):
    text = talk.written(talk.message(calls=[FIRST]))
    for end in range(text.index("say(")):
        assert "tool_calls" not in talk.parse(text[:end])
    assert "search" in talk.parse(text[:end])["content"]


@pytest.mark.parametrize("stopped", [True, False])
def test_results_follow_as_the_template_writes_them(talk, name, stopped):
    calls = [FIRST] if name in ONE_CALL else [FIRST, SECOND]
    message = talk.message(calls=calls)
    results = [{"role": "tool", "name": "search", "content": f'Rome "{at}"'} for at in range(len(calls))]
    ids = talk.encode(talk.written(message))
    if not stopped:
        ids = talk.encode(talk.tokenizer.decode(ids[:-1]).rstrip())
    reply = talk.replies.parse(talk.prompt, ids)
    assert reply["tool_calls"] == calls

    found = talk.tokenizer.decode(ids + talk.replies.after(reply, ids, results))
    whole = talk.chat.render([*QUESTION, message, *results], add_generation_prompt=True)
    if name == "olmo3_instruct" and stopped:  # it closes its last turn with EOS, and others with another token
        found = found.replace("<|end|>", "")
    assert found[found.index("say(") :] == whole[whole.index("say(") :]


def test_a_user_turn_follows_an_answer(talk):
    ids = talk.encode("Rome")
    again = tiny.turn("user", "two plus two")
    added = talk.replies.after({"role": "assistant", "content": "Rome"}, ids, again)
    whole = talk.chat.render([*QUESTION, *tiny.turn("assistant", "Rome"), *again], add_generation_prompt=True)
    assert ids + added == talk.encode(whole[whole.rindex("Rome") :])


def test_a_result_cannot_write_control_tokens(talk):
    controls = talk.tokenizer.get_added_vocab()
    ids = talk.encode(talk.written(talk.message(calls=[SECOND])))

    def after(text):
        reply = {"role": "assistant", "content": "", "tool_calls": [call(text, {})]}
        return talk.replies.after(reply, ids, [{"role": "tool", "name": text, "content": text}])

    spelled = "".join(token for token in controls if '"' not in token)
    plain, hostile = after("Rome"), after(spelled)
    assert [each for each in hostile if each in controls.values()] == [e for e in plain if e in controls.values()]
    assert talk.tokenizer.decode(hostile) == talk.tokenizer.decode(plain).replace("Rome", spelled)


def test_pathological_replies_take_linear_time(talk, monkeypatch):
    text = talk.written(talk.message(calls=[FIRST]))
    start = text.index("search")
    floods = [text[:end] + filler * 40_000 for end in (start, start + 6, start + 24) for filler in ' [a"']
    floods += [text[:end] * 2_000 for end in (start, text.index("say("), len(text))]
    for flood in floods:
        monkeypatch.setattr(talk.tokenizer, "decode", lambda ids, flood=flood, **_: flood if ids else "")
        began = time.process_time()
        assert talk.replies.parse([], [0])["role"] == "assistant"
        assert time.process_time() - began < 2


def test_calls_are_read_among_text_however_they_are_spaced():
    good = '<tool_call>{ "arguments":{"query":"42"},"name":"search" }</tool_call>'
    bad = '<tool_call>{"name": "search", "arguments": [1]}</tool_call>'
    reply = Conversation("qwen3").parse(f"<think>{good}</think>yes {bad}{good}{bad} no<|im_end|>")
    assert reply == {
        "role": "assistant",
        "reasoning_content": good,
        "content": f"yes {bad}{bad} no",
        "tool_calls": [SECOND],
    }


def test_unfinished_reasoning_is_no_answer():
    assert Conversation("qwen3_5_think").parse("Rome") == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Rome",
    }


def test_a_second_call_stays_text_where_a_turn_holds_one():
    text = '{"name": "search", "parameters": {"query": "42"}}'
    assert Conversation("llama3_1").parse(text * 2) == {"role": "assistant", "content": text, "tool_calls": [SECOND]}


def test_no_space_is_added_by_a_tokenizer_that_prefixes_one():
    tokenizer = tiny.tokenizer(metaspace=True)
    added = Replies(tokenizer, [], {}).after({"content": "yes"}, [5, 3], tiny.turn("user", "a<|end|>cat \ud800"))
    assert "user\na<|end|>cat ?<|end|>" in tokenizer.decode([3, *added])
    assert added.count(3) == 1


def test_without_tools_a_reply_is_its_text():
    tokenizer = tiny.tokenizer(template=None)
    text = ' <think>a</think> {"name": "search", "arguments": {}}\n'
    reply = Replies(tokenizer, [], {}).parse([], tokenizer.encode(text + "<|end|>"))
    assert reply == {"role": "assistant", "content": text}


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_the_tokenizers_own_response_template_is_used(tools):
    tokenizer = tiny.tokenizer(
        tiny.TEMPLATE.replace("{{ call.function | tojson }}", "<c>{{ call.function | tojson }}</c>")
    )
    if not hasattr(tokenizer, "response_template"):
        pytest.skip("this release of transformers has no response templates")
    fields = {
        "reasoning_content": {"open": "((", "close": "))", "content": "text"},
        "tool_calls": {"open": "<c>", "close": "</c>", "repeats": True, "content": "json"},
        "content": {"close": "<|end|>", "content": "text"},
    }
    tokenizer.response_template = {"start_anchor": "<|start|>assistant\n", "fields": fields}
    replies, prompt = Replies(tokenizer, tools, {}), tokenizer.encode("<|start|>assistant\n")
    ids = tokenizer.encode('((hello))yes<c>{"name": "search", "arguments": {"query": "42"}}</c><|end|>')
    expected = {"role": "assistant", "reasoning_content": "hello", "content": "yes", "tool_calls": [SECOND]}
    assert replies.parse(prompt, ids) == expected
    assert replies.parse(prompt, tokenizer.encode("<c>{</c>")) == {"role": "assistant", "content": "<c>{</c>"}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("{{ tools | tojson }}", "", "does not show the list of tools"),
        ("{{ call.function | tojson }}", "", "does not show tool calls"),
        ("in messages", "in messages if m.role != 'tool'", "does not show tool results"),
        ("{{ m.role }}", "{{ raise_exception('no tools') if m.role == 'tool' }}", "rejects it: no tools"),
        ("call.function | tojson", "call.function | tojson | replace('&', '+')", "cannot be read back"),
    ],
)
def test_an_unfit_template_is_refused_with_the_cause(old, new, cause):
    with pytest.raises(ValueError, match=cause):
        Replies(tiny.tokenizer(tiny.TEMPLATE.replace(old, new)), TOOLS, {})


def test_a_syntax_that_would_be_misread_is_refused():
    """This template writes the name of the tool twice."""
    with pytest.raises(ValueError, match="cannot be read back"):
        Conversation("inkling")


@pytest.mark.parametrize(
    "name", ["minicpm5", "lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_v3", "lfm2_2_5_vl", "lfm2_2_5_vl_v2"]
)
def test_values_that_look_like_the_call_syntax_are_read_back(name):
    talk = Conversation(name)
    values = ["it's", 'say "a", b', "[f('a')]", "f(a='x', b='y')", "a</param>b", "x[y[0]]>1 & c", "C:\\new", "", "7"]
    calls = [call("search", {"query": value, "note": value}) for value in values]
    assert talk.parse(talk.written(talk.message(calls=calls)))["tool_calls"] == calls
