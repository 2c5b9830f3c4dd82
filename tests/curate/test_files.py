"""Inputs stay as they are, outputs are new and whole, and values arrive as they left."""

import csv
import datetime
import json
import os
from pathlib import Path

import pytest
from datasets import ClassLabel, Dataset, Features, Value
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.cli import main
from burnish.curate import clean, compare, convert, destination
from burnish.curate.reading import Source
from burnish.data import json_reader
from burnish.data.files import read_file
from burnish.data.records import read_records
from burnish.data.rows import decoded_row
from burnish.data.text_files import ReadOptions
from tests.curate.helpers import bare, read, reasons, write

TRICKY = [
    {"text": "007", "n": 2**70, "when": "2024-01-01", "calls": [{"a": 0.3}, {"b": None, "a": "1"}]},
    {"text": "NA", "n": 1.0, "=x": "=1+1", "calls": [], "cell": '[{"role": "user"}]'},
    {"text": "'-a\r\nb\u2028\0", "n": "2", "=x": "", "when": " @b", "cell": "'quoted"},
]
TEXT = st.text(st.characters(exclude_categories=["Cs"]), max_size=5)
VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner | st.none(), max_size=2) | st.dictionaries(TEXT, inner | st.none(), max_size=2),
    max_leaves=4,
)


def exactly(rows):
    return [{name: json.dumps(value) for name, value in row.items() if value is not None} for row in bare(rows)]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet", "jsonl.gz", "csv.gz"])
def test_values_survive_each_kind_of_file(suffix):
    convert(write("in.jsonl", TRICKY), f"out.{suffix}")
    convert(f"out.{suffix}", "back.jsonl")
    back = read("back.jsonl")
    assert exactly(back) == exactly(TRICKY) and [len(row) - 1 for row in back] == list(map(len, TRICKY))
    assert back[2]["_provenance"] == {"source": "in.jsonl, line 3", "steps": ["convert", "convert"]}
    trained_on = read_file(Path(f"out.{suffix}")).remove_columns("_source")
    assert exactly(decoded_row(row, trained_on.features) for row in trained_on) == exactly(TRICKY)


@settings(max_examples=25)
@given(st.lists(st.dictionaries(st.sampled_from("ab"), VALUES, min_size=1), min_size=1, max_size=3))
def test_any_values_survive(tmp_path_factory, rows):
    for name in ("a.csv", "a.parquet"):
        output = convert(rows, tmp_path_factory.mktemp("any") / name).output
        assert exactly(item.row for item in Source(output)) == exactly(rows)


def test_no_cell_is_a_formula():
    convert([{"=a": "=cmd()", "b": "\t+1", "c": "-x", "d": -1, "e": "@f\r"}], "out.csv")
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        header, cells = csv.reader(file)
    assert (header[0], cells[:5]) == ("'=a", ["'=cmd()", "'\t+1", "'-x", "-1", '"@f\\r"'])


def test_a_dataset_keeps_its_types_and_gets_no_nulls():
    features = Features(kind=ClassLabel(names=["a", "b"]), raw=Value("binary"), day=Value("date32"), n=Value("int8"))
    typed = Dataset.from_list([{"kind": 1, "raw": b"\xff", "day": datetime.date(2024, 1, 2), "n": 3}], features)
    found = clean(typed, "out.parquet").dataset.remove_columns("_provenance")
    assert found.features == features and found[0] == typed[0]
    with pytest.raises(ValueError, match=r"dataset, row 0: it holds bytes.*Parquet"):
        clean(typed, "out.jsonl")
    rows = [{"calls": [{"a": 1}]}, {"calls": [{"b": "x"}]}]
    for name, dataset in (("a", Dataset.from_list(rows)), ("b", Dataset.from_list(rows).to_iterable_dataset())):
        assert bare(read(convert(dataset, f"{name}.jsonl").output)) == rows


@pytest.mark.parametrize("output", ["in.jsonl", "sub/../in.jsonl", "link.jsonl", "hard.jsonl", "old.jsonl", "to.jsonl"])
def test_nothing_is_overwritten(output):
    Path("sub").mkdir()
    files = [write(Path(name), [{"text": "a"}] * 2) for name in ("in.jsonl", "old.jsonl", "to.dropped.jsonl")]
    Path("link.jsonl").symlink_to("in.jsonl")
    os.link("in.jsonl", "hard.jsonl")
    before = set(Path().iterdir())
    with pytest.raises(SystemExit, match=r"would change the input|exists already"):
        main(["data", "clean", "in.jsonl", "--output", output])
    assert set(Path().iterdir()) == before and all(read(each) == [{"text": "a"}] * 2 for each in files)


