"""The folder of a `burnish run` as release 0.1 wrote it, without its checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset

pytest.importorskip("sqlalchemy")

from burnish import GRPOConfig
from burnish.cli import main
from burnish.cluster.drawing import Drawing
from burnish.cluster.folder import RunFolder
from burnish.cluster.options import ClusterOptions
from burnish.cluster.resuming import prepare_resume
from burnish.cluster.stage import Stage
from burnish.cluster.weights import InFiles
from tests.cluster.runs import metrics
from tests.runs.files import write_files
from tests.stored.test_buffer import STATUS, unpacked


@pytest.fixture
def folder(tmp_path):
    return RunFolder(shutil.copytree(Path(__file__).with_name("run_folder"), tmp_path / "run"))


def drawing(folder):
    config = GRPOConfig(str(folder.path), priority_sampling=True, use_cpu=True, seed=7)  # another than the run's
    journal = folder.path / "rl" / f"priorities-{folder.state['id']}.jsonl"
    return Drawing(journal, Dataset.from_dict({"prompt": list("abcdefgh")}), config, size=2)


def test_it_is_kept_from_a_new_run_and_resumes(folder, tmp_path):
    with pytest.raises(ValueError, match="holds an earlier run"), folder.claimed("train", resume=False):
        pass
    (tmp_path / "trainer_state.json").write_text('{"global_step": 1}')
    with folder.claimed("train", resume=True):
        assert (folder.is_finished("1-sft"), folder.is_finished("rl")) == (True, False)
        (entry,) = folder.rewind_metrics("rl", tmp_path)
        assert entry.items() >= {("step", 1), ("reward", 0.5), ("trainer_busy", None)}
        folder.write_metrics("rl", [{"loss": 0.0625, "step": 2}])
    assert metrics(folder.path, "loss") == [2.5, 0.25, 0.0625]


def test_its_stages_are_checked_on_resume(folder):
    stages = [Stage(name, folder.path / name, ClusterOptions(), True, {}) for name in ("1-sft", "other")]
    with pytest.raises(ValueError, match=r"has started the stages \['1-sft', 'rl'\]"):
        prepare_resume(stages, {}, folder, resume=True)


def test_only_its_own_published_weights_are_rotated(folder):
    weights = folder.path / "rl" / "weights"
    write_files(weights, dict.fromkeys(["3-1/0.safetensors", "4-2/0.safetensors", "2026-11/model.safetensors"], ""))
    assert InFiles.latest(weights) == InFiles(2, weights, 4)
    InFiles(3, weights).send(iter([{"weight": torch.ones(1)}]), torch.device("cpu"))
    assert sorted(path.parent.name for path in weights.glob("*/*")) == ["2026-11", "4-2", "5-3"]


def test_it_leads_to_its_buffer(folder, capsys):
    unpacked(folder.path)
    main(["buffer", "status", str(folder.path)])
    assert json.loads(capsys.readouterr().out) == STATUS


def test_its_tasks_keep_their_rows(folder):
    journal = drawing(folder)
    assert [journal.draw(0), journal.draw(1)] == [[0, 1], [1, 6]]
    assert journal.draw(2) == drawing(folder).draw(2)
