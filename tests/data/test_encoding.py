"""What the model reads and what it is trained on, row by row."""

import json
import logging
from itertools import groupby

import pytest
from datasets import Dataset, Features, Json
from hypothesis import given
from hypothesis import strategies as st
from transformers import AddedToken, PreTrainedTokenizerFast

from burnish.data.chat import Piece
from burnish.data.collators import DataCollatorForLanguageModeling
from burnish.data.preference import PreferenceEncoder
from burnish.data.prepare import prepare
from burnish.data.rows import DataError
from burnish.data.sample import IGNORE, unpad
from burnish.data.supervised import SupervisedEncoder
from burnish.data.tokens import PassageTokenizer
from tests import tiny
from tests.tiny import turn


def encode(rows, tokenizer, encoder=SupervisedEncoder, **options):
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    return prepare(dataset, encoder(processing_class=tokenizer, **options), "train_dataset")


def samples(row, tokenizer, **options):
    return unpad(DataCollatorForLanguageModeling(tokenizer.pad_token_id)(list(encode([row], tokenizer, **options))))


def marked(row, tokenizer, **options):
    """Each sequence of the row as text, with the trained parts in brackets."""

    def text(sample):
        runs = groupby(zip(sample.input_ids, sample.labels, strict=True), key=lambda pair: pair[1] != IGNORE)
        parts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
        return "".join(f"[{part}]" if trained else part for trained, part in parts)

    return [text(sample) for sample in samples(row, tokenizer, **options)]


TALK = turn("user", "hello") + turn("assistant", "yes") + turn("user", "what") + turn("assistant", "no")


@pytest.mark.parametrize("template", [tiny.TEMPLATE, tiny.MARKED_TEMPLATE, tiny.FORGETFUL_TEMPLATE])
def test_assistant_only_loss_needs_no_markers(template):
    assert marked({"messages": TALK}, tiny.tokenizer(template), assistant_only_loss=True) == [
        "<|start|>user\nhello<|end|>\n<|start|>assistant\n[yes<|end|>\n]"
        "<|start|>user\nwhat<|end|>\n<|start|>assistant\n[no<|end|>\n]"
    ]


def test_a_templates_own_markers_are_followed():
    """The stop token is trained even where it lies just outside them."""
    body = "{{ m.role }}:{% generation %}{{ m.content }}{% endgeneration %}<|end|>;"
    tokenizer = tiny.tokenizer("{% for m in messages %}" + body + "{% endfor %}")
    expected = "user:[hello<|end|>];assistant:[yes<|end|>];"
    assert marked({"messages": TALK[:2]}, tokenizer, assistant_only_loss=True) == [expected]
    row = {"prompt": TALK[:3], "completion": TALK[3:]}
    expected = "user:hello<|end|>;assistant:yes<|end|>;user:what<|end|>;assistant:[no<|end|>];"
    assert marked(row, tokenizer, assistant_only_loss=True) == [expected]


def test_a_turn_is_trained_up_to_the_token_that_stops_it():
    unclosed = "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}{% endfor %}"
    unclosed += "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
    assert marked({"messages": TALK}, tiny.tokenizer(unclosed), assistant_only_loss=True) == [
        "<|start|>user:hello<|start|>assistant:[yes<|start|>]user:what<|start|>assistant:[no<|start|>]"
    ]
    always_prompting = tiny.TEMPLATE.replace("if add_generation_prompt", "if true")
    texts = [
        marked({"messages": TALK}, tiny.tokenizer(each), assistant_only_loss=True)
        for each in (always_prompting, tiny.TEMPLATE)
    ]
    assert texts[0] == texts[1]


def test_a_template_that_takes_only_typed_parts_gets_them(tokenizer):
    template = tiny.TEMPLATE.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert marked({"messages": TALK}, tiny.tokenizer(template)) == marked({"messages": TALK}, tokenizer)


REASONED = [
    *turn("user", "hello"),
    *turn("assistant", "<think>cat</think>yes"),
    *turn("user", "what"),
    *turn("assistant", "<think>dog</think>no"),
]


