"""The helpers for chat templates, on real templates and against TRL's."""

import pickle
import subprocess
import sys

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import burnish
from tests import tiny
from tests.data.chat_templates import read_template
from tests.data.test_replies import FIRST, MARKER, QUESTION, SECOND, TOOLS, Conversation
from tests.releases import OLD, release

trl = pytest.importorskip("trl")

THOUGHTFUL = {"role": "assistant", "content": "Rome", "reasoning_content": "hello world"}
CONVERSATION = [
    *tiny.turn("system", "the cat sat"),
    *QUESTION,
    THOUGHTFUL,
    *tiny.turn("user", "two plus two"),
    THOUGHTFUL | {"content": "", "tool_calls": [SECOND]},
    {"role": "tool", "name": "search", "content": "a dog"},
    THOUGHTFUL | {"content": "four"},
    *tiny.turn("user", "yes"),
]


def tokenizer_with(name):
    template = read_template(name)
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    tokenizer.add_tokens(sorted({*MARKER.findall(template), "<end_of_turn>"}), special_tokens=True)
    return tokenizer


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3", "llama3_1", "gemma3", "phi3", "gptoss", "deepseekv3"])
def test_supports_tool_calling_agrees_with_trl(name):
    tokenizer = tokenizer_with(name)
    assert burnish.supports_tool_calling(tokenizer) == trl.supports_tool_calling(tokenizer)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4moe", "llama3_1"])
def test_a_tokenizer_learns_to_parse_what_its_template_writes(name):
    talk = Conversation(name)
    tokenizer = pickle.loads(pickle.dumps(burnish.add_response_schema(talk.tokenizer)))
    texts = [talk.written(talk.message(calls=[FIRST])), talk.written(talk.message("Rome"))]
    called, answered = tokenizer.parse_response(texts, prefix=talk.prompt, tools=TOOLS)
    assert called["tool_calls"] == [FIRST] and answered["content"] == "Rome"
    assert answered.get("reasoning_content") == ("hello world" if talk.thinks else None)
    assert tokenizer.parse_response(talk.encode(texts[0]), prefix=talk.prompt) == called


def marked(tokenizer, template, messages, **options):
    options |= {"chat_template": template, "return_assistant_tokens_mask": True, **tokenizer.special_tokens_map}
    (text,), (spans,) = render_jinja_template([messages], **options)
    return text, [text[start:end] for start, end in spans]


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "qwen3_6", "llama3", "gemma3", "phi3", "olmo3_instruct"])
def test_the_training_template_writes_and_marks_what_trls_does(name):
    tokenizer = tokenizer_with(name)
    ours, theirs = (each.get_training_chat_template(tokenizer) for each in (burnish, trl))
    has_tools = burnish.supports_tool_calling(tokenizer)
    messages = CONVERSATION if has_tools else CONVERSATION[:4] + CONVERSATION[6:]
    options = {"tools": TOOLS if has_tools else None, "add_generation_prompt": True}
    (text, turns), (expected, expected_turns) = (marked(tokenizer, t, messages, **options) for t in (ours, theirs))
    assert text == expected
    # Some of TRL's also mark the end of the generation prompt, which is not the model's to write.
    for turn, expected_turn in zip(turns, expected_turns, strict=True):
        assert expected_turn in (turn, f"\n{turn}", f"<think>\n{turn}")
    tokenizer.chat_template = ours
    assert burnish.get_training_chat_template(tokenizer) is None


def test_a_template_that_nobody_knows():
    tokenizer = tiny.tokenizer(tiny.FORGETFUL_TEMPLATE)
    messages = [*QUESTION, *tiny.turn("assistant", "<think>hello</think>Rome")] * 2
    text, turns = marked(tokenizer, burnish.get_training_chat_template(tokenizer), messages)
    assert text == tiny.tokenizer().apply_chat_template(messages, tokenize=False)
    assert turns == ["<think>hello</think>Rome<|end|>\n"] * 2
    assert burnish.get_training_chat_template(tiny.tokenizer(tiny.MARKED_TEMPLATE)) is None

    only_last = tiny.tokenizer("{{ messages[-1].content }}")
    with pytest.raises(ValueError, match="No training template can be made"):
        burnish.get_training_chat_template(only_last)
    with pytest.raises(ValueError, match="does not show tool calls"):
        burnish.add_response_schema(only_last)
    assert not burnish.supports_tool_calling(tiny.tokenizer(None))


def test_messages_for_vllm():
    messages = [{"role": "user", "content": [{"type": "image", "image": "pixels"}, {"type": "text", "text": "a"}]}]
    messages += tiny.turn("assistant", "b")
    assert burnish.prepare_multimodal_messages_vllm(messages) == release(OLD).prepare_multimodal_messages_vllm(messages)
    assert messages[0]["content"][0]["type"] == "image"


def test_init_zero_verbose_leaves_only_errors():
    script = "import burnish, logging, sys, warnings; burnish.init_zero_verbose(); assert 'torch' not in sys.modules\n"
    script += "warnings.warn('a'); logging.warning('b'); logging.error('c')"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr == "c\n"
