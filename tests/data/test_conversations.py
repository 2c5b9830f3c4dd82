"""Worked values for conversations: reasoning, tool calls, weights, system messages, parts and escaping."""

import base64
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.data import turns
from burnish.data.chat import Chat, get_turn_stop_ids
from burnish.data.control_tokens import ASCII_TOKEN_BREAK, PLACEHOLDER, SPAN_DELIMITER, TOKEN_BREAK
from burnish.data.feedback import RewardEncoder, UnpairedEncoder
from burnish.data.preference import PreferenceEncoder
from burnish.data.prompts import PromptEncoder
from burnish.data.renderer import TemplateRenderer
from burnish.data.rows import DataError, standardise
from burnish.data.supervised import SupervisedEncoder
from burnish.data.tokens import PassageTokenizer
from tests import tiny
from tests.data.chat_templates import create_tokenizer
from tests.data.test_encoding import TALK, encode, marked, pair_texts, samples
from tests.tiny import turn

QUESTION = turn("user", "two plus two")
SCHEMA = {
    "type": "function",
    "function": {"name": "volume", "description": "Set it.", "parameters": {"properties": {}}},
}
R1_END = "<\uff5cend▁of▁sentence\uff5c>"


def create_call(arguments, **fields):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "volume", "arguments": arguments}}], **fields}


def get_answer_text(name, answer, **columns):
    """The end of the sequence from the question on, with the trained part in brackets."""
    (text,) = marked({"prompt": QUESTION, "completion": [answer], **columns}, create_tokenizer(name))
    return text.partition("two plus two")[2]


def get_prompt_text(row, tokenizer, **options):
    return tokenizer.decode(PromptEncoder(processing_class=tokenizer, **options).encode(row)[1])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("nemotron_3_nano", "four", "assistant\n<think>\n[</think>four<|im_end|>\n]"),
        ("olmo3_think", "four", "assistant\n<think>[</think>four<|eos|>]"),
        ("glm4_7", "four", "<|assistant|><think>[</think>four<|user|>]"),
        ("glm4moe", "four", "<|assistant|>[\n<think></think>\nfour<|user|>]"),
        ("deepseek_r1_distill", "four", f"<think>\n[</think>four{R1_END}]"),
        ("deepseek_r1_distill", "<think>add both</think>four", f"<think>\n[add both</think>four{R1_END}]"),
        ("deepseek_r1_distill", "add both\n</think>\n\nfour", f"<think>\n[add both\n</think>\n\nfour{R1_END}]"),
        ("deepseekv3_v5", "<think>add both</think>four", f"\uff5c>[<think>add both</think>four{R1_END}]"),
        ("qwen3_5_nothink", "<think>add both</think>four", "\n<think>\n[add both\n</think>\n\nfour<|im_end|>\n]"),
        ("qwen3_8", "<think>add both</think>four", "assistant\n<think>\n[add both\n</think>\n\nfour<|im_end|>\n]"),
        ("llama3_1_v2", "four", "\n\n[four<|eot_id|>]"),
        ("smollm2", "four<|im_end|>", "assistant\n[four<|im_end|>\n]"),
    ],
)
def test_an_answer_has_one_closed_reasoning_block_and_one_stop_token(name, content, expected):
    assert get_answer_text(name, turn("assistant", content)[0]).endswith(expected)


def test_reasoning_in_both_a_field_and_the_content_is_written_once():
    answer = {"role": "assistant", "content": "<think>add</think>\nfour", "reasoning_content": "add"}
    assert get_answer_text("qwen3", answer).endswith("[<think>\nadd\n</think>\n\nfour<|im_end|>\n]")


def test_the_first_turn_of_a_completion_closes_the_block_that_the_prompt_opens():
    completion = [*turn("assistant", "four"), *turn("user", "why"), *turn("assistant", "<think>add</think>yes")]
    (text,) = marked({"prompt": QUESTION, "completion": completion}, create_tokenizer("olmo3_think"))
    assert "assistant\n<think>[</think>four<|im_end|>" in text