def test_each_turn_is_trained_in_the_context_it_was_written_in():
    tokenizer = tiny.tokenizer(tiny.FORGETFUL_TEMPLATE)
    assert marked({"messages": REASONED}, tokenizer, assistant_only_loss=True) == [
        "<|start|>user\nhello<|end|>\n<|start|>assistant\n[<think>cat</think>yes<|end|>\n]",
        "<|start|>user\nhello<|end|>\n<|start|>assistant\nyes<|end|>\n"
        "<|start|>user\nwhat<|end|>\n<|start|>assistant\n[<think>dog</think>no<|end|>\n]",
    ]


def test_with_loss_on_everything_each_message_is_trained_once_with_its_reasoning():
    assert marked({"messages": REASONED}, tiny.tokenizer(tiny.FORGETFUL_TEMPLATE)) == [
        "<|start|>[user\nhello<|end|>\n<|start|>assistant\n<think>cat</think>yes<|end|>\n]",
        "<|start|>user\nhello<|end|>\n<|start|>assistant\nyes<|end|>\n"
        "[<|start|>user\nwhat<|end|>\n<|start|>assistant\n<think>dog</think>no<|end|>\n]",
    ]


def test_a_generation_prompt_that_the_answered_text_lacks_is_kept():
    template = tiny.TEMPLATE.replace("<|start|>assistant\n{% endif %}", "<|start|>assistant\n<go>{% endif %}")
    row = {"prompt": turn("user", "hello"), "completion": turn("assistant", "<b>yes")}
    assert marked(row, tiny.tokenizer(template)) == [
        "<|start|>user\nhello<|end|>\n<|start|>assistant\n<go>[<b>yes<|end|>\n]"
    ]


@given(st.integers(1, 22), st.booleans())
def test_a_prompt_keeps_its_own_tokens_wherever_it_ends(cut, metaspace):
    text, tokenizer = "the capital of  Italy is Rome", tiny.tokenizer(metaspace=metaspace)
    (sample,) = samples({"prompt": text[:cut], "completion": text[cut:]}, tokenizer)
    assert sample.input_ids[sample.labels == IGNORE].tolist() == tokenizer.encode(text[:cut])
    assert tokenizer.decode(sample.input_ids) == text + "<|end|>"


@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A <|end|>"])
@pytest.mark.parametrize(
    "row",
    [
        {"text": "hello"},
        {"text": "<s>hello<|end|>"},
        {"prompt": "<s>the", "completion": " cat"},
        {"messages": TALK[:1]},
    ],
)
def test_exactly_one_bos_and_one_eos(row, adds):
    (sample,) = samples(row, tiny.tokenizer("{{ bos_token }}" + tiny.TEMPLATE, adds=adds))
    assert sample.input_ids[0] == 1
    assert ((sample.input_ids == 1).sum(), (sample.input_ids == 3).sum()) == (1, 1)


def test_the_real_eos_keeps_its_label_when_it_is_also_the_pad_token():
    tokenizer = tiny.tokenizer(pad_token="<|end|>")
    batch = DataCollatorForLanguageModeling(3)(list(encode([{"text": "a"}, {"text": "the cat sat"}], tokenizer)))
    assert (batch["labels"] == 3).sum(1).tolist() == [1, 1]


def calling(**arguments):
    call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
    return {"messages": [*turn("user", "hello"), {"role": "assistant", "tool_calls": [call]}]}


def test_arrows_nulls_do_not_reach_the_text(tokenizer):
    rows = [calling(city="Rome"), calling(pet="cat")]
    rows[0]["tools"], rows[1]["tools"] = [{"name": "look", "a": 1}], [{"name": "look", "b": 2}]
    first, second = (tokenizer.decode(ids) for ids in encode(rows, tokenizer)["input_ids"])
    assert '{"city": "Rome"}' in first
    assert '{"pet": "cat"}' in second
    assert "null" not in first + second
    assert "None" not in first + second


def test_a_real_null_in_a_json_column_is_kept(tokenizer):
    dataset = Dataset.from_list([calling(city=None)], features=Features(messages=Json()))
    assert '{"city": null}' in tokenizer.decode(encode(dataset, tokenizer)[0]["input_ids"])


