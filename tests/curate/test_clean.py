import random
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.curate import clean, duplicates
from burnish.curate.content import content_of
from burnish.curate.likeness import is_near_duplicate
from burnish.curate.options import CleanOptions
from tests import tiny
from tests.curate.helpers import bare, read, reasons, sentence, write

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "curate.py"))
LONG, OTHER, SYSTEM = sentence(0), sentence(1), sentence(2, 600)
CHINESE = "今天早上我和朋友一起去公园散步然后在湖边的小店里喝了一杯热茶再慢慢走回家"


def chat(user, answer="ok", system=SYSTEM):
    return {"messages": tiny.turn("system", system) + tiny.turn("user", user) + tiny.turn("assistant", answer)}


def called(**arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {"messages": [*tiny.turn("user", LONG), call]}


@pytest.mark.parametrize("shape", [lambda text: {"text": text}, chat, lambda text: {"prompt": f"{SYSTEM} {text}"}])
def test_planted_copies_go_and_originals_stay(shape):
    rng, texts = random.Random(0), [sentence(seed) for seed in range(100, 300)]
    copies = [rng.choice(BENCHMARK["CHANGES"])(text, rng) for text in texts]
    dropped = list(clean([shape(text) for text in texts + copies], duplicates="near").dropped())
    assert len(dropped) >= 196
    for each in dropped:
        assert each["cause"] == f"of dataset, row {int(each['source'].split()[-1]) - 200}"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"prompt": SYSTEM, "completion": "yes"}, {"prompt": SYSTEM, "completion": "yes and then some"}),
        (chat("Name a fruit"), chat("Name a red fruit")),
        ({"chosen": LONG, "rejected": OTHER}, {"chosen": OTHER, "rejected": LONG}),
        ({"text": f"{LONG} 12 apples"}, {"text": f"{LONG} 13 apples"}),
        ({"text": f"{LONG} 1 2"}, {"text": f"{LONG} 12"}),
        ({"text": f"{LONG} apples"}, {"text": f"{LONG} 3 apples"}),
        ({"text": f"{LONG} x = 5"}, {"text": f"{LONG} x = -5"}),
        ({"text": f"{LONG} is true"}, {"text": f"{LONG} is not true"}),
        ({"prompt": f"Into French: {SYSTEM}"}, {"prompt": f"Into German: {SYSTEM}"}),
        ({"text": f"cats chase dogs {LONG}"}, {"text": f"dogs chase cats {LONG}"}),
        ({"text": CHINESE}, {"text": CHINESE.replace("热茶", "咖啡")}),
        ({"text": LONG}, {"text": f"{LONG} {OTHER}"}),
        ({"prompt": LONG, "completion": "a", "label": True}, {"prompt": LONG, "completion": "a", "label": False}),
        ({"prompt": LONG, "seed": 1}, {"prompt": LONG, "seed": 2}),
        ({"prompt": LONG, "completion": "a", "image": "a.png"}, {"prompt": LONG, "completion": "a", "image": "A.png"}),
        ({"text": LONG, "question": "Who?"}, {"text": LONG, "question": "Why?"}),
        ({"input_ids": [1, 2, 3]}, {"input_ids": [1, 2, 4]}),
        (called(city="Rome"), called(city="Madrid")),
    ],
    ids=lambda _: "",
)
def test_rows_that_only_look_alike_both_stay(first, second):
    assert not is_near_duplicate(content_of(first), content_of(second), CleanOptions())
    assert clean([first, second], duplicates="near").written == 2


PAIR = {"prompt": "Summarize.", "completion": "Done."}
DISTINCT_TEXTS = [
    ("for x in y:\n    f(x)\n    g()", "for x in y:\n    f(x)\ng()"),
    ("print('a b')", "print('a  b')"),
    ("It draws 5 mW.", "It draws 5 MW."),
    ("Let's eat, Grandma.", "Let's eat Grandma."),
    *(
        (f"{LONG} {verb}", f"{LONG} {negation} {verb}")
        for negation, verb in [
            ("nicht", "kommen"),
            ("ne pas", "venir"),
            ("не", "приходить"),
            ("안", "온다"),
            ("नहीं", "आना"),
            ("hardly", "ever"),
        ]
    ),
    (f"{CHINESE}行きます", f"{CHINESE}行きますか"),
]
DISTINCT_COLUMNS = [
    (PAIR | {"context": "Rome"}, PAIR | {"context": "Madrid"}),
    ({"instruction": "Sum", "output": "3", "table": [1, 2]}, {"instruction": "Sum", "output": "3", "table": [3]}),
    ({"source": "hola", "target": "hello"}, {"source": "salut", "target": "hello"}),
    ({"en": "you", "id": "kamu"}, {"en": "you", "id": "Anda"}),
    ({"prompt": "Solve the task.", "id": 1}, {"prompt": "Solve the task.", "id": 2}),
]