def test_qwen3_trains_each_turn_of_a_tool_conversation_once():
    messages = [*QUESTION, create_call({}, reasoning_content="add"), *turn("tool", "4")]
    messages += [*turn("assistant", "<think>done</think>four"), *turn("user", "yes"), *turn("assistant", "no")]
    call = '<tool_call>\n{"name": "volume", "arguments": {}}\n</tool_call><|im_end|>\n'
    result = "<|im_start|>user\n<tool_response>\n4\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    opening = "user\ntwo plus two<|im_end|>\n<|im_start|>assistant\n"
    assert marked({"messages": json.dumps(messages)}, create_tokenizer("qwen3")) == [
        f"<|im_start|>[{opening}<think>\nadd\n</think>\n\n{call}{result}<think>\ndone\n</think>\n\nfour<|im_end|>\n]",
        f"<|im_start|>{opening}{call}{result}four<|im_end|>\n"
        "[<|im_start|>user\nyes<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nno<|im_end|>\n]",
    ]


def test_content_that_gemma4_moves_behind_a_result_is_trained_once():
    messages = [*QUESTION, create_call({"a": 1}, content="hello"), *turn("tool", "4")]
    messages += [{"role": "assistant", "content": "four", "reasoning_content": "add"}]
    first, second = marked({"messages": json.dumps(messages)}, create_tokenizer("gemma4"))
    assert first.endswith("hello<|tool_response>]")
    assert "<tool_response|>]hello[<turn|>" in second


def test_a_template_with_no_stop_token_gets_eos_after_each_turn():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert marked({"messages": TALK}, tiny.tokenizer(template), assistant_only_loss=True) == [
        "user: hello\nassistant:[ yes\n<|end|>]",
        "user: hello\nassistant: yes\nuser: what\nassistant:[ no\n<|end|>]",
    ]
    # As in GPT-2, the text may begin with EOS, which then ends no turn.
    _, second = marked({"messages": TALK}, tiny.tokenizer("{{ eos_token }}" + template))
    assert second == "<|end|>user: hello\nassistant: yes\nuser: [what\nassistant: no\n<|end|>]"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("glm4_7", ["<|user|>", "<|observation|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("inkling", ["<|content_model_end_sampling|>"]),
        ("phi3", ["<|end|>"]),
    ],
)
def test_generation_stops_at_each_token_that_ends_a_trained_turn(name, expected):
    tokenizer = create_tokenizer(name)
    assert tokenizer.convert_ids_to_tokens(get_turn_stop_ids(tokenizer)) == [*expected, "<|eos|>"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2_5", '"arguments": {"level": 3}}'),
        ("qwen3_coder", "<parameter=level>\n3\n</parameter>"),
        ("llama3_1", '"parameters": {"level": 3}}'),
        ("deepseekv3", '```json\n{"level": 3}\n```'),
        ("deepseek_r1_distill", '```json\n{"level": 3}\n```'),
        ("mistral_nemo", '"arguments": {"level": 3}, "id": "call00000"}'),
    ],
)
@pytest.mark.parametrize(
    "message",
    [
        create_call('{"level": 3}'),
        create_call({"level": 3}),
        {"role": "assistant", "function_call": {"name": "volume", "arguments": '{"level":3}'}},
        {"role": "assistant", "tool_calls": '[{"name": "volume", "parameters": {"level": 3}}]'},
    ],
    ids=["json", "dict", "function_call", "flat"],
)
def test_arguments_take_the_form_of_the_template(name, expected, message):
    assert expected in get_answer_text(name, message)


def test_a_json_result_reaches_a_template_that_takes_only_text():
    messages = [*QUESTION, create_call({}), {"role": "tool", "content": [{"type": "city", "name": "Rome"}]}]
    assert '[{"type": "city", "name": "Rome"}]' in get_prompt_text({"prompt": messages}, create_tokenizer("qwen3"))


def test_a_developer_message_is_a_system_message_where_the_template_would_drop_it():
    text = get_prompt_text({"prompt": turn("developer", "be brief") + QUESTION}, create_tokenizer("qwen3"))
    assert text.startswith("<|im_start|>system\nbe brief<|im_end|>")


def with_parts(*parts, role="assistant"):
    return QUESTION + turn(role, list(parts))