def test_tools_may_be_json_text(tokenizer):
    (text,) = marked({"messages": TALK, "tools": json.dumps([{"name": "add"}])}, tokenizer)
    assert '[{"name": "add"}]' in text


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "what", "input": "two", "output": "no", "system": "yes"},
        {"system": "yes", "conversations": [{"from": "human", "value": "what\n\ntwo"}, {"from": "gpt", "value": "no"}]},
        {"prompt": turn("System", "yes") + turn("user ", "what\n\ntwo"), "completion": "no"},
        {"prompt": "unused", "messages": turn("system", "yes") + turn("user", "what\n\ntwo") + turn("assistant", "no")},
    ],
)
def test_layouts(row, tokenizer):
    assert marked(row, tokenizer, assistant_only_loss=True) == [
        "<|start|>system\nyes<|end|>\n<|start|>user\nwhat\n\ntwo<|end|>\n<|start|>assistant\n[no<|end|>\n]"
    ]


def test_alpaca_without_a_chat_template_is_plain_text():
    assert marked({"instruction": "what", "output": "no"}, tiny.tokenizer(None)) == ["what\n\n[no<|end|>]"]


def test_tokenised_rows_keep_their_masks_and_lose_their_padding(tokenizer):
    row = {"input_ids": [9, 8, 7, 0], "attention_mask": [1, 1, 1, 0], "completion_mask": [0, 0, 1, 1]}
    (sample,) = samples(row, tokenizer)
    assert (sample.input_ids.tolist(), sample.labels.tolist()) == ([9, 8, 7], [IGNORE, IGNORE, 7])


LONG = {"prompt": "the cat " * 501, "completion": " no"}


def test_nothing_is_cut_by_default(tokenizer):
    (sample,) = samples(LONG, tokenizer, context_length=2048)
    assert len(sample) > 1500
    assert tokenizer.decode(sample.targets) == " no<|end|>"


@pytest.mark.parametrize("stream", [False, True])
def test_cut_and_emptied_rows_are_counted(tokenizer, caplog, stream):
    dataset = Dataset.from_list([LONG, {"prompt": "a", "completion": " cat" * 30}, {"prompt": "a", "completion": " b"}])
    with caplog.at_level(logging.WARNING, "burnish"):
        rows = list(encode(dataset.to_iterable_dataset() if stream else dataset, tokenizer, max_length=16))
    assert len(rows) == 2
    assert "`max_length=16` cuts 2 of 3 rows; 1 of 3 rows have no token to train on" in caplog.text


GOOD = {"messages": TALK}


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "train_dataset is empty"),
        ([{"question": "a", "answer": "b"}], {}, "needs the column `text`.*Its columns are: question, answer"),
        ([{"prompt": "a"}], {}, "`prompt` with `completion`"),
        ([GOOD, {"messages": turn("robot", "a")}], {}, r"row 1: `messages\[0\]` has the unknown role 'robot'"),
        ([GOOD, {"messages": turn("user", None)}], {}, r"row 1: `messages\[0\]` has no content"),
        ([GOOD, GOOD, {"messages": []}], {}, "row 2: `messages` has no messages"),
        ([{"text": "a"}, {"text": None}], {}, "row 1: it has no text"),
        ([{"text": 7}], {}, "row 0: `text` must be text"),
        ([{"prompt": "a", "completion": "b"}, {"prompt": "a"}], {}, "row 1: `completion` is missing"),
        ([{"prompt": "a", "completion": "b"}, LONG], {"context_length": 512}, "row 1: .* tokens.*`max_length`"),
        ([LONG], {"max_length": 8}, "no tokens to train on. `max_length=8`"),
        ([{"text": "a"}], {"assistant_only_loss": True}, "row 0: .*not a conversation"),
        ([GOOD, {"messages": TALK[:1]}], {"assistant_only_loss": True}, "row 1: .*no assistant message"),
        ([{"input_ids": [1, 999]}], {"vocabulary": 500}, "row 0: it has the token id 999"),
        ([{"input_ids": [1, 2], "labels": [1]}], {}, "row 0: `labels` must have one entry"),
        ([{"text": "a"}], {"formatting_func": lambda row: [row["text"]]}, "must return text"),
        ([{"messages": TALK, "images": ["x"]}], {}, "row 0: it has images"),
    ],
)
def test_bad_data_is_named(rows, options, message, tokenizer):
    with pytest.raises(DataError, match=message):
        encode(rows, tokenizer, **options)


def test_a_templates_complaint_names_the_row():
    with pytest.raises(DataError, match="row 0: the chat template rejects it: alternate"):
        encode([GOOD], tiny.tokenizer("{{ raise_exception('alternate') }}"))
    with pytest.raises(DataError, match="no chat template"):
        encode([GOOD], tiny.tokenizer(None))


