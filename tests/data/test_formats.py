"""The data utilities against TRL's, and where TRL's are wrong, against the right answer."""

import copy

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

import burnish
from tests import tiny
from tests.tiny import turn

trl = pytest.importorskip("trl")

KINDS = ["text", "completion", "messages", "chat_completion", "pairs", "chat_pairs", "implicit_pairs"]
ROWS = [
    *(tiny.rows(kind, 1)[0] for kind in [*KINDS, "implicit_chat_pairs"]),
    {"prompt": turn("user", "hello")},
    {"prompt": turn("user", "hello") + turn("assistant", "the cat")},
    {"prompt": turn("user", "hello"), "completion": turn("assistant", "no"), "label": False},
    {"prompt": "hello", **tiny.rows("implicit_chat_pairs", 1)[0]},
    {"conversations": [{"from": "user", "value": "hello"}, {"from": "assistant", "value": "yes"}]},
]


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize(
    "name", ["is_conversational_from_value", "maybe_convert_to_chatml", "maybe_extract_prompt", "is_conversational"]
)
def test_row_functions_equal_trls(name, row):
    if name == "is_conversational" and row is ROWS[-2]:
        assert burnish.is_conversational(row)  # TRL looks at a column chosen by hash order
    else:
        assert getattr(burnish, name)(copy.deepcopy(row)) == getattr(trl, name)(copy.deepcopy(row))


@pytest.mark.parametrize("row", ROWS[:-2])
def test_chat_templates_apply_as_in_trl(row, tokenizer):
    tools = [{"type": "function", "function": {"name": "add"}}]
    assert burnish.maybe_apply_chat_template(row, tokenizer, tools) == trl.maybe_apply_chat_template(
        row, tokenizer, tools
    )


@given(st.text("ab ", max_size=5), st.text("ab ", max_size=5))
def test_an_extracted_prompt_and_answer_give_back_the_original(chosen, rejected):
    row = burnish.extract_prompt({"chosen": chosen, "rejected": rejected})
    assert (row["prompt"] + row["chosen"], row["prompt"] + row["rejected"]) == (chosen, rejected)


def test_answers_with_nothing_in_common_have_no_prompt():
    row = {"chosen": "Rome ", "rejected": "Madrid"}
    assert burnish.extract_prompt(row) == {"prompt": "", **row}


def test_unpairing_equals_trls_and_keeps_other_columns():
    pairs = Dataset.from_list(tiny.rows("chat_pairs", 3))
    assert list(burnish.unpair_preference_dataset(pairs)) == list(trl.unpair_preference_dataset(pairs))
    splits = burnish.maybe_unpair_preference_dataset(DatasetDict(train=pairs.add_column("id", [7, 8, 9])))
    assert list(splits["train"]["id"]) == [7, 8, 9, 7, 8, 9]
    assert burnish.maybe_unpair_preference_dataset(splits) is splits


def test_images_are_placed_as_in_trl():
    messages = turn("system", "be brief") + turn("user", "what") + turn("assistant", "a cat") + turn("user", "yes")
    assert burnish.prepare_multimodal_messages(messages, ["x", "y"]) == trl.prepare_multimodal_messages(
        messages, ["x", "y"]
    )
    with pytest.raises(ValueError, match="0 images for 1"):
        burnish.prepare_multimodal_messages([{"role": "user", "content": [{"type": "image"}]}])


@given(st.lists(st.integers(1, 20), min_size=1, max_size=25), st.sampled_from(["bfd", "bfd_split", "wrapped"]))
def test_packing_gives_trls_blocks(lengths, strategy):
    ids = [list(range(100 * row, 100 * row + length)) for row, length in enumerate(lengths)]
    dataset = Dataset.from_dict({"input_ids": ids, "mask": [[each % 2 for each in row] for row in ids]})
    assert list(burnish.pack_dataset(dataset, 8, strategy)) == list(trl.pack_dataset(dataset, 8, strategy))


def test_packing_takes_streams_and_keeps_the_format():
    dataset = Dataset.from_dict({"input_ids": [[1, 2, 3], [], [4, 5], [6]]})
    expected = [{"input_ids": [1, 2, 3, 6], "seq_lengths": [3, 1]}, {"input_ids": [4, 5], "seq_lengths": [2]}]
    assert list(burnish.pack_dataset(dataset.to_iterable_dataset(), 4)) == expected
    assert burnish.pack_dataset(dataset.with_format("torch"), 4)[0]["input_ids"].tolist() == [1, 2, 3, 6]