def test_default_drops_no_row_whose_meaning_differs():
    pairs = [
        [shape(text) for text in texts] for texts in DISTINCT_TEXTS for shape in (chat, lambda text: {"text": text})
    ]
    pairs += [
        [{"question": "Which day?", "date": date} for date in ("2024-01-01", "2024-01-02")],
        [{"url": "a"}, {"url": "b"}],
    ]
    rows = [row for pair in pairs + DISTINCT_COLUMNS for row in pair]
    result = clean(rows + rows, "out.jsonl")
    assert bare(read("out.jsonl")) == rows and result.reasons == {"duplicate": len(rows)}
    assert "only in case or spacing (see `--duplicates near`): 6." in str(result)


def test_near_duplicates_have_equal_indentation_and_input_columns():
    rows = [{"text": text} for text in DISTINCT_TEXTS[0]] + [row for pair in DISTINCT_COLUMNS for row in pair]
    assert not clean(rows, duplicates="near").reasons
    pages = [{"text": LONG, "url": "a"}, {"text": LONG.upper(), "url": "b"}]
    assert reasons(clean(pages, added_words=0)) == {1: "near_duplicate"}
    with pytest.raises(ValueError, match="`added_words` needs `duplicates=near`, got exact"):
        clean(pages, added_words=0, duplicates="exact")


def test_long_arrays_are_compared_in_full():
    arrays = [np.zeros(2000, int), np.eye(1, 2000, 1000, int)[0]]
    assert clean([{"text": "a", "mask": array} for array in arrays], "out.jsonl").written == 2


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({"question": "Why?", "id": 1}, {"id": 2, "question": "Why?"}, "duplicate"),
        (chat("a") | {"uuid": "x-1"}, chat("a") | {"uuid": "y-2"}, "duplicate"),
        ({"text": "Straße  1"}, {"text": "STRASSE 1\n"}, "near_duplicate"),
        ({"text": CHINESE}, {"text": "请问" + " ".join(CHINESE) + "谢谢"}, "near_duplicate"),
        ({"text": f"Well, {LONG} thanks"}, {"text": LONG}, "near_duplicate"),
    ],
    ids=lambda _: "",
)
def test_the_first_of_two_copies_stays(first, second, reason):
    result = clean([first, second], duplicates="near")
    assert bare(result.dataset) == [first] and reasons(result) == {1: reason}
    assert clean([first, second]).written == 1 + (reason != "duplicate")


def test_changed_words_count_only_if_asked():
    rows = [{"text": f"{SYSTEM} {end}"} for end in ("cat", "dog", "dog 7")]
    assert reasons(clean(rows, similarity=0.9)) == {1: "near_duplicate"}
    assert reasons(clean([row | {"k": "same"} for row in rows], columns=["k"])) == {1: "duplicate", 2: "duplicate"}


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["", " well", " well then", " 7"]), st.booleans())))
def test_it_keeps_what_comparing_all_pairs_would(picks):
    rows = [{"text": (str.upper if loud else str)(sentence(seed) + end)} for seed, end, loud in [(0, "", 0), *picks]]
    kept = []
    for row in rows:
        if not any(is_near_duplicate(content_of(each), content_of(row), CleanOptions()) for each in kept):
            kept.append(row)
    assert bare(clean(rows, duplicates="near").dataset) == kept


@pytest.mark.parametrize("ending", [str, lambda number: sentence(number, 1)], ids=["numbers", "words"])
def test_very_many_alike_rows_take_few_comparisons(ending, monkeypatch):
    compared = []
    monkeypatch.setattr(duplicates, "is_near_duplicate", lambda *pair: compared.append(1) or is_near_duplicate(*pair))
    rows = [{"text": f"{LONG} {ending(number)}"} for number in range(1500)]
    assert clean([*rows, {"text": rows[700]["text"].upper()}], duplicates="near").written == len(
        {row["text"] for row in rows}
    )
    assert len(compared) < 3 * len(rows)


