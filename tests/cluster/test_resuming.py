"""A resumed `burnish run` equals the unbroken one, applies the requested change, or names the setting."""

import json
import shutil

import pytest

from burnish.cli import main
from burnish.cluster.folder import RunFolder
from tests import tiny
from tests.cli.test_commands import write_rows
from tests.cluster.runs import metrics, resume, run
from tests.runs.files import write_files

USER_FILES = dict.fromkeys(
    (
        *("weights/2026-11/0.safetensors", "weights/1-1/notes.txt", "weights/unfinished/notes.txt"),
        *("checkpoint-2-keep/model.safetensors", ".meeting-notes", ".train.lock", "README.md"),
    ),
    "user",
)
OPTIONS = {
    "test_split_size": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "num_generations_eval": 2,
    "lr_scheduler_type": "constant",
    "optim": "adamw_torch",
    "learning_rate": 1e-3,
    "max_completion_length": 4,
    "weight_transport": "checkpoint",
    "save_total_limit": 2,
    "hub_token": "secret",
}


@pytest.fixture(scope="module")
def unbroken(policy_dir, tmp_path_factory):
    directory = tmp_path_factory.mktemp("unbroken")
    write_files(directory / "out", USER_FILES)
    return run(policy_dir, directory, **OPTIONS)


@pytest.fixture
def output(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "out")


@pytest.fixture
def resume_copy(policy_dir, unbroken, output):
    dataset = str(unbroken.parent / "tasks.jsonl")
    return lambda **changes: resume(policy_dir, output.parent, **OPTIONS | {"dataset_name": dataset} | changes)


def mark_unfinished(output):
    (output / "model.safetensors").unlink()
    RunFolder(output).update(finished=[])


def assert_same_run(actual, expected, names=("reward", "eval_reward")):
    for name in names:
        assert metrics(actual, name) == metrics(expected, name) != []
    assert (actual / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()


def test_user_files_and_secrets_are_left_alone(unbroken):
    assert {name: (unbroken / name).read_text() for name in USER_FILES} == USER_FILES
    assert sorted(path.parent.name for path in unbroken.glob("weights/*/0.safetensors")) == ["2026-11", "4-3", "5-4"]
    assert "secret" not in (unbroken / "run.json").read_text()


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "buffer.sqlite", "checkpoint-2/notes.txt"])
def test_conflict_with_a_user_file_is_an_error_before_anything_starts(name, policy_dir, tmp_path):
    write_files(tmp_path / "out", {name: "user"})
    with pytest.raises(SystemExit, match=f"could overwrite: {name.partition('/')[0]}"):
        resume(policy_dir, tmp_path)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [name.partition("/")[0]]


def test_truncated_checkpoint_falls_back_to_the_previous_one(resume_copy, output, unbroken, policy_dir):
    with pytest.raises(SystemExit, match="holds an earlier run"):
        run(policy_dir, output.parent)
    mark_unfinished(output)
    (output / "checkpoint-4/optimizer.pt").write_bytes((unbroken / "checkpoint-4/optimizer.pt").read_bytes()[:999])
    first, second, *_ = (output / "metrics.jsonl").read_text().splitlines(keepends=True)
    (output / "metrics.jsonl").write_text(first + second[:30])
    RunFolder(output).write_metrics("benchmark", [{"step": 2, "score": 0.5}])
    assert_same_run(resume_copy(), unbroken)
    assert (len(metrics(output, "reward")), len(metrics(output, "eval_reward"))) == (4, 2)
    assert metrics(output, "score") == [0.5]


def test_finished_run_trains_no_further(resume_copy, output, unbroken, capsys):
    assert_same_run(resume_copy(logging_steps=5, num_explorers=2), unbroken)
    assert capsys.readouterr().out.startswith("The run has already finished")
    mark_unfinished(output)  # as after a kill between the last checkpoint and the final save
    assert_same_run(resume_copy(), unbroken)


def test_raised_max_steps_equals_the_longer_run(unbroken, policy_dir, tmp_path):
    run(policy_dir, tmp_path, max_steps=2, **OPTIONS)
    assert_same_run(resume(policy_dir, tmp_path, **OPTIONS), unbroken)