def test_an_output_appears_whole_or_not_at_all(monkeypatch):
    def rows(middle):
        yield from [{"text": "a"}] * 2
        middle()

    with pytest.raises(ZeroDivisionError):
        convert(rows(lambda: 1 / 0), "out.jsonl")
    with pytest.raises(ValueError, match="Another command is writing"):
        convert(rows(lambda: convert([{"text": "b"}], "out.jsonl")), "out.jsonl")
    assert not list(Path().iterdir())
    with pytest.raises(FileExistsError):
        convert(rows(lambda: write("late.jsonl", ["theirs"])), "late.jsonl")
    assert Path("late.jsonl").read_text() == "theirs\n"

    move = destination._move
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # stopped between its two files
        patch.setattr(destination, "_move", lambda draft, path: move(draft, path) if "dropped" in path.name else 1 / 0)
        clean(rows(list), "out.jsonl")
    assert clean(rows(list), "out.jsonl").written == len(read("out.dropped.jsonl")) == 1
    assert sorted(map(str, Path().iterdir())) == ["late.jsonl", "out.dropped.jsonl", "out.jsonl"]


def test_a_broken_csv_line_takes_no_other_with_it():
    Path("in.csv").write_text('Title\nPrompt;completion\na;007\nb;c;d\n"open;x\ne;NA\n"f\ng";h\ni;\n')
    result = clean("in.csv")
    assert reasons(result) == {1: "header", 4: "malformed", 5: "malformed", 9: "empty"}
    assert list(result.dataset["completion"]) == ["007", "NA", "h"]


@pytest.mark.parametrize("chunk", [1, 7, 2**16])
def test_json_reads_alike_wherever_its_chunks_end(chunk, monkeypatch):
    monkeypatch.setattr(json_reader, "_MIN_READ_SIZE", chunk)
    Path("list.json").write_text(json.dumps(TRICKY, indent=1))
    assert [row for _, row, _ in read_records(Path("list.json"), ReadOptions())] == TRICKY
    blocks = [json.dumps(TRICKY[0], indent=1), '{\n "a": [\n  {"b": 1}\n ],,\n}', "12345", json.dumps(TRICKY[1])]
    found = [row for _, row, _ in read_records(write(Path("blocks.jsonl"), blocks), ReadOptions())]
    assert [getattr(row, "text", row) for row in found] == [TRICKY[0], *blocks[1:3], TRICKY[1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("clean in.jsonl", "with `--output`"),
        ("clean none.jsonl --output a.jsonl", "no file none.jsonl"),
        ("clean in.jsonl --output a.xlsx", "must end in one of"),
        ("clean in.jsonl --output a.jsonl --max-char 3", "Did you mean `--max_chars`"),
        ("clean in.jsonl --output a.jsonl --max_chars many", "`max_chars` takes a whole number, not 'many'"),
        (
            "clean in.jsonl --output a.jsonl --min_chars 1e3",
            "No row is left.*1 too_short. The first is in.jsonl, line 1",
        ),
        ("clean in.jsonl --output a.jsonl --dropped ./a.jsonl", "named for two things"),
        ("clean in.jsonl --output a.jsonl --store in.jsonl", "a file of its own"),
        ("convert in.jsonl --output a.jsonl --columns prompt=q", "no column `q`. The columns are: text, b"),
        ("convert in.jsonl --output a.jsonl --columns text=b", "a column `text` already"),
        ("select in.jsonl --output a.jsonl --count 1 --weights quality=1", "No row has a score"),
        ("score in.jsonl --output a.jsonl --model ./none", "no model folder"),
        ("synthesize in.jsonl --output a.jsonl --model m --make pairs", "Ranking needs"),
        ("plan x --model m --base_url http://me:secret@127.0.0.1/v1", "takes no password"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(arguments, message):
    write("in.jsonl", [{"text": "a", "b": 1}])
    with pytest.raises(SystemExit, match=message):
        main(["data", *arguments.split()])
    assert list(Path().iterdir()) == [Path("in.jsonl")]


def test_compare(capsys):
    old = [{"prompt": name, "completion": "a"} for name in ("same", "same", "edited", "gone\x1b[2J")]
    new = [{"prompt": "new", "completion": "a"}, {"prompt": "Edited", "completion": "b"}, old[0], "{"]
    main(["data", "compare", write("old.jsonl", old), write("new.jsonl", new)])
    shown = capsys.readouterr().out
    assert "1 rows are the same, 1 changed, 2 removed and 1 added." in shown and "\x1b" not in shown
    main(["data", "compare", "old.jsonl", "new.jsonl", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["first"]["repeated"], found["second"]["malformed"]) == (1, 1)
    assert found["changed_columns"] == {"prompt": 1, "completion": 1}

    renamed = compare("old.jsonl", convert("old.jsonl", columns={"x": "completion", "y": "prompt"}).dataset)
    assert (renamed.changed, renamed.removed, renamed.added) == (4, 0, 0)
    assert compare([{"id": 1, "text": "a"}], [{"id": "1", "text": "b"}], key="id").changed == 1