@pytest.mark.parametrize(
    ("name", "messages", "cause"),
    [
        ("smollm2", [*QUESTION, create_call({})], r"does not render `tool_calls` of message 1 \(assistant\)"),
        ("llama3_1", [*QUESTION, create_call({}, content="two")], "does not render `content` of message 1"),
        ("gptoss", [*QUESTION, {"role": "assistant", "tool_calls": [{"name": "volume"}] * 2}], "`tool_calls` of"),
        ("qwen2_5", [*QUESTION, {"role": "assistant", "content": "a", "thinking": "two"}], "`reasoning_content` of"),
        ("qwen3", QUESTION + turn("assistant", "a</think>two</think>c"), "the reasoning in `content` of message 1"),
        ("phi3", QUESTION + turn("tool", "two") + turn("assistant", "a"), r"`content` of message 1 \(tool\)"),
        ("qwen3", [*QUESTION, create_call('{"level": ')], r"`arguments` of `messages\[1\].tool_calls\[0\]` is not"),
        ("qwen3", [*QUESTION, create_call("[3]")], "must be a JSON object"),
        ("qwen3", with_parts({"type": "input_audio", "input_audio": {}}), r"content\[0\]` has the type 'input_audio'"),
        ("qwen3", with_parts({"type": "audio", "audio": "a.wav"}, role="tool"), "has the type 'audio'"),
        ("qwen3", with_parts({"type": "text", "body": "four"}), "must have one str under `text`"),
        ("qwen3", [*QUESTION, {"role": "assistant", "content": "a", "audio": {"id": "b"}}], r"\[1\].audio` is not"),
        ("qwen3", [*QUESTION, {"role": "assistant", "content": "a", "weight": 0.5}], r"\[1\].weight` must be 0 or 1"),
        ("qwen3", [{**TALK[0], "weight": 0}, TALK[1]], r"message 0 \(user\) has `weight` 0.*`assistant_only_loss`"),
        ("qwen3", [{**TALK[0], "name": "Ada"}, {**TALK[2], "name": "Bob"}, TALK[1]], "`name` of message 0"),
        ("gptoss", QUESTION + turn("assistant", "<|channel|>final<|message|>a"), "the chat template rejects it"),
    ],
)
def test_a_field_that_cannot_be_trained_is_named(name, messages, cause):
    with pytest.raises(DataError, match=f"train_dataset, row 0: .*{cause}"):
        encode([{"messages": json.dumps(messages)}], create_tokenizer(name))


@settings(max_examples=30)
@given(st.text(st.sampled_from("an\\\"'\n\r\t <&é\u200b\x07😀"), max_size=12))
@pytest.mark.parametrize(
    "expression", ["m.content | tojson(ensure_ascii=True)", "[m.content]", "m.role ~ m.content | trim"]
)
def test_text_that_a_template_only_escapes_is_accepted(expression, text):
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("m.content", expression))
    expected = tokenizer.apply_chat_template(turn("user", text), tokenize=False, add_generation_prompt=True)
    assert get_prompt_text({"prompt": turn("user", text)}, tokenizer) == expected


def test_text_that_a_template_drops_by_its_value_is_named():
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("m.content", "m.content[:10]"))
    with pytest.raises(DataError, match="does not render `content` of message 0"):
        encode([{"messages": QUESTION + TALK[1:2]}], tokenizer)


@pytest.mark.parametrize(
    ("encoder", "row"),
    [
        (PreferenceEncoder, {"prompt": QUESTION, "chosen": TALK[1:2], "rejected": [create_call({"a": 1})]}),
        (RewardEncoder, {"prompt": QUESTION, "chosen": TALK[1:2], "rejected": [create_call({"a": 1})]}),
        (UnpairedEncoder, {"prompt": QUESTION, "completion": [create_call({"a": 1})], "label": True}),
        (PromptEncoder, {"prompt": [*QUESTION, create_call({"a": 1}), *turn("tool", "4")]}),
    ],
)
def test_every_encoder_refuses_calls_that_the_template_ignores(encoder, row):
    with pytest.raises(DataError, match="row 0: the chat template does not render `tool_calls`"):
        encode([row], create_tokenizer("smollm2"), encoder)


def test_tools_that_the_template_ignores_must_be_described_in_a_message():
    tokenizer = create_tokenizer("smollm2")
    with pytest.raises(DataError, match="does not render `tools`"):
        encode([{"messages": TALK, "tools": json.dumps([SCHEMA])}], tokenizer)
    assert encode([{"messages": turn("system", "Call volume.") + TALK, "tools": json.dumps([SCHEMA])}], tokenizer)


def test_a_reward_model_reads_reasoning_that_its_template_drops():
    tokenizer = create_tokenizer("deepseek_r1_distill")
    row = {"prompt": QUESTION, "chosen": "<think>add</think>four", "rejected": "<think>guess</think>four"}
    (encoded,) = encode([row], tokenizer, RewardEncoder)
    assert tokenizer.decode(encoded["rejected_ids"]).endswith(f"<think>\nguess</think>four{R1_END}")


