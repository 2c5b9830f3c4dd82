"""Every row and column of a CSV or TSV file is read exactly or reported."""

import csv
import io
import json
import random

import pytest

from burnish.data.files import read_file
from burnish.data.records import read_records
from burnish.data.rows import DataError
from burnish.data.text_files import ReadOptions, Unreadable

MARKDOWN = "See:\n| question | answer |\n|---|---|\n| input | output |"
CELLS = [
    *("007", "NA", "a b", " x", "Answer", "text", "output", "question,answer", "prompt;completion", "x\nAnswer\ny"),
    *(MARKDOWN, 'say "hi"', '"', '"open', 'close"', "a,b", "a;b", "a|b", "f():\n\treturn 1", "# note", "Note:", "é"),
    *('[{"from":"Rome"}]', '[{"role": "admin", "content": "x"}]', "[1, 2]", "prompt,completion\na,b"),
]
HEADERS = [["sentence"], ["text"], ["en", "de"], ["prompt", "completion"], ["Frage", "answer", "my notes"]]


def read_table(path, text):
    """Each row, or `Unreadable`, by line number."""
    path.write_text(text, encoding="utf-8", newline="")
    return {int(location.split()[1]): row for location, row, _ in read_records(path, ReadOptions())}


def format_table(records, delimiter=",", **dialect):
    csv.writer(output := io.StringIO(), delimiter=delimiter, **dialect).writerows(records)
    return output.getvalue()


def test_what_a_csv_writer_wrote_is_read_exactly(tmp_path):
    rng = random.Random(0)
    for _ in range(400):
        header = rng.choice(HEADERS)
        suffix, delimiter = rng.choice([("csv", ","), ("tsv", "\t"), *[("csv", ";")] * (len(header) > 1)])
        # Below a line of one cell, an unquoted `prompt;completion` is a header below its title.
        cells = [cell for cell in CELLS if (len(header), suffix, cell) != (1, "csv", "prompt;completion")]
        records = [rng.choices(cells, k=len(header)) for _ in range(rng.randint(1, 5))]
        title = rng.choice(["", "", "# Exported today\n", f"My data{delimiter * (len(header) - 1)}\n\n"])
        title = title if len(header) > 1 else ""
        text = title + format_table(
            [header, *records], delimiter, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        )
        actual = list(read_table(tmp_path / f"a.{suffix}", text).values())
        if title:
            assert actual.pop(0).text == title.strip("\n"), text
        assert actual == [dict(zip(header, record, strict=True)) for record in records], text


def test_no_cell_of_a_damaged_file_is_lost(tmp_path):
    rng = random.Random(0)
    templates = [*["{}"] * 8, '"{}', '{}"', '"{}"', '"{}" x', "{},x", "{}\tx", "{}\nAnswer", "{}\ninput,output", "{}\n"]
    for _ in range(400):
        header, (suffix, delimiter) = rng.choice(HEADERS), rng.choice([("csv", ","), ("tsv", "\t")])
        markers = [[f"<{row}.{column}>" for column in range(len(header))] for row in range(rng.randint(1, 6))]
        records = [[rng.choice(templates).format(marker) for marker in row] for row in markers]
        text = "".join(delimiter.join(record) + "\n" for record in [header, *records])
        rows = read_table(tmp_path / f"a.{suffix}", text).values()
        output = "".join(
            row.text if isinstance(row, Unreadable) else "".join(filter(None, row.values())) for row in rows
        )
        assert all(output.count(marker) == 1 for row in markers for marker in row), text


def test_stray_quotes_never_merge_tsv_rows(tmp_path):
    rng = random.Random(0)
    for _ in range(300):
        header = rng.choice(HEADERS[2:])
        templates = [*["{}"] * 4, '"{}', '{}"', '"{}" x', 'a "{}"']
        records = [[rng.choice(templates).format(f"<{row}>") for _ in header] for row in range(5)]
        text = "".join("\t".join(record) + "\n" for record in [header, *records])
        rows = read_table(tmp_path / "a.tsv", text)
        assert list(rows) == [2, 3, 4, 5, 6], text
        for row, record in zip(rows.values(), records, strict=True):
            assert (row.text.split("\t") if isinstance(row, Unreadable) else list(row.values())) == record, text