def pair_texts(row, tokenizer, **options):
    (encoded,) = encode([row], tokenizer, PreferenceEncoder, **options)
    return [tokenizer.decode(encoded[name]) for name in PreferenceEncoder.token_columns]


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("Rome ", "Madrid", ""),
        ("the cat", "the cat sat", "the"),
        ("the cat", "the car", "the"),
        ("a dog", "a dog", "a"),
    ],
)
def test_an_implicit_prompt_ends_between_tokens_and_loses_nothing(chosen, rejected, prompt, tokenizer):
    texts = pair_texts({"chosen": chosen, "rejected": rejected}, tokenizer)
    assert texts == [prompt, chosen[len(prompt) :] + "<|end|>", rejected[len(prompt) :] + "<|end|>"]


def test_a_pair_keeps_the_prompts_own_tokens():
    tokenizer = tiny.tokenizer(adds="<s> $A")
    (row,) = encode([{"prompt": "the ca", "chosen": "t", "rejected": " dog"}], tokenizer, PreferenceEncoder)
    assert row["prompt_ids"] == tokenizer.encode("the ca")
    assert tokenizer.decode(row["chosen_ids"]) == "t<|end|>"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "hello", "chosen": TALK[:2], "rejected": TALK[:1] + TALK[3:]},
        {"prompt": "hello", "chosen": TALK[1:2], "rejected": TALK[3:]},
        {"instruction": "hello", "chosen": "yes", "rejected": "no"},
        {
            "conversations": [{"from": "human", "value": "hello"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
    ],
)
def test_pair_layouts(row, tokenizer):
    assert pair_texts(row, tokenizer) == [
        "<|start|>user\nhello<|end|>\n<|start|>assistant\n",
        "yes<|end|>\n",
        "no<|end|>\n",
    ]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, {}, "needs the columns `chosen` and `rejected`"),
        ({"prompt": "a", "chosen": "b", "rejected": None}, {}, "row 0: `rejected` is missing"),
        ({"prompt": "a", "chosen": "b", "rejected": TALK}, {}, "must both be text"),
        ({"prompt": LONG["prompt"], "chosen": "b", "rejected": "c"}, {"max_length": 9}, "no tokens to train on"),
        ({"prompt": REASONED[:1], "chosen": REASONED[1:], "rejected": TALK[1:2]}, {}, "drops the reasoning"),
    ],
)
def test_bad_pairs_are_named(row, options, message):
    with pytest.raises(DataError, match=message):
        encode([row], tiny.tokenizer(tiny.FORGETFUL_TEMPLATE), PreferenceEncoder, **options)


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize("strips", [False, True])
def test_a_common_prefix_changes_no_token(metaspace, strips):
    tokenizer = tiny.tokenizer(metaspace=metaspace)
    tokenizer.add_tokens([AddedToken("<|end|>", lstrip=strips, rstrip=strips, special=True)])
    texts = [f"<|start|>the cat <|end|>{rest}" for rest in (" sat", "\n on", "mat<|end|>", "")]
    expected = tokenizer(texts, add_special_tokens=False)["input_ids"]
    assert PassageTokenizer(tokenizer)([[Piece(text, True)] for text in texts]) == [[ids] for ids in expected]


class Shouting(PreTrainedTokenizerFast):
    def _encode_plus(self, text, **options):
        return super()._encode_plus([each.upper() for each in text] if isinstance(text, list) else text, **options)


@pytest.mark.parametrize("kind", [PreTrainedTokenizerFast, Shouting])
def test_texts_get_the_tokenizers_own_ids_whatever_it_was_last_asked(kind):
    tokenizer = kind(tokenizer_object=tiny.tokenizer().backend_tokenizer, eos_token="<|end|>", pad_token="<pad>")
    texts = ["the cat sat on the mat", "a", "the cat sat on the mat and the dog ran"]
    expected, tokenize = tokenizer(texts, add_special_tokens=False)["input_ids"], PassageTokenizer(tokenizer)
    tokenizer(texts, padding="max_length", truncation=True, max_length=3)
    assert tokenize([[Piece(text, True)] for text in texts]) == [[ids] for ids in expected]
