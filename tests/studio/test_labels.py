"""Choices are kept once each, in a file that trains."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.studio import pairs
from burnish.studio.labeling_session import LabelingSession
from burnish.studio.labels import Labels
from burnish.studio.pairs import Batch, Pair
from tests.tiny import turn

PAIRS = [Pair.of({"prompt": f"question {n}"}, "good\u2028é", "bad", f"row {n}") for n in range(6)]


def saved(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def read(tmp_path, *rows, **options):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return pairs.read({"dataset_name": str(path), **options}, 0, 100)


def test_the_sides_owe_nothing_to_the_dataset():
    made = [Pair.of({"prompt": str(n)}, "chosen", "rejected", "") for n in range(2000)]
    assert 900 < sum(each.answers[0] == "chosen" for each in made) < 1100
    assert made[0] == Pair.of({"prompt": "0"}, "rejected", "chosen", "")


@pytest.mark.parametrize(
    ("row", "prompt", "answers"),
    [
        ({"prompt": "p", "Response_A": "x", "Response_B": "y"}, "p", ["x", "y"]),
        ({"prompt": "p", "answers": ["x", "y"]}, "p", ["x", "y"]),
        ({"instruction": "p", "output_1": "x", "output_2": "y"}, turn("user", "p"), ["x", "y"]),
        ({"chosen": "p x", "rejected": "p y"}, None, ["p x", "p y"]),
        (
            {
                "prompt": "p",
                "chosen": turn("user", "p") + turn("assistant", "x"),
                "rejected": turn("user", "p") + turn("assistant", "y"),
            },
            turn("user", "p"),
            [turn("assistant", "x"), turn("assistant", "y")],
        ),
    ],
)
def test_the_layouts_of_pairs(tmp_path, row, prompt, answers):
    ((_, pair),) = read(tmp_path, row).pairs
    assert pair.context.get("prompt") == prompt and sorted(pair.answers, key=str) == answers


def test_rows_without_a_pair_are_named_and_other_columns_can_be_mapped(tmp_path):
    rows = [{"q": "p", "old": "x", "new": "x"}, {"q": "p", "old": "x"}, {"q": "p", "old": "x", "new": "y"}]
    rows.append({"old": "x", "new": "y"})
    with pytest.raises(ValueError, match="The columns are: q, old, new"):
        read(tmp_path, *rows)
    batch = read(tmp_path, *rows, dataset_columns=["prompt=q", "answer_a=old", "answer_b=new"])
    assert [number for number, _ in batch.pairs] == [2]
    assert [each.partition(", ")[2] for each in batch.faults] == [
        "line 1: its answers are the same.",
        "line 2: an answer is missing.",
        "line 4: it has no prompt.",
    ]


@given(
    st.lists(
        st.tuples(st.integers(0, 1), st.sampled_from(PAIRS[:4]), st.sampled_from([0, 1, None, "undo"])), max_size=10
    )
)
def test_two_studios_agree_with_one_dictionary(tmp_path_factory, moves):
    path = tmp_path_factory.mktemp("labels") / "out.jsonl"
    studios, expected = [Labels(path), Labels(path)], {}
    for who, pair, move in moves:
        if move == "undo":
            assert studios[who].undo(pair.id) == (pair if pair.id in expected else None)
            expected.pop(pair.id, None)
        else:
            assert studios[who].decide(pair, move) == (pair.id not in expected)
            expected.setdefault(pair.id, move is not None and (pair.context["prompt"], pair.answers[move]))
        assert [(row["prompt"], row["chosen"]) for row in saved(path)] == [*filter(None, expected.values())]
        assert Labels(path).get_decided_ids() == list(expected)  # the undo history after a reload


def test_of_choices_at_the_same_moment_one_stands(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        counted = threads.map(lambda n: Labels(tmp_path / "out.jsonl").decide(PAIRS[n // 4], n % 2), range(24))
        assert sum(counted) == len(saved(tmp_path / "out.jsonl")) == 6


def test_a_line_that_a_crash_tore_is_dropped_and_anothers_file_is_left_alone(tmp_path):
    path = tmp_path / "out.jsonl"
    Labels(path).decide(PAIRS[0], 0)
    path.write_bytes(path.read_bytes() + path.read_bytes()[:30])
    Labels(path).decide(PAIRS[1], 0)
    assert [row["pair_id"] for row in saved(path)] == [PAIRS[0].id, PAIRS[1].id]
    for theirs in ('{"chosen": "a", "rejected": "b"}\n', "notes with no end of line"):
        path.write_text(theirs)
        with pytest.raises(ValueError, match="line 1: this is not one of the studio's labels"):
            Labels(path).decide(PAIRS[0], 0)
        assert path.read_text() == theirs


def test_tabs_share_the_work_and_a_later_session_resumes(tmp_path):
    path = tmp_path / "out.jsonl"

    async def start_session(labels, is_connected=True):
        async def read_all(start, count):
            return Batch([*enumerate(PAIRS[:4])], [], 4)

        await (made := LabelingSession(labels, read_all, lambda: is_connected)).start_labeling()
        return made

    async def label():
        closed_tab = await start_session(labels := Labels(path), is_connected=False)
        first = await start_session(labels)
        second = await start_session(labels)
        assert [first.pair, second.pair] == PAIRS[:2] and closed_tab.pair == first.pair
        assert await first.decide_pair(0) and not await second.undo_decision()
        assert await first.decide_pair(None) and await first.decide_pair(1)
        assert first.pair == second.pair  # the last that is left
        assert await first.decide_pair(0) and not await second.decide_pair(1)
        assert first.pair is second.pair is None

        later = await start_session(Labels(path))
        assert later.pair is None and await later.undo_decision() and later.pair == PAIRS[1]

    asyncio.run(label())
    assert [row["chosen"] for row in saved(path)] == [PAIRS[0].answers[0], PAIRS[3].answers[1]]
