"""Files, directories, cached datasets and streams give the same values, in bounded memory."""

import base64
import gzip
import json
import pickle
import random
from itertools import islice

import datasets
import pandas as pd
import pytest

from burnish.cli.arguments import DataArguments
from burnish.cli.sources import load_mixture, load_splits
from burnish.curate import convert
from burnish.data import files, text_files
from burnish.data.rows import SOURCE, DataError, decoded_row
from burnish.data.sources import load_named
from tests.curate.helpers import assert_peak_memory, bare, write

ROWS = [
    {"prompt": "007", "when": "2024-01-01", "answer": "NA", "meta": {"truth": "1", "big": 2**70}},
    {"prompt": "1e3", "when": "2024-01-02", "answer": 0.3, "meta": {"truth": "2", "steps": [0.3, None]}},
]
CARD = "---\nconfigs:\n- config_name: default\n  data_files: {name}\n{options}---\n"


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


@pytest.fixture
def small_batches(monkeypatch):
    """Each row is a batch, and any data is too large for memory."""
    monkeypatch.setattr(files, "_MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(files, "_BATCH_SIZE", 0)


def decode_rows(dataset, max_rows=None):
    rows = (decoded_row(row, dataset.features) for row in islice(dataset, max_rows))
    return [{name: value for name, value in row.items() if value is not None and name != SOURCE} for row in rows]


def load_train(**options):
    return load_splits(DataArguments(**options), evaluates=False)[0]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, ROWS)), "", ROWS),
        ("a.json", json.dumps({"version": [1], "rows": ROWS}), "  field: rows\n", ROWS),
        ("a.txt", "007\n\nNA\n", "", [{"text": "007"}, {"text": "NA"}]),
        ("a.csv", "q,a\n007,NA\n", "", [{"q": "007", "a": "NA"}]),
        ("a.csv", "q:a\n007:é,\n".encode("cp1252"), "  sep: ':'\n  encoding: cp1252\n", [{"q": "007", "a": "é,"}]),
        ("a.csv", "007,NA\n", "  column_names: [q, a]\n", [{"q": "007", "a": "NA"}]),
        (
            "a.csv",
            "q,n,label\nNA,007,good\n",
            "dataset_info:\n  features:\n  - {name: q, dtype: string}\n  - {name: n, dtype: int64}\n"
            "  - {name: label, dtype: {class_label: {names: [bad, good]}}}\n",
            [{"q": "NA", "n": 7, "label": 1}],
        ),
    ],
    ids=["jsonl", "field", "txt", "csv", "delimiter", "pandas options", "declared types"],
)
def test_directory_with_a_card_infers_no_types(tmp_path, name, content, options, expected, streaming):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (tmp_path / "README.md").write_text(CARD.format(name=name, options=options))
    assert decode_rows(load_named(str(tmp_path), "train", streaming, ())) == expected
    if not streaming:
        assert bare(decode_rows(convert(tmp_path).dataset)) == expected


