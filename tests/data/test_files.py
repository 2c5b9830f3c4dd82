import gzip
import json

import pytest
from datasets import Dataset

from burnish.data import json_reader
from burnish.data.files import read_file
from burnish.data.rows import SOURCE, DataError, decoded_row
from burnish.data.sources import load_named
from tests.data.test_encoding import TALK, calling, encode

ROWS = [{"prompt": "agent; é?", "completion": "007"}, {"prompt": "a,\nb", "completion": "NA"}]
CSV = 'prompt,completion\n"agent; é?",007\n"a,\nb",NA\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_file(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff\n" + JSONL.replace("}\n", "}\r\n\r\n")),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.JSON", json.dumps({"data": ROWS})),
        ("a.jsonl.gz", gzip.compress(JSONL[:30].encode(), mtime=0) + gzip.compress(JSONL[30:].encode(), mtime=0)),
        ("a.CSV.GZ", gzip.compress(CSV.encode("utf-8-sig"), mtime=0)),
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("a.csv", 'My data\n\n Prompt ;COMPLETION;\n"agent; é?";007;\n"a,\nb";NA;\n'),
        ("a.csv", 'sep=;\r\nprompt;completion\r\n"agent; é?";007\r\n"a,\r\nb";NA\r\n'),
        ("a.csv", "Exported:,2024-01-01\n" + CSV),
        ("a.tsv", 'prompt\tcompletion\nagent; é?\t007\n"a,\nb"\tNA'),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, content):
    assert list(read(tmp_path, name, content).remove_columns(SOURCE)) == ROWS


@pytest.mark.parametrize("above", ["", "\n", "sep=;\n", "My data;\n;\n", "# Exported: today\n"])
def test_no_row_is_taken_for_a_header_whose_names_are_unknown(tmp_path, above):
    found = read(tmp_path, "a.csv", above + "sentence;act\nhow are you;question\nit is 7;output\n")
    assert found.remove_columns(SOURCE)[:] == {"sentence": ["how are you", "it is 7"], "act": ["question", "output"]}


def test_lists_survive_a_csv_file_that_datasets_wrote(tmp_path):
    rows = [{"messages": TALK, "completions": ["it's a", 'b" "c'], "labels": [True, False], "nums": [-1, 20]}]
    Dataset.from_list(rows).to_csv(tmp_path / "a.csv")
    found = read_file(tmp_path / "a.csv").remove_columns(SOURCE)
    assert [decoded_row(row, found.features) for row in found] == rows


def test_only_a_list_in_a_column_of_lists_is_parsed(tmp_path):
    found = read(tmp_path, "a.csv", 'Text,Labels,Images\n[1],positive,"[""a.png""]"\n').remove_columns(SOURCE)
    assert decoded_row(found[0], found.features) == {"text": "[1]", "labels": "positive", "images": ["a.png"]}


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_the_files_of_a_folder_read_as_they_do_alone(tmp_path, suffix):
    for name, value in (("train-1", "007"), ("train-2", "NA"), ("test", "2024-01-01")):
        text = f"Prompt;answer\np;{value}\n" if suffix == "csv" else json.dumps({"Prompt": "p", "answer": value})
        (tmp_path / f"{name}.{suffix}").write_text(text)
    train, test = (load_named(str(tmp_path), split, False, ()).remove_columns(SOURCE) for split in ("train", "test"))
    assert train[:] == {"prompt": ["p", "p"], "answer": ["007", "NA"]}
    assert list(test["answer"]) == ["2024-01-01"]


@pytest.mark.parametrize("streaming", [False, True])
def test_parquet(tmp_path, streaming):
    path = tmp_path / "a.parquet"
    Dataset.from_list(ROWS).rename_column("prompt", "Prompt").to_parquet(path)
    expected = [row | {SOURCE: f"{path}, row {index}"} for index, row in enumerate(ROWS)]
    assert list(read_file(path, streaming=streaming)) == expected
    Dataset.from_dict({"text": ["a"], "Text": ["b"]}).to_parquet(path)
    with pytest.raises(DataError, match="`text` appears twice, as `text` and `Text`"):
        read_file(path, streaming=streaming)


