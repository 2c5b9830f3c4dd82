"""Every template that TRL ships, crossed with each kind of conversation and each loss mask.

The expected values come from `apply_chat_template` and from the tables here, and never from Burnish's probes.
"""

import json
import re
from collections import Counter
from itertools import groupby

import jinja2
import pytest

from burnish.data.preference import PreferenceEncoder
from burnish.data.rows import DataError
from burnish.data.sample import IGNORE
from burnish.data.supervised import SupervisedEncoder
from tests.data.chat_templates import EOS, create_tokenizer, list_template_names

STOP_TOKENS = [EOS, "<|im_end|>", "<|eot_id|>", "<|eot|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>"]
STOP_TOKENS += ["<|END_OF_TURN_TOKEN|>", "<\uff5cend▁of▁sentence\uff5c>", "</assistant>", "<|return|>", "<|call|>"]
STOP_TOKENS += ["<|content_model_end_sampling|>"]
# Where nothing else ends the turn, generation stops at the token that begins the next message.
FAMILY_STOP_TOKENS = {
    "phi": ["<|end|>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gemma4|diffusion_gemma": ["<|tool_response>"],
    "deepseek_r1|deepseekv3_v3": ["<\uff5ctool▁outputs▁begin\uff5c>"],
    "llava": ["[INST]"],
}
# Each value is unique, and its first letter is its kind: system, user, tool result, reasoning, call or answer.
VALUE = re.compile(r"[SUTRCA]\dq")
PARAMETERS = {"type": "object", "properties": {"level": {"type": "string", "description": "How loud."}}}
TOOLS = [{"type": "function", "function": {"name": "volume", "description": "Set it.", "parameters": PARAMETERS}}]


def create_user_message(index):
    return {"role": "user", "content": f"U{index}q"}


def create_answer(index, **fields):
    return {"role": "assistant", "content": f"A{index}q", **fields}


def create_tool_exchange(index, **fields):
    """As OpenAI's files have it."""
    function = {"name": "volume", "arguments": json.dumps({"level": f"C{index}q"})}
    calls = [{"id": f"call_{index}", "type": "function", "function": function}]
    result = {"role": "tool", "tool_call_id": f"call_{index}", "name": "volume", "content": f"T{index}q"}
    return [{"role": "assistant", "content": None, "tool_calls": calls, **fields}, result]


USER_1, USER_2 = create_user_message(1), create_user_message(2)
CONVERSATIONS = {
    "plain": [USER_1, create_answer(1)],
    "multi-turn": [USER_1, create_answer(1), USER_2, create_answer(2)],
    "system": [{"role": "system", "content": "S1q"}, USER_1, create_answer(1), USER_2, create_answer(2)],
    "reasoning": [USER_1, create_answer(1, reasoning_content="R1q"), USER_2, create_answer(2, thinking="R2q")],
    "inline reasoning": [
        *(USER_1, create_answer(1, content="<think>R1q</think>A1q")),
        *(USER_2, create_answer(2, content="<think>\nR2q\n</think>\n\nA2q")),
    ],
    "tool call": [USER_1, *create_tool_exchange(1), create_answer(2), USER_2, create_answer(3)],
    "reasoning and tool call": [
        *(USER_1, *create_tool_exchange(1, reasoning_content="R1q"), create_answer(2, reasoning_content="R2q")),
        *(USER_2, create_answer(3, reasoning_content="R3q")),
    ],
}


@pytest.fixture(scope="module")
def outcome_counts():
    counts = Counter()
    yield counts
    print(f"\n{dict(counts)}")


def encode_row(encoder, row):
    """Each sequence as its token IDs, and whether each is trained."""
    (encoded,) = encoder.encode_batch({name: [value] for name, value in row.items()}, [0], "rows", None)
    columns = {name: values.tolist() for name, values in encoded.columns.items()}
    if "chosen_ids" in columns:
        prompt, answer = columns["prompt_ids"], columns["chosen_ids"]
        return [(prompt + answer, [False] * len(prompt) + [True] * len(answer))]
    sequences, start = [], 0
    for length in columns["seq_lengths"]:
        span = slice(start, start := start + length)
        sequences.append((columns["input_ids"][span], [label != IGNORE for label in columns["labels"][span]]))
    return sequences


def get_trained_spans(tokenizer, ids, mask):
    """The text before each trained span, and the span's."""
    spans, text = [], ""
    for is_trained, run in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
        part = tokenizer.decode([token for token, _ in run])
        spans += [(text, part)] if is_trained else []
        text += part
    return spans


def render_reference(tokenizer, messages, **options):
    """The text that transformers gives, for content as a str or as parts, and arguments as a dict or as JSON."""

    def convert(message, uses_parts, parses_arguments):
        content = message["content"] or ""
        message = message | {"content": [{"type": "text", "text": content}] if uses_parts else content}
        if "tool_call_id" in message:
            message["tool_call_id"] = "abcdefghi"
        if "tool_calls" in message:
            function = message["tool_calls"][0]["function"]
            function = function | {"arguments": json.loads(function["arguments"])} if parses_arguments else function
            message["tool_calls"] = [{"id": "abcdefghi", "type": "function", "function": function}]
        return message

    texts = []
    for flags in ((False, True), (True, True), (False, False)):
        try:
            converted = [convert(message, *flags) for message in messages]
            texts.append(tokenizer.apply_chat_template(converted, tokenize=False, **options))
        except (jinja2.TemplateError, TypeError):
            texts.append("")
        if {value for value in VALUE.findall(str(messages)) if value[0] != "R"} <= set(VALUE.findall(texts[-1])):
            break
    return max(texts, key=lambda text: len(set(VALUE.findall(text))))


def assert_error_is_justified(tokenizer, messages, tools, error):
    """The template must really lack the field that the error names."""
    assert error.startswith("rows, row 0: the chat template ")
    if "rejects it" in error:
        assert not render_reference(tokenizer, messages, tools=tools)
    elif "`tools`" in error:
        assert "volume" not in render_reference(tokenizer, messages[:1], tools=tools, add_generation_prompt=True)
    else:
        field, index = re.search(r"`(\w+)` of message (\d)", error).groups()
        message = messages[int(index)]
        value = VALUE.search(str(message.get(field) or message["thinking"]))[0]
        assert value not in render_reference(tokenizer, messages[: max(int(index) + 1, 2)], tools=tools)
        assert field != "reasoning_content" or "think>" not in tokenizer.chat_template


def assert_invariant(name, tokenizer, messages, mask, sequences):
    spans = [span for sequence in sequences for span in get_trained_spans(tokenizer, *sequence)]
    texts = [tokenizer.decode(ids) for ids, _ in sequences]
    scored = messages if mask in ("everything", "assistant") else messages[-1:]
    trained = [message for message in scored if message["role"] == "assistant" or mask == "everything"]

    # A template may drop the reasoning of an untrained turn, as it does at inference.
    required = {value for value in VALUE.findall(str(messages)) if value[0] != "R"}
    assert required <= set(VALUE.findall("".join(texts)))
    counts = Counter(VALUE.findall("".join(span for _, span in spans)))
    if counts["S1q"] and name.startswith("mistral"):  # these repeat it in each latest user message
        counts["S1q"] = 1
    assert counts == Counter(VALUE.findall(str(trained)))

    vocabulary = tokenizer.get_added_vocab()
    for (ids, _), text in zip(sequences, texts, strict=True):
        assert all(text.count(token) == ids.count(index) for token, index in vocabulary.items()), "a token is split"

    family_tokens = [
        token for family, tokens in FAMILY_STOP_TOKENS.items() if re.match(family, name) for token in tokens
    ]
    stop = "|".join(map(re.escape, STOP_TOKENS + family_tokens))
    for context, span in spans:
        for value in VALUE.finditer(span):
            before = context + span[: value.start()]
            turn = re.split(r"[SUT]\dq", before)[-1]
            if value[0][0] in "AC":
                ending = VALUE.split(span[value.end() :])[0]
                assert re.search(stop, ending), "the turn has no stop token"
                assert turn.count("<think>") <= turn.count("</think>") <= 1, "the reasoning block is malformed"
            elif value[0][0] == "R" and "<think>" in tokenizer.chat_template + turn:
                assert turn.count("<think>") == 1 and turn.rstrip().endswith("<think>"), "reasoning is outside a block"
        assert re.search(rf"(?:{stop})\s*\Z", span), "the span does not end with a stop token"

    if mask in ("completion", "preference") and "R" not in str(VALUE.findall(str(messages))):
        tools = TOOLS if "tool_calls" in str(messages) else None
        expected = render_reference(tokenizer, messages[:-1], tools=tools, add_generation_prompt=True)
        assert spans[0][0] == expected.replace("abcdefghi", "call00000") or "call_1" in spans[0][0]


@pytest.mark.parametrize("name", list_template_names())
def test_each_field_is_trained_once_or_named_in_an_error(name, outcome_counts):
    tokenizer = create_tokenizer(name)
    encoders = {
        "everything": SupervisedEncoder(processing_class=tokenizer),
        "assistant": SupervisedEncoder(processing_class=tokenizer, assistant_only_loss=True),
        "preference": PreferenceEncoder(processing_class=tokenizer),
    }
    encoders["completion"] = encoders["everything"]
    for kind, messages in CONVERSATIONS.items():
        tools = TOOLS if "tool" in kind else None
        rows = {mask: {"messages": messages} for mask in ("everything", "assistant")}
        rows["completion"] = {"prompt": messages[:-1], "completion": messages[-1:]}
        rows["preference"] = {"prompt": messages[:-1], "chosen": messages[-1:], "rejected": [create_answer(9)]}
        for mask, row in rows.items():
            try:
                try:
                    sequences = encode_row(encoders[mask], row | {"tools": tools})
                except DataError as error:
                    assert_error_is_justified(tokenizer, messages, tools, str(error))
                    outcome_counts[f"{kind}: refused"] += 1
                else:
                    assert_invariant(name, tokenizer, messages, mask, sequences)
                    outcome_counts[f"{kind}: trained"] += 1
            except AssertionError as error:
                raise AssertionError(f"{kind} conversation, loss on {mask}: {error}") from error