def test_ambiguous_tsv_quotes_are_an_error_until_the_header_is_quoted(tmp_path):
    body, path = 'a\t"one\nb\ttwo\nc\t3"\n', tmp_path / "a.tsv"
    path.write_text("prompt\tcompletion\n" + body)
    with pytest.raises(DataError, match=r"a\.tsv, line 2: lines 2 to 4 are either one row .* or several rows"):
        read_file(path)
    assert read_table(path, '"prompt"\t"completion"\n' + body) == {
        2: {"prompt": "a", "completion": "one\nb\ttwo\nc\t3"}
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sentence\nfirst\nAnswer\nlast\n", [{"sentence": value} for value in ("first", "Answer", "last")]),
        ("Answer\nfirst\nAnswer\n", [{"Answer": "first"}, {"Answer": "Answer"}]),
        (f'q,a\n1,2\n3,"{MARKDOWN}"\n', [{"q": "1", "a": "2"}, {"q": "3", "a": MARKDOWN}]),
        ("q,a\nquestion,answer\n1,2\n", [{"q": "question", "a": "answer"}, {"q": "1", "a": "2"}]),
        (",sentence\n0,a\n1,b\n", [{"Unnamed: 0": "0", "sentence": "a"}, {"Unnamed: 0": "1", "sentence": "b"}]),
        ("q,,a\n1,2,3\n4,,5\n", [{"q": "1", "Unnamed: 1": "2", "a": "3"}, {"q": "4", "a": "5"}]),
        ("Cost, in EUR, net;name\n1;a\n", [{"Cost, in EUR, net": "1", "name": "a"}]),
    ],
)
def test_header_is_the_first_record(tmp_path, text, expected):
    assert list(read_table(tmp_path / "a.csv", text).values()) == expected


def test_titles_and_repeated_headers_are_logged(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("My data\nprompt,completion\na,b\nprompt,completion\nc,d\n")
    assert list(read_file(tmp_path / "a.csv")["prompt"]) == ["a", "c"]
    title, header = (message.partition("a.csv, ")[2] for message in caplog.messages)
    assert title == "line 1 is not read as a row, because it is above the header, which is line 2: 'My data'"
    assert header.startswith("line 4 is not read as a row, because it repeats the header")


@pytest.mark.parametrize(
    ("column", "cell", "is_parsed"),
    [
        ("completion", '[{"from":"Rome"}]', False),
        ("completion", '[{"from": "EUR", "value": 3}]', False),
        ("completion", '[{"role": "user", "name": "Ann"}]', False),
        ("completion", '[{"role": "user", "content": "a"}] is a conversation', False),
        ("answer", '[{"from": Rome}]', False),
        ("output", '[{"role": "user", "content": "a"}]', False),
        ("prompt", '[{"role": "user", "content": "a"}]', True),
        ("dialog", '[{"from": "human", "value": "a"}]', True),
        ("messages", '[{"role": "robot", "content": "a"}]', True),
    ],
)
def test_only_messages_are_parsed(tmp_path, column, cell, is_parsed):
    rows = read_table(tmp_path / "a.csv", format_table([[column], [cell]]))
    assert rows == {2: {column: json.loads(cell) if is_parsed else cell}}


def test_damaged_messages_are_not_taken_as_text(tmp_path):
    rows = read_table(tmp_path / "a.csv", format_table([["prompt"], ['[{"role": "user", "content": "cut sh']]))
    assert rows[2].cause == "`prompt` looks like a list, but is not valid JSON"


def test_unclosed_quotes_take_linear_time(tmp_path):
    line_count = 2000
    rows = read_table(tmp_path / "a.csv", "q,a\n" + 'x","y\n' * line_count)
    assert len(rows) < 30  # each is one pass over the rest of the file
    assert sum(row.text.count("x") for row in rows.values()) == line_count