def test_raised_max_steps_applies_a_changed_learning_rate(resume_copy):
    output = resume_copy(max_steps=5, learning_rate=0.5)
    assert metrics(output, "learning_rate") == [1e-3] * 4 + [0.5]
    assert RunFolder(output).state["settings"]["grpo"]["learning_rate"] == 0.5


def test_queue_resumes_after_the_tasks_that_were_given_up(policy_dir, tmp_path):
    rows = [
        row | {"fault": "none" if index % 3 else "always"} for index, row in enumerate(tiny.rows("chat_prompts", 12))
    ]
    options = {"rows": rows, "buffer_url": "queue", "workflow": "tests.cluster.agents.unreliable", "task_retries": 0}
    options |= {"lr_scheduler_type": "constant", "shuffle_dataset": False, "max_completion_length": 4}
    expected = run(policy_dir, tmp_path / "unbroken", max_steps=3, **options)
    run(policy_dir, tmp_path, max_steps=2, **options)
    assert_same_run(resume(policy_dir, tmp_path, max_steps=3, **options), expected, ["reward"])


def test_raised_epochs_continue_an_offline_stage(policy_dir, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows("text", 8))
    flags = ["run", "--method=sft", "--use_ray=false", "--logging_steps=1", "--use_cpu=true"]
    flags += [f"--model_name_or_path={policy_dir}", f"--dataset_name={data}", f"--output_dir={tmp_path / 'out'}"]
    for epochs in (1, 3, 3):
        main([*flags, f"--num_train_epochs={epochs}", "--resume_from_checkpoint=true"])
    output = tmp_path / "out"
    assert json.loads((output / "trainer_state.json").read_text())["global_step"] == len(metrics(output, "loss")) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rate": 0.5}, "has finished, so a change cannot apply to it: `learning_rate` was 0.001"),
        ({"max_steps": 3}, "`max_steps` was 4 and is now 3"),
        ({"max_steps": 8, "per_device_train_batch_size": 4}, "`per_device_train_batch_size .*` was 8 and is now 4"),
        ({"max_steps": 8, "seed": 1}, "`seed` was 42 and is now 1"),
        ({"max_steps": 8, "temperature": 0.5}, "`temperature` was 1.0 and is now 0.5"),
        ({"max_steps": 8, "reward_funcs": ["tests.cluster.agents.constant"]}, "`reward_funcs` was"),
        ({"max_steps": 8, "test_split_size": 3}, "`train_dataset` was '14 rows"),
        ({"method": "rloo"}, r"started the stages \['grpo'\], but `stages` and `method` now give \['rloo'\]"),
        ({"stages": [{"name": "grpo"}, {}]}, "`stage_directory` was"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_change_that_cannot_apply_is_named(changes, message, resume_copy, output, unbroken):
    with pytest.raises(SystemExit, match=message):
        resume_copy(**changes)
    assert (output / "run.json").read_text() == (unbroken / "run.json").read_text()


def test_only_damaged_checkpoints_are_an_error(resume_copy, output):
    mark_unfinished(output)
    for step in (2, 4):
        (output / f"checkpoint-{step}/optimizer.pt").unlink()
    with pytest.raises(SystemExit, match=r"optimizer\.pt is missing or truncated, and no earlier checkpoint"):
        resume_copy()


def test_fallback_past_dropped_groups_is_an_error(resume_copy, output):
    mark_unfinished(output)
    resume_copy(buffer_keeps_used=False)
    (output / "checkpoint-4/model.safetensors").unlink()
    with pytest.raises(SystemExit, match="4 groups that later steps read were dropped, as `buffer_keeps_used`"):
        resume_copy(max_steps=5)


def test_missing_buffer_is_an_error(resume_copy, output):
    (output / "buffer.sqlite").unlink()
    with pytest.raises(SystemExit, match="the buffer has only the tasks of 0 steps"):
        resume_copy(max_steps=8)


def test_raised_max_steps_without_a_checkpoint_is_an_error(resume_copy, output):
    for step in (2, 4):
        shutil.rmtree(output / f"checkpoint-{step}")
    with pytest.raises(SystemExit, match=r"`max_steps` is 8.* has no complete checkpoint"):
        resume_copy(max_steps=8)
