import json
from pathlib import Path

import pytest

from burnish.curate import clean, convert
from tests import tiny
from tests.curate.helpers import bare, read, reasons, write

SYSTEM, ASKED, GOOD, BAD = (
    tiny.turn(*each) for each in (("system", "s"), ("user", "q"), ("assistant", "yes"), ("assistant", "no"))
)
HUMAN, GPT = {"from": "human", "value": "q"}, {"from": "gpt", "value": "yes"}
CONVERSATIONS = {
    "messages": {"messages": SYSTEM + ASKED + BAD + ASKED + GOOD},
    "completion": {"prompt": SYSTEM + ASKED + BAD + ASKED, "completion": GOOD},
    "sharegpt": {"conversations": [{"from": "system", "value": "s"}, HUMAN, GPT | {"value": "no"}, HUMAN, GPT]},
    "alpaca": {"instruction": "q", "input": "", "output": "yes", "system": "s", "history": [["q", "no"]]},
}


@pytest.mark.parametrize("layout", CONVERSATIONS)
def test_every_layout_of_a_conversation_gives_every_other(layout):
    rows = [row | {"id": "007"} for row in CONVERSATIONS.values()]
    assert bare(convert(rows, to=layout).dataset) == [CONVERSATIONS[layout] | {"id": "007"}] * 4


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (
            {"chosen": "The sky is blue", "rejected": "The sky is red"},
            {"to": "preference"},
            [{"prompt": "The sky is", "chosen": " blue", "rejected": " red"}],
        ),
        (
            {"prompt": "q", "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
            {"to": "unpaired"},
            [
                {"prompt": ASKED, "completion": GOOD, "label": True},
                {"prompt": ASKED, "completion": BAD, "label": False},
            ],
        ),
        (
            {"Q": "q", "right": "yes", "wrong": ["no", "never"], "x": 1},
            {"to": "preference", "columns": ["prompt=q", "chosen=right", "rejected=wrong"], "remove_columns": "x"},
            [{"prompt": "q", "chosen": "yes", "rejected": each} for each in ("no", "never")],
        ),
        ({"prompt": "q", "completion": "yes"}, {"to": "prompt", "chat": True}, [{"prompt": ASKED, "solution": "yes"}]),
        ({"prompt": "q", "completion": " yes"}, {"to": "text"}, [{"text": "q yes"}]),
        ({"a": 1, "b": 2}, {"columns": {"a": "b", "b": "a"}}, [{"a": 2, "b": 1}]),
    ],
)
def test_worked_conversions(row, options, expected):
    assert bare(convert([row], **options).dataset) == expected


def test_a_chat_template_writes_text(model_dir):
    (row,) = convert([{"messages": ASKED + GOOD}], to="text", model=model_dir).dataset
    assert row["text"] == "<|start|>user\nq<|end|>\n<|start|>assistant\nyes<|end|>\n"


def test_what_a_layout_cannot_hold_is_set_aside():
    call = make_call({"x": None})
    rows = [{"messages": ASKED + GOOD}, {"messages": [*ASKED, call]}, {"prompt": "q", "completion": "a", "label": "no"}]
    assert reasons(convert(rows, to="alpaca")) == {1: "unconvertible", 2: "unconvertible"}
    assert bare(convert(convert(rows[:2], to="sharegpt").dataset, to="messages").dataset) == rows[:2]


def test_a_models_mark_follows_its_text():
    provenance = {"source": "a", "steps": [], "model_made": {"completion": "writer"}}
    (row,) = convert([{"prompt": "q", "completion": "a", "_provenance": provenance}], to="messages").dataset
    assert row["_provenance"]["model_made"] == {"messages": "writer"}


def convert_rows(rows, layout, **options):
    """The converted rows, and the cause for each dropped row. One more row converts, so that the run succeeds."""
    filler = {"prompt": "q", "chosen": "a", "rejected": "b", "filler": True}
    result = convert([*rows, filler], f"{len(list(Path().iterdir()))}.jsonl", to=layout, **options)
    return [row for row in bare(read(result.output)) if "filler" not in row], [row["cause"] for row in result.dropped()]


@pytest.mark.parametrize("layout", CONVERSATIONS)
def test_unpaired_keeps_the_labels_of_each_layout(layout):
    rows = [CONVERSATIONS[layout] | {"label": label} for label in (True, False, "no", 1, "bad", None)]
    actual, causes = convert_rows([CONVERSATIONS[layout], *rows], "unpaired")
    assert actual == [CONVERSATIONS["completion"] | {"label": label} for label in (True, False, False, True)]
    assert causes == ["`label` is missing", "`label` must be true or false, but is 'bad'", "`label` is missing"]