def test_split_expressions(tmp_path):
    (tmp_path / "train.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode()))
    write(tmp_path / "test.jsonl", ROWS[:1])
    for split, indices in (("test+train", [0, 0, 1]), ("train[50%:]+test", [1, 0]), ("all", [0, 1, 0])):
        assert decode_rows(load_named(str(tmp_path), split, False, ())) == [ROWS[index] for index in indices]
    with pytest.raises(DataError, match="has no split `dev`, only: train, test"):
        load_named(str(tmp_path), "dev", False, ())


def test_curation_continues_after_a_bad_line_in_a_directory(tmp_path):
    write(tmp_path / "train.jsonl", [ROWS[0], "{x", ROWS[1]])
    result = convert(tmp_path)
    assert result.written == 2 and [row["source"] for row in result.dropped()] == [f"{tmp_path}/train.jsonl, line 2"]


@pytest.mark.usefixtures("small_batches")
def test_large_data_is_cached_on_disk_until_its_file_changes(tmp_path, monkeypatch):
    rows = [*ROWS, {"prompt": "c", "tags": ["x"]}]
    path = write(tmp_path / "a.jsonl", rows)
    dataset = files.read_file(path)
    assert dataset.cache_files and decode_rows(dataset) == rows
    with monkeypatch.context() as patch:
        patch.delattr(files, "read_records")
        assert files.read_file(path)._fingerprint == dataset._fingerprint
    write(path, [{"prompt": "007", "tags": [0.3], "n": 1}, {"prompt": "b", "n": "x"}])
    plain = load_mixture([str(path)], streaming=False)
    assert plain.cache_files
    assert list(plain) == [{"prompt": "007", "tags": [0.3], "n": 1}, {"prompt": "b", "tags": None, "n": "x"}]


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize(
    ("late_row", "message"),
    [
        ("{x", "this is not valid JSON"),
        ({"prompt": "a", "tools": []}, "`tools` is absent from the first rows"),
        ({"prompt": 7}, "`prompt` is not a string, unlike in the first rows"),
    ],
)
def test_stream_reads_a_row_only_when_it_is_reached(tmp_path, late_row, message):
    path = write(tmp_path / "a.jsonl", [{"prompt": "007", "n": None}, {"prompt": "NA", "n": 7}, late_row])
    stream = pickle.loads(pickle.dumps(files.read_file(path, streaming=True)))
    assert decode_rows(stream, 2) == [{"prompt": "007"}, {"prompt": "NA", "n": 7}]
    with pytest.raises(DataError, match=f"a.jsonl, line 3: {message}"):
        list(stream)


@pytest.mark.usefixtures("small_batches")
def test_stream_takes_columns_from_each_file(tmp_path):
    for index, row in enumerate(ROWS):
        write(tmp_path / f"train-{index}.jsonl", [row | {f"extra{index}": 1}])
    stream = load_named(str(tmp_path), "train", True, ())
    assert decode_rows(stream) == [ROWS[0] | {"extra0": 1}, ROWS[1] | {"extra1": 1}]
    assert stream.num_shards == 2


def test_streams_of_different_types_are_mixed_exactly(tmp_path):
    paths = [str(write(tmp_path / f"{index}.jsonl", [row])) for index, row in enumerate(ROWS)]
    assert decode_rows(load_train(datasets=paths, dataset_streaming=True)) == ROWS
    assert list(load_mixture(paths, streaming=True)) == ROWS


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_nested_columns(tmp_path, suffix, streaming):
    rewards = [{"ground_truth": "007", "scores": [1, 2]}, {"ground_truth": "NA", "scores": [3]}]
    rows = [{"q": "a", "reward_model": reward, "x.y": "z"} for reward in rewards]
    path = tmp_path / f"a.{suffix}"
    if suffix == "jsonl":
        write(path, rows)
    else:
        getattr(pd.DataFrame(rows), f"to_{suffix}")(path, index=False)
    columns = ["prompt=q", "solution=reward_model.ground_truth", "last=Reward_Model.scores.-1", "dotted=x.y"]
    expected = [
        {"prompt": "a", "solution": truth, "last": last, "dotted": "z"} for truth, last in (("007", 2), ("NA", 3))
    ]
    options = {"dataset_name": str(path), "dataset_streaming": streaming}
    results = [decode_rows(load_train(**options, dataset_columns=columns))]
    results += [] if streaming else [bare(convert(path, dataset_columns=columns).dataset)]
    for actual in results:
        assert all(row.pop("reward_model") for row in actual) and actual == expected
    with pytest.raises(DataError, match=r"has no value at `reward_model\.truth`"):
        load_train(**options, dataset_columns=["solution=reward_model.truth"])


@pytest.mark.parametrize("streaming", [False, True])
def test_mapped_columns_keep_exact_values(tmp_path, streaming):
    path, columns = write(tmp_path / "a.jsonl", ROWS), ["prompt=when", "when=prompt", "copy=when", "big=meta.big"]
    actual = decode_rows(load_train(dataset_name=str(path), dataset_columns=columns, dataset_streaming=streaming))
    expected = [row | {"prompt": row["when"], "when": row["prompt"], "copy": row["when"]} for row in ROWS]
    assert actual == [expected[0] | {"big": 2**70}, expected[1]]


@pytest.mark.parametrize(
    ("name", "prefix", "line_number"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "', 2),
        ("a.json", '[{"text": "', 1),
        ("a.csv", "text\n", 2),
        ("a.txt", "", 1),
    ],
)
def test_200_megabyte_line_is_rejected_in_bounded_memory(tmp_path, name, prefix, line_number):
    path = tmp_path / name
    with path.open("w") as file:
        file.write(prefix + "x" * (2**26 + 1) * (".json" in name))
        file.truncate(200 * 10**6)
    message = f"{name}, line {line_number}: the row has more than 67,108,864 characters"
    with assert_peak_memory(max_megabytes=160), pytest.raises(DataError, match=message):
        files.read_file(path)
    path.unlink()


@pytest.mark.parametrize(("name", "prefix", "item"), [("a.jsonl", '{"a": [', "0,"), ("a.csv", "text\n", ",")])
def test_row_of_too_many_values_is_rejected(tmp_path, name, prefix, item):
    (tmp_path / name).write_text(prefix + item * (2**22 + 1))
    with pytest.raises(DataError, match="the row has more than 4,194,304 values"):
        files.read_file(tmp_path / name)


def test_too_many_columns_are_rejected(tmp_path):
    path = write(tmp_path / "a.jsonl", [{f"{row}.{column}": 1 for column in range(50)} for row in range(100)])
    with pytest.raises(DataError, match="more than 4,096 columns"):
        files.read_file(path)


@pytest.mark.parametrize(
    ("name", "unit"),
    [("a.jsonl.gz", b'{"text": "a"}\n'), ("a.csv.gz", b"\n"), ("a.txt.gz", b"x")],
    ids=["jsonl", "csv", "txt"],
)
def test_gzip_bomb_is_rejected_in_bounded_memory(tmp_path, name, unit):
    (tmp_path / name).write_bytes(gzip.compress(unit * (2**20 // len(unit))) * 1000)
    with assert_peak_memory(max_megabytes=8), pytest.raises(DataError, match="more than 200 times its size"):
        files.read_file(tmp_path / name)


def test_gzip_bomb_after_valid_rows_ends_curation(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_PROBED_GZIP_SIZE", -1)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"text\n" + b"row\n" * 100 + b"x" * 2**23))
    with pytest.raises(DataError, match="more than 200 times its size"):
        convert(tmp_path / "a.csv.gz")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv.gz"])
def test_row_with_a_large_base64_image_is_read(tmp_path, name):
    image = base64.b64encode(random.Random(0).randbytes(4 * 2**20)).decode()
    text = json.dumps({"image": image}) if name == "a.jsonl" else f"image\n{image}\n"
    (tmp_path / name).write_bytes(text.encode() if name == "a.jsonl" else gzip.compress(text.encode(), 1))
    assert files.read_file(tmp_path / name)[0]["image"] == image