@pytest.mark.parametrize("template", [tiny.TEMPLATE, tiny.MARKED_TEMPLATE])
@pytest.mark.parametrize("field", [{"weight": 0}, {"loss": False}, {"train": False}])
def test_a_turn_of_weight_0_is_not_trained(template, field):
    row, tokenizer = {"messages": [TALK[0], TALK[1] | field, *TALK[2:]]}, tiny.tokenizer(template)
    assert marked(row, tokenizer, assistant_only_loss=True) == [
        "<|start|>user\nhello<|end|>\n<|start|>assistant\nyes<|end|>\n"
        "<|start|>user\nwhat<|end|>\n<|start|>assistant\n[no<|end|>\n]"
    ]
    assert marked(row, tokenizer) == [
        "[<|start|>user\nhello<|end|>\n<|start|>assistant\n]yes<|end|>\n"
        "[<|start|>user\nwhat<|end|>\n<|start|>assistant\nno<|end|>\n]"
    ]
    with pytest.raises(DataError, match="`weight` 0, but answers are scored as a whole"):
        encode(
            [{"prompt": TALK[:1], "chosen": row["messages"][1:], "rejected": TALK[3:]}], tokenizer, PreferenceEncoder
        )


SYSTEM_PROMPT = "<|start|>system\nbe brief<|end|>\n<|start|>user\nhello<|end|>\n<|start|>assistant\n"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TALK[:2]},
        {"messages": turn("system", "be brief") + TALK[:2]},
        {"prompt": TALK[:1], "completion": TALK[1:2]},
        {"prompt": "hello", "completion": "yes"},
        {"messages": [TALK[0] | {"content": [{"type": "text", "value": "hello"}]}, TALK[1] | {"content": ["y", "es"]}]},
    ],
)
def test_a_system_column_is_the_system_message(row, tokenizer):
    row = {name: json.dumps(value) if name == "messages" else value for name, value in row.items()}
    assert marked(row | {"system": "be brief"}, tokenizer, assistant_only_loss=True) == [
        f"{SYSTEM_PROMPT}[yes<|end|>\n]"
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"system": "be brief", "prompt": "hello", "chosen": "yes", "rejected": "no"},
        {"system": "be brief", "chosen": TALK[:2], "rejected": TALK[:1] + TALK[3:]},
        {"system": "be brief", "prompt": "hello", "chosen": TALK[:2], "rejected": TALK[:1] + TALK[3:]},
        {
            "input": {"messages": turn("system", "be brief") + TALK[:1], "parallel_tool_calls": True},
            "preferred_output": TALK[1:2],
            "non_preferred_output": TALK[3:],
        },
    ],
)
def test_a_pair_has_its_system_message(row, tokenizer):
    assert pair_texts(row, tokenizer) == [SYSTEM_PROMPT, "yes<|end|>\n", "no<|end|>\n"]
    (encoded,) = encode([row], tokenizer, RewardEncoder)
    assert tokenizer.decode(encoded["chosen_ids"]) == SYSTEM_PROMPT + "yes<|end|>\n"


def test_rows_with_and_without_a_system_message_have_one_format(tokenizer):
    rows = [{"system": system, "prompt": "hello", "completion": "yes"} for system in ("be brief", None)]
    first, second = (tokenizer.decode(ids) for ids in encode(rows, tokenizer)["input_ids"])
    assert first == "<|start|>system\nbe brief<|end|>\n" + second
    assert marked(rows[0], tiny.tokenizer(None)) == ["be brief\n\nhello[yes<|end|>]"]
    assert marked(rows[1] | {"prompt": "<|start|>user"}, tokenizer) == ["<|start|>user[yes<|end|>]"]
    with pytest.raises(DataError, match="`system` differs from the system message in `messages`"):
        encode([{"system": "be brief", "messages": turn("system", "be long") + TALK}], tokenizer)


def test_a_prompt_has_its_rows_system_message_tools_and_template_options(tokenizer):
    assert get_prompt_text({"system": "be brief", "prompt": TALK[:1]}, tokenizer) == SYSTEM_PROMPT
    assert '"name": "volume"' in get_prompt_text({"prompt": TALK[:1], "tools": [SCHEMA]}, tokenizer)
    assert "volume" not in get_prompt_text({"prompt": TALK[:1], "tools": ["volume"]}, tokenizer)
    row = {"prompt": TALK[:1], "chat_template_kwargs": {"enable_thinking": False}}
    assert get_prompt_text(row, create_tokenizer("qwen3")).endswith("<think>\n\n</think>\n\n")