def test_text_file_has_a_row_for_each_nonblank_line(tmp_path):
    dataset = read(tmp_path, "a.txt", '\ufeff007\r\n\r\n  "a", b\u2028c \n \n{"text": 1}')
    assert list(dataset["text"]) == ["007", '  "a", b\u2028c ', '{"text": 1}']
    assert dataset[2][SOURCE].endswith("a.txt, line 5")


@pytest.mark.parametrize("wrapper", ["{}", '{{"data": {}}}'])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_list_of_rows_may_exceed_the_row_limit(tmp_path, monkeypatch, name, wrapper):
    for constant, value in (("MAX_ROW_SIZE", 200), ("_MAX_READ_SIZE", 100), ("_MIN_READ_SIZE", 50)):
        monkeypatch.setattr(json_reader, constant, value)
    assert list(read(tmp_path, name, wrapper.format(json.dumps(ROWS * 20))).remove_columns(SOURCE)) == ROWS * 20


def test_nested_values_arrive_exactly(tmp_path, tokenizer):
    lines = [calling(x=1, day="2024-01-01", y=None), calling(x=0.3), {"text": "42"}]
    texts = tokenizer.batch_decode(list(encode(read(tmp_path, "a.jsonl", json.dumps(lines)), tokenizer)["input_ids"]))
    assert '{"x": 1, "day": "2024-01-01", "y": null}' in texts[0]
    assert '{"x": 0.3}' in texts[1]
    assert texts[2] == "42<|end|>"


@pytest.mark.parametrize("notation", [json.dumps, repr])
def test_messages_in_a_csv_cell(tmp_path, tokenizer, notation):
    cell = notation(TALK).replace('"', '""')
    found = encode(read(tmp_path, "a.csv", f'messages\n"{cell}"\n'), tokenizer)
    assert found[0] == encode([{"messages": TALK}], tokenizer)[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "a.jsonl has no rows"),
        ("a.csv", "prompt,completion\n", "a.csv has no rows"),
        ("a.jsonl", JSONL + '\n{"prompt": "a"\n' + JSONL, "line 4: this is not valid JSON"),
        ("a.jsonl", JSONL + "7\n", "line 3: a row must be a JSON object"),
        ("a.jsonl", JSONL + '{"prompt": "\\ud800"}', "line 3: `prompt` has half of a surrogate pair"),
        ("a.jsonl", JSONL + '{"prompt": "a", "completion": 7}', "a.jsonl, line 3: `completion` must be text"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", CSV.encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", CSV + "a,b,c\n", "line 5: 3 cells for 2 columns"),
        ("a.csv", CSV + '"a,b\n', "line 5: unexpected end of data"),
        ("a.csv", CSV + "a,\n", "a.csv, line 5: `completion` is missing"),
        ("a.csv", "text,text\na,b\n", "the column `text` appears twice"),
        ("a.csv", "question,answer\na,b\n", r"a.csv: SFT needs .* Its columns are: question, answer\.$"),
        ("a.csv", CSV.encode("utf-16"), "line 1: this is not UTF-8"),
        ("a.csv", "My data\nsentence,act\n", r"line 2: 2 cells for 1 columns \(My data\)"),
        ("a.csv", "instruction,output,history\na,b,none\n", "line 2: `history` must be a list of pairs"),
        ("a.jsonl", "// a note\n" + JSONL, "line 1: this is not valid JSON .* found '// a note'"),
        ("a.jsonl", '{"_source": {"text": "a"}}', "line 1: the column name `_source` is reserved"),
        ("a.json", json.dumps(ROWS).replace("}, {", "} {"), "line 1: this is not valid JSON .Expecting ',' or ']'"),
        ("a.jsonl.gz", JSONL, "a.jsonl.gz: this is not a complete gzip file"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "a.jsonl.gz: this is not a complete gzip file"),
        ("a.parquet.gz", "no", "cannot read this kind of file"),
        ("a.parquet", "no", "not a whole Parquet file"),
        ("a.xlsx", "no", "cannot read this kind of file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_line_and_cause(tmp_path, tokenizer, name, content, message):
    with pytest.raises(DataError, match=message):
        encode(read(tmp_path, name, content), tokenizer)
