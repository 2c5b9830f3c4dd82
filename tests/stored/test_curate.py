"""Curated files, a store of scores and a working folder, as this release wrote them."""

import shutil
from pathlib import Path

import pytest

from burnish import curate
from tests.curate.conftest import server  # noqa: F401
from tests.curate.helpers import bare, last_text, read, write

ROWS = [
    {"prompt": "=1+1", "completion": "007", "extra": {"a": 0.3}},
    {"prompt": "Größe?", "completion": "NA", "extra": [1]},
]
STEPS = ["clean", "score(judge_model='judge', metrics=['quality'])"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("curate"), tmp_path / "curate"))


@pytest.mark.parametrize("name", ["scored.jsonl", "scored.csv", "scored.parquet"])
def test_a_curated_file_goes_on_with_its_values_scores_and_provenance(name):
    curate.select(name, "worst.jsonl", count=2, weights={"quality": -1})
    rows = read("worst.jsonl")[::-1]
    assert bare(rows) == ROWS
    assert [row["_scores"]["quality"] for row in rows] == [0.9, 0.4]
    provenance = rows[1]["_provenance"]
    assert (provenance["source"], provenance["steps"][:2]) == ("rows.jsonl, line 2", STEPS)
    assert provenance["model_made"] == {"quality": "judge"}


def test_a_row_of_a_later_format_is_set_aside():
    first, second = read("scored.jsonl")
    second["_provenance"]["format_version"] = 2
    (dropped,) = curate.convert(write("later.jsonl", [first, second])).dropped()
    assert dropped["cause"] == "a later version of Burnish wrote it"


def test_a_store_is_read_and_added_to():
    pytest.importorskip("sqlalchemy")
    curate.convert("scored.csv", "more.jsonl", store="scores.sqlite")
    sql = "SELECT dataset, source, name, value, model FROM burnish_scores JOIN burnish_rows USING (dataset, position)"
    found = [tuple(row.values()) for row in curate.query("scores.sqlite", sql)]
    scores = [("rows.jsonl, line 1", "quality", 0.9, "judge"), ("rows.jsonl, line 2", "quality", 0.4, "judge")]
    datasets = ("/data/scored.jsonl", str(Path("more.jsonl").resolve()))
    assert sorted(found) == sorted((dataset, *each) for dataset in datasets for each in scores)


def test_a_working_folder_is_resumed_without_asking_again(server):  # noqa: F811
    server.speak = lambda request: "new answer"
    curate.synthesize("rows.jsonl", "answers.jsonl", **server.options)
    answers = [row["completion"][0]["content"] for row in read("answers.jsonl")]
    assert answers == ["stored answer", "new answer", "stored answer"]
    assert list(map(last_text, server.requests)) == ["Größe?"]
    assert not Path(".answers.jsonl.partial").exists()
