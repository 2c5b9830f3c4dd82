"""Labels and a run's jobs, as this release's studio wrote them."""

import shutil
from pathlib import Path

import pytest

from burnish.studio import jobs, pairs
from burnish.studio.labels import Labels
from burnish.studio.run_options import read_run_options
from burnish.studio.runs import Runs
from tests.curate.helpers import read, write


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("studio"), tmp_path / "studio"))


def test_labelling_goes_on_with_the_one_pair_that_is_left():
    labels, found = Labels(Path("labels.jsonl")), pairs.read({"dataset_name": "answers.jsonl"}, 0, 9).pairs
    assert [labels.decide(pair, pair.answers.index("übel")) for _, pair in found] == [False, False, False, True]
    rows = read("labels.jsonl")
    assert [(row["prompt"], row["chosen"], row["format_version"]) for row in rows] == [
        ("Question 0", "gut 0", 1),
        ("Question 1", "gut 1", 1),
        ("Question 3", "übel", 1),
    ]
    assert labels.get_decided_ids() == [pair.id for _, pair in found]
    assert labels.undo(found[2][1].id) == found[2][1]


def test_labels_of_a_later_format_are_not_added_to():
    write("later.jsonl", [read("labels.jsonl")[0] | {"format_version": 2}])
    with pytest.raises(ValueError, match="line 1: a later version"):
        Labels(Path("later.jsonl")).get_decided_ids()


def test_a_run_shows_its_jobs_and_takes_another():
    (run,) = Runs(Path("runs")).all()
    assert (run.name, run.kind, [job.state() for job in run.jobs]) == ("sft-1", "sft", ["stopped", "failed"])
    assert run.jobs[-1].why_failed() == "There is no file rows.jsonl."
    config = read_run_options(run)
    assert (config["learning_rate"], config["resume_from_checkpoint"]) == (1e-5, True)
    jobs.announce(jobs.claim(run.folder, "sft", config, None), pid=0).close(0, "It is over.")
    assert [job.record["format_version"] for job in jobs.jobs_in(run.folder)] == [1, 1, 1]
    assert Runs(Path("runs")).named("sft-1").state == "finished"