def test_tokenized_kto_rows_may_be_arrays(tokenizer):
    batch = {"prompt_ids": [np.array([5, 6, 7])], "completion_ids": [np.array([8, 9])], "label": [True]}
    (encoded,) = UnpairedEncoder(processing_class=tokenizer).encode_batch(batch, [0], "rows", None)
    assert [encoded.columns[name].tolist() for name in ("prompt_ids", "completion_ids")] == [[5, 6, 7], [8, 9]]


def test_labelled_conversations_are_split_at_their_last_turn(tokenizer):
    rows = encode([{"messages": TALK, "label": label} for label in (True, False)], tokenizer, UnpairedEncoder)
    assert list(rows["label"]) == [True, False]
    assert tokenizer.decode(rows[0]["prompt_ids"]).endswith("what<|end|>\n<|start|>assistant\n")
    assert tokenizer.decode(rows[0]["completion_ids"]) == "no<|end|>\n"
    with pytest.raises(DataError, match="end with the assistant message that `label` rates"):
        encode([{"messages": TALK[:3], "label": True}], tokenizer, UnpairedEncoder)


@pytest.mark.parametrize(
    ("name", "other"), [("text", "conversations"), ("story", "conversations"), ("story", "messages"), ("story", "text")]
)
def test_dataset_text_field_selects_its_column(name, other, tokenizer):
    row = {name: "the cat", other: "the dog" if other == "text" else TALK}
    assert marked(row, tokenizer, dataset_text_field=name) == marked({"text": "the cat"}, tokenizer)


def test_dataset_text_field_may_name_a_conversation_and_must_exist(tokenizer):
    row = {"dialog": TALK, "text": "the cat"}
    assert marked(row, tokenizer, dataset_text_field="dialog") == marked({"messages": TALK}, tokenizer)
    with pytest.raises(DataError, match="`dataset_text_field` is 'story', but there is no such column"):
        encode([{"messages": TALK}], tokenizer, dataset_text_field="story")


def test_openai_image_parts_are_images():
    pillow = pytest.importorskip("PIL.Image")
    from burnish.data.images import ImageReader, has_images

    pillow.new("RGB", (3, 2), "red").save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "text", "text": "what"}, {"type": "image_url", "image_url": {"url": url, "detail": "low"}}]
    row = {"messages": turn("user", parts) + TALK[1:2]}
    assert has_images([row])
    processor = type("Processor", (), {"image_token": "<image>", "chat_template": ""})
    placed = ImageReader(processor, 0).placed(standardise(row, chat=True, images=True))
    assert placed["messages"][0]["content"] == [parts[0], {"type": "image"}]
    assert [(image.size, image.getpixel((0, 0))) for image in placed["images"]] == [((3, 2), (255, 0, 0))]


FRAGMENTS = ["<|end|>", "<|start|>", "<s>", "<|", "end|>", "\n", " a", "assistant"]
FRAGMENTS += [TOKEN_BREAK, ASCII_TOKEN_BREAK, PLACEHOLDER, SPAN_DELIMITER]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=6).map("".join), st.booleans())
def test_a_message_that_spells_a_delimiter_stays_text(text, assistant_only):
    tokenizer = tiny.tokenizer(tiny.MARKED_TEMPLATE)
    messages = [*turn("system", text), *turn("user", text), *turn("tool", text), *turn("assistant", text + ".")]
    encoder = SupervisedEncoder(processing_class=tokenizer, assistant_only_loss=assistant_only)
    ids = encoder.encode_batch({"messages": [messages]}, [0], "rows", None)[0].columns["input_ids"]
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert ids[ids < 4].tolist() == [2, 3] * 4


def test_a_delimiter_stays_text_where_the_template_writes_a_repr():
    tokenizer = create_tokenizer("qwen2_5")
    messages = [*QUESTION, create_call({"a": "</tool_call>"}), {"role": "tool", "content": {"b": "<|im_end|>"}}]
    ids = PromptEncoder(processing_class=tokenizer).encode({"prompt": messages})[1].tolist()
    assert '{"a": "</tool_call>"}' in tokenizer.decode(ids) and "{'b': '<|im_end|>'}" in tokenizer.decode(ids)
    assert [ids.count(tokenizer.convert_tokens_to_ids(token)) for token in ("</tool_call>", "<|im_end|>")] == [1, 4]


