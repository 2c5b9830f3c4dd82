"""Only files in the manifest are deleted, overwritten or archived."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from burnish.runs.directory import OverwriteError, RunDirectory, read_kind
from burnish.runs.preflight import check_output_directory
from burnish.runs.trainer_directory import TrainerDirectory
from tests.runs.files import Killed, kill_after, read_files, write_files

STORED = Path(__file__).parents[1] / "stored"
USER_FILES = {
    "notes.txt": "user",
    "README.md": "user",
    "checkpoint-2-keep/model.safetensors": "user",
    "completions/prompts.txt": "user",
    "model-best.safetensors": "user",
    "tokenizer_notes.md": "user",
    "_studio/1/log.txt": "user",
}


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


def save_model(path, files):
    directory = TrainerDirectory(path)
    write_files(directory.begin_staging(), files)
    directory.publish_model()


def train(path, label, steps, resume_step=None, limit=None, source="hub/model"):
    directory = TrainerDirectory(path)
    with directory.lock(), directory.training("sft", source, resume_step):
        write_files(path, {"log_history.jsonl": label})
        for step in steps:
            checkpoint = directory.begin_checkpoint(step)
            write_files(checkpoint, {"model.safetensors": label, "trainer_state.json": label})
            directory.close_directory(checkpoint.name)
            directory.rotate_checkpoints(limit)
    save_model(path, {"model.safetensors": label, "config.json": label, "README.md": label})


def list_checkpoints(path):
    return [checkpoint.name for checkpoint in TrainerDirectory(path).list_checkpoints()]


def test_user_files_survive_rotation_rerun_and_resume(tmp_path):
    write_files(tmp_path, USER_FILES)
    train(tmp_path, "first", [1, 2, 3], limit=2)
    user_files = USER_FILES | {"checkpoint-2/evaluation.txt": "user"}
    write_files(tmp_path, user_files)
    train(tmp_path, "second", [1, 2, 3], limit=2)
    train(tmp_path, "third", [3, 4], resume_step=2, limit=1)
    files = read_files(tmp_path)
    assert {name: text for name, text in files.items() if text == "user"} == user_files
    assert list_checkpoints(tmp_path) == ["checkpoint-4"]
    assert set(read_files(tmp_path / "_earlier-1").values()) == {"first"}
    assert list_checkpoints(tmp_path / "_earlier-1") == ["checkpoint-2", "checkpoint-3"]
    assert list_checkpoints(tmp_path / "_earlier-2") == ["checkpoint-3"]
    assert (files["_earlier-2/model.safetensors"], files["model.safetensors"]) == ("second", "third")
    assert read_kind(tmp_path) == read_kind(tmp_path / "_earlier-1") == "sft"


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("sft", "config.json"),
        ("sft", "model-00001-of-00002.safetensors"),
        ("dpo", "checkpoint-500/model.safetensors"),
        ("grpo", "log_history.jsonl"),
        ("run", "metrics.jsonl"),
        ("run", "run.json"),
        ("run", "config.json"),
        ("control", "curve.png"),
    ],
)
def test_check_names_the_conflict_and_writes_nothing(kind, name, tmp_path):
    write_files(tmp_path, USER_FILES)
    check_output_directory(tmp_path, kind)
    write_files(tmp_path, {name: "{}"})
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(OverwriteError, match=name.partition("/")[0]):
        check_output_directory(tmp_path, kind)
    check_output_directory(tmp_path / "new", kind)
    assert sorted(tmp_path.rglob("*")) == before


def test_conflict_at_save_keeps_both_versions(tmp_path):
    write_files(tmp_path, {"config.json": "user", "tokenizer.json": "same"})
    with pytest.raises(OverwriteError, match=r"overwrite: config\.json\. .*_unsaved-1"):
        save_model(tmp_path, {"config.json": "new", "tokenizer.json": "same", "model.safetensors": "new"})
    assert read_files(tmp_path) == {
        "config.json": "user",
        "tokenizer.json": "same",
        "_unsaved-1/config.json": "new",
        "_unsaved-1/tokenizer.json": "same",
        "_unsaved-1/model.safetensors": "new",
    }


def test_save_backs_up_a_file_that_the_user_edited(tmp_path):
    save_model(tmp_path, {"config.json": "first", "tokenizer.json": "first"})
    write_files(tmp_path, {"config.json": "user"})
    for label in ("second", "third"):
        save_model(tmp_path, {"config.json": label, "tokenizer.json": label})
    assert read_files(tmp_path) == {"config.json": "third", "tokenizer.json": "third", "_earlier-1/config.json": "user"}


def test_save_deletes_superseded_shards(tmp_path):
    save_model(tmp_path, {"model-00001-of-00002.safetensors": "old", "model.safetensors.index.json": "old"})
    save_model(tmp_path, {"model.safetensors": "new"})
    assert read_files(tmp_path) == {"model.safetensors": "new"}


def test_adapter_is_never_saved_in_its_base_model(tmp_path):
    save_model(tmp_path, {"model.safetensors": "base"})
    with pytest.raises(OverwriteError, match="base model"):
        TrainerDirectory(tmp_path).check_adapter_base(str(tmp_path))
    with pytest.raises(OverwriteError, match="The adapter is in"):
        save_model(tmp_path, {"adapter_config.json": json.dumps({"base_model_name_or_path": str(tmp_path)})})
    assert sorted(read_files(tmp_path)) == ["_unsaved-1/adapter_config.json", "model.safetensors"]


def test_script_that_saves_its_own_model_can_be_rerun(tmp_path):
    directory = TrainerDirectory(tmp_path)
    for label in ("first", "second"):
        with directory.lock(), directory.training("sft", "hub/model", None):
            write_files(tmp_path, {"log_history.jsonl": label})
        write_files(tmp_path, {"model.safetensors": label})
    assert read_files(tmp_path / "_earlier-1") == {"log_history.jsonl": "first", "model.safetensors": "first"}


def test_rotation_retains_the_best_and_the_latest(tmp_path):
    train(tmp_path, "run", [1, 2, 3, 10])
    TrainerDirectory(tmp_path).rotate_checkpoints(3, best="elsewhere/checkpoint-1")
    assert list_checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-3", "checkpoint-10"]
    TrainerDirectory(tmp_path).rotate_checkpoints(1, best=tmp_path / "checkpoint-1")
    assert list_checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-10"]


@pytest.mark.parametrize("resume_step", [None, 1])
def test_kill_at_any_change_loses_nothing_and_leaves_a_usable_directory(resume_step, tmp_path):
    write_files(original := tmp_path / "original", USER_FILES)
    train(original, "first", [1, 2])
    for change_count in count():
        path = shutil.copytree(original, tmp_path / str(change_count))
        try:
            with kill_after(change_count):
                train(path, "second", [2], resume_step)
            break
        except Killed:
            pass
        train(path, "third", [2], resume_step)
        files = read_files(path)
        assert {name: text for name, text in files.items() if text == "user"} == USER_FILES
        archived = ("model.safetensors", "checkpoint-2/model.safetensors", "checkpoint-2/trainer_state.json")
        assert [files[f"_earlier-1/{name}"] for name in archived] == ["first"] * 3
        assert files["model.safetensors"] == files["checkpoint-2/model.safetensors"] == "third"
    assert change_count > 20


def test_lock_excludes_only_the_same_role(tmp_path):
    directory = RunDirectory(tmp_path, "cluster")
    with (
        directory.lock("training"),
        directory.lock("exploring"),
        pytest.raises(ValueError, match="Another run is training in"),
        directory.lock("training"),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_concurrent_writers_lose_no_entry(tmp_path):
    names = [f"{index}.txt" for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(RunDirectory(tmp_path, "cluster").reserve, names))
    assert RunDirectory(tmp_path, "cluster").read_manifest().files == set(names)


def test_components_share_a_directory_but_no_files(tmp_path):
    cluster = RunDirectory(tmp_path, "cluster")
    cluster.set_kind("run")
    cluster.reserve("metrics.jsonl")
    write_files(tmp_path, {"metrics.jsonl": "cluster"})
    train(tmp_path, "first", [1])
    train(tmp_path, "second", [1])
    assert (read_kind(tmp_path), read_files(tmp_path)["metrics.jsonl"]) == ("run", "cluster")
    with pytest.raises(OverwriteError, match=r"metrics\.jsonl"):
        RunDirectory(tmp_path, "control").reserve("metrics.jsonl")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 3}', "newer Burnish"),
        ("{", "not a valid manifest"),
        ('{"format_version": 2, "components": {"trainer": {"files": ["../a"], "directories": []}}}', "not inside"),
    ],
)
def test_invalid_manifest_is_an_error(text, message, tmp_path):
    write_files(tmp_path, {"_burnish.json": text})
    with pytest.raises(ValueError, match=message):
        check_output_directory(tmp_path, "sft")


@pytest.mark.parametrize(
    ("name", "component", "kind"),
    [
        *((f"checkpoints/{method}", "trainer", None) for method in ("DPO", "GRPO", "PPO", "BCO")),
        ("control/dqn", "control", "control"),
    ],
)
def test_format_1_directory_is_recognized_by_content(name, component, kind, tmp_path):
    path = shutil.copytree(STORED / name, tmp_path / "run")
    expected = sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
    write_files(path, USER_FILES | {"config.json": "{}", "checkpoint-1/notes.txt": "user"})
    assert RunDirectory(path, component).list_owned_files() == expected
    assert read_kind(path) == kind


def test_package_has_no_heavy_import():
    code = "import sys, burnish.runs.preflight, burnish.runs.metrics, burnish.runs.settings; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "numpy", "sqlalchemy"}.intersection(modules)