def test_bad_answer_never_becomes_a_good_one():
    row = {"messages": ASKED + BAD, "label": 0}
    assert convert_rows([row], "messages") == ([row], [])
    assert convert_rows([row], "sharegpt") == ([{"conversations": [HUMAN, GPT | {"value": "no"}], "label": 0}], [])
    assert convert_rows([row], "prompt") == ([{"prompt": ASKED}], [])
    for layout in ("completion", "alpaca"):
        assert convert_rows([row], layout) == ([], ["its answer is labelled bad"])


FUNCTION = {"name": "f", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
URL = "data:image/png;base64,AAAA"


def make_call(arguments):
    call = {"type": "function", "id": "1", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize("layouts", [["messages"], ["sharegpt", "messages"], ["unpaired", "completion", "messages"]])
def test_every_field_of_an_openai_row_survives(layouts):
    question, result = {"type": "text", "text": "q"}, {"role": "tool", "content": "3", "tool_call_id": "1"}
    history, answer = [*ASKED, BAD[0] | {"weight": 0}], GOOD[0] | {"reasoning_content": "add", "name": "bot"}
    image_turn = {"role": "user", "content": [question, {"type": "image_url", "image_url": {"url": URL}}]}
    messages = [*history, image_turn, make_call('{"x": 0.3, "y": null}'), result, answer]
    rows = [{"system": "s", "messages": messages, "functions": [FUNCTION], "parallel_tool_calls": False}]
    for index, layout in enumerate(layouts):
        rows = convert(rows, f"{index}.{'jsonl' if layout == 'messages' else 'parquet'}", to=layout).output
    image_turn = {"role": "user", "content": [question, {"type": "image", "url": URL}]}
    messages = [*SYSTEM, *history, image_turn, make_call({"x": 0.3, "y": None}), result, answer]
    assert bare(read(rows)) == [{"messages": messages, "parallel_tool_calls": False, "tools": TOOLS}]


def test_openai_preference_rows_convert_and_clean():
    row = {"input": {"messages": ASKED, "tools": TOOLS}, "preferred_output": GOOD, "non_preferred_output": BAD}
    expected = {"prompt": ASKED, "chosen": GOOD, "rejected": BAD, "tools": TOOLS}
    assert convert_rows([row], "preference") == ([expected], [])
    assert [row["label"] for row in convert_rows([row], "unpaired")[0]] == [True, False]
    result = clean(write("in.jsonl", [row, row | {"input": {"messages": ASKED}}, expected]), "out.jsonl")
    assert reasons(result) == {3: "duplicate"} and bare(read("out.jsonl"))[0] == row


def test_columns_that_repeat_the_conversation_are_removed_and_others_stay_as_they_are():
    other_columns = {"tools": json.dumps(TOOLS), "system": "", "label": "greeting"}
    row = {"prompt": "q", "messages": ASKED + GOOD, **other_columns}
    assert convert_rows([row], "messages") == ([{"messages": ASKED + GOOD, **other_columns}], [])


@pytest.mark.parametrize(
    ("row", "layout", "cause"),
    [
        ({"prompt": "Be brief.", "messages": ASKED + GOOD}, "messages", "`prompt` is not part of its prompt or answer"),
        ({"prompt": "q", "chosen": "yes"}, "prompt", "`chosen` is not part of"),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "label": "math"}, "unpaired", "replace its column `label`"),
        ({"prompt": "q", "completion": "a", "input": "table"}, "alpaca", "replace its column `input`"),
        ({"messages": [*ASKED, GOOD[0] | {"weight": 0}]}, "alpaca", "cannot hold the `weight`"),
        ({"messages": [*ASKED, GOOD[0] | {"weight": 0}]}, "prompt", "has `weight` 0"),
        ({"messages": [*ASKED, make_call({})]}, "prompt", "ends with a tool call"),
        ({"system": "t", "messages": SYSTEM + ASKED + GOOD}, "sharegpt", "`system` differs"),
    ],
)
def test_conversion_that_would_lose_a_field_drops_the_row(row, layout, cause):
    actual, (actual_cause,) = convert_rows([row], layout)
    assert not actual and cause in actual_cause


def test_text_is_written_only_if_it_trains_like_the_conversation(model_dir):
    rows = [
        {"messages": [*ASKED, GOOD[0] | {"weight": 0}]},
        {"messages": tiny.turn("user", "q<|end|>") + GOOD},
        {"messages": ASKED + GOOD, "image": "a.png"},
        {"messages": ASKED + BAD, "label": False},
        {"system": "s", "prompt": "q", "completion": "yes"},
    ]
    (actual,), causes = convert_rows(rows, "text", model=model_dir)
    assert actual == {"text": "<|start|>system\ns<|end|>\n<|start|>user\nq<|end|>\n<|start|>assistant\nyes<|end|>\n"}
    for cause, expected in zip(causes, ("`weight` 0", "a control token", "has images", "labelled bad"), strict=True):
        assert expected in cause