def test_tags_and_preformatted_text_keep_their_tokens():
    tokenizer = create_tokenizer("qwen3")
    tokenizer.add_tokens(["<plan>"], special_tokens=True)
    messages = turn("user", "use <think> and <plan>") + turn("assistant", "<plan><tool_call>a</tool_call>")
    expected = tokenizer.apply_chat_template(messages)["input_ids"]
    for row in ({"messages": messages}, {"text": tokenizer.decode(expected)}):
        assert samples(row, tokenizer)[0].input_ids.tolist()[: len(expected)] == expected


def create_long_conversation(turn_count, has_tools):
    messages = turn("system", "be brief")
    for index in range(turn_count):
        is_result = messages[-1].get("tool_calls")
        messages += turn("tool" if is_result else "user", f"what {index}")
        messages += [create_call({"a": index})] if has_tools and index % 3 == 1 else turn("assistant", f"yes {index}")
    return standardise({"messages": messages}, chat=True)["messages"]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "glm4moe", "phi3", "olmo3_instruct", "gemma4", "qwen3"])
@pytest.mark.parametrize("assistant_only", [True, False])
def test_windows_give_the_pieces_of_rendering_each_turn(name, assistant_only):
    chat = Chat(create_tokenizer(name)).for_row({})
    messages = chat.adapt(create_long_conversation(13, has_tools=name != "phi3"))
    messages[4]["weight"] = 0
    expected = turns._segment_turns(chat, messages, 0, assistant_only)
    actual = turns._segment_in_windows(chat, messages, 0, assistant_only)
    assert [actual] == ([None] if name == "qwen3" else expected)


def test_rendering_work_grows_linearly_with_the_number_of_turns(monkeypatch):
    chat, rendered_counts, render = Chat(create_tokenizer("qwen2_5")).for_row({}), [], TemplateRenderer.render

    def count_messages(self, messages, *arguments, **options):
        rendered_counts[-1] += len(messages)
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(TemplateRenderer, "render", count_messages)
    for turn_count in (20, 200):
        rendered_counts.append(0)
        turns.segment_conversation(chat, chat.adapt(create_long_conversation(turn_count, True)), 0, True)
    assert rendered_counts[1] < 11 * rendered_counts[0]


@pytest.mark.parametrize("truncation_mode", ["keep_start", "keep_end"])
def test_text_far_past_the_limit_is_not_tokenized(truncation_mode, tokenizer, monkeypatch):
    row, options = {"text": "the cat sat " * 10_000}, {"max_length": 50, "truncation_mode": truncation_mode}
    ids = tokenizer.encode(row["text"] + "<|end|>")
    encoder, lengths, tokenize = SupervisedEncoder(processing_class=tokenizer, **options), [], PassageTokenizer._encode

    def record_lengths(self, texts):
        lengths.extend(map(len, texts := list(texts)))
        return tokenize(self, texts)

    monkeypatch.setattr(PassageTokenizer, "_encode", record_lengths)
    (encoded,) = encoder.encode_batch({"text": [row["text"]]}, [0], "rows", None)
    assert encoded.columns["input_ids"].tolist() == (ids[:50] if truncation_mode == "keep_start" else ids[-50:])
    assert encoded.cut and 0 < max(lengths) < 40_000
    with pytest.raises(DataError, match="row 0: it has more than 512 tokens"):
        encode([row], tokenizer, context_length=512)


def test_escaped_text_between_images_keeps_their_token_types():
    pictures = pytest.importorskip("tests.pictures")
    processor, config = pictures._gemma3()
    encoder = PromptEncoder(processing_class=processor, image_token_id=config.image_token_index)
    content = [{"type": "image"}, {"type": "text", "text": "a<|end|>b"}, {"type": "image"}]
    _, ids, images = encoder.encode({"prompt": turn("user", content), "images": [pictures.image(0), pictures.image(1)]})
    assert "a<|end|>b" in processor.decode(ids) and ids.tolist().count(3) == 1
    is_image = (ids == config.image_token_index).tolist()
    assert images.per_token["token_type_ids"][: len(ids)].tolist() == is_image