def test_nothing_is_lost_and_each_fault_has_its_line():
    good = [{"prompt": sentence(seed), "completion": "007"} for seed in range(9)]
    bad = {
        '{"prompt": "cut sho': "malformed",
        '{"prompt": ': "malformed",
        "[1, 2]": "malformed",
        '"a": {"b": 1}': "malformed",
        '{"prompt": "a", "completion": 7}': "malformed",
        '{"prompt": "\\ud800", "completion": "a"}': "malformed",
        '{"messages": [{"role": "robot", "content": "a"}]}': "malformed",
        '{"prompt": "a", "chosen": "b", "rejected": "b"}': "malformed",
        '{"a": ' + "[" * 200 + "]" * 200 + "}": "malformed",
        '{"prompt": "a", "completion": " "}': "empty",
        '{"prompt": "a"}': "empty",
        "{}": "empty",
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": ""}]}': "empty",
    }
    path = write(Path("in.jsonl"), [good[0], *bad, *good[1:]])
    path.write_bytes(before := path.read_bytes() + b'{"prompt": "caf\xe9", "completion": "a"}')
    result = clean(path, "out.jsonl")
    assert reasons(result) == dict(enumerate(bad.values(), 2)) | {len(bad) + 10: "malformed"}
    assert bare(read("out.jsonl")) == good and result.read == len(before.splitlines())
    aside = read("out.dropped.jsonl")
    assert aside[0]["text"] == '{"prompt": "cut sho' and "not valid JSON" in aside[0]["cause"]
    assert read("out.jsonl")[1]["_provenance"] == {"source": "in.jsonl, line 15", "steps": ["clean"]}
    assert path.read_bytes() == before


def test_rows_from_python_are_checked_too():
    assert reasons(clean([{"text": "a"}, {1: "a"}, {"text": "\ud800"}, 7])) == dict.fromkeys((1, 2, 3), "malformed")


def test_a_row_with_other_columns_is_not_empty():
    rows = [{"question": sentence(seed), "answer": "a"} for seed in range(4)]
    rows += [{"question": "a", "right": "b"}, {"question": "b", "id": 1}, {"question": "c", "answer": ""}]
    assert reasons(clean(rows)) == {5: "empty", 6: "empty"}


def test_length_and_repetition(model_dir):
    texts = ["hello", "the cat sat on the mat " * 9, "hello world " + "x" * 400, "the dog sat on a car", "#$%&" * 10]
    rows = [{"text": text} for text in texts]
    result = clean(rows, min_chars=6, max_chars=400, max_repetition=0.92, max_tokens=40, model=model_dir)
    assert reasons(result) == {0: "too_short", 1: "too_long", 2: "too_long", 4: "too_long"}
    assert list(result.dropped())[-1]["cause"] == "41 tokens"  # with the EOS
    assert reasons(clean(rows[:4], max_repetition=0.5)) == {1: "repetition"}


def test_language():
    pytest.importorskip("py3langid")
    texts = ["The train leaves the station early in the morning.", "Der Zug verlässt den Bahnhof früh am Morgen."]
    rows = [{"text": text} for text in (*texts, CHINESE, "2 + 2 = 4")]
    assert reasons(clean(rows, languages=["en", "zh"])) == {1: "language"}


def test_overlap_with_an_evaluation_set():
    asked = [f"{OTHER} {sentence(seed, 20)} 5" for seed in (10, 11)]
    write("test.jsonl", [{"question": each, "answer": "ok"} for each in (*asked, "Why?")])
    prompts = [f"Well. {asked[0].upper()} Thanks", "why ?", f"{OTHER} {LONG} 5", asked[1][:-1] + "6", "Why not?"]
    result = clean([chat(each) for each in prompts], eval_sets=["test.jsonl"])
    assert [each["cause"] for each in result.dropped()] == ["with test.jsonl, line 1", "with test.jsonl, line 3"]


def test_the_command_needs_neither_torch_nor_transformers():
    write("in.jsonl", [{"text": "a"}, {"text": "A"}])
    command = [sys.executable, "-X", "importtime", "-m", "burnish", "data", "clean", "in.jsonl", "--output=out.jsonl"]
    command += ["--duplicates=near"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Read 2 rows, and wrote 1 to out.jsonl" in result.stdout and "1 near_duplicate" in result.stdout
    assert not {"torch", "transformers"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
