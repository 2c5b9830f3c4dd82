"""The form has each command's own options, and refuses what the command would."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from burnish.cli import main
from burnish.cli.control import option_table
from burnish.cli.usage import OPTION_GROUPS, help_parser
from burnish.studio.checks import check_config
from burnish.studio.document import to_line, to_yaml
from burnish.studio.fields import COMMANDS, fields_of
from burnish.studio.pages.launch import BASIC

VALID = {"model_name_or_path": "org/model", "dataset_name": "org/rows", "output_dir": "out"}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(command, **config):
    return [each.name for each in fields_of(command, config)]


@pytest.mark.parametrize("command", [each for each in COMMANDS if each in OPTION_GROUPS])
def test_the_fields_are_the_options_in_the_commands_help(command):
    flags = {action.dest for action in help_parser(command)._actions}
    assert sorted(names(command)) == sorted(flags - {"help", "config", "num_processes", "accelerate_config"})
    assert all(isinstance(to_line(each.default), str) for each in fields_of(command, {}))
    check_config(command, VALID)


def test_a_method_or_an_algorithm_chooses_the_fields():
    of_control = {name for algo in ("ppo", "mappo", "mat", "dqn") for name in names("control train", algo=algo)}
    assert of_control == option_table("train").keys() - {"config"} | {"env"}
    assert "buffer_size" not in names("control train") and "num_generations" not in names("run", method="sft")
    assert {name for command in COMMANDS for name in names(command)} >= BASIC


def test_a_fields_widget_follows_from_its_type():
    fields = {each.name: each for each in fields_of("dpo", {})}
    kinds = {"beta": "number", "bf16": "switch", "loss_type": "list", "model_init_kwargs": "mapping", "optim": "text"}
    assert {name: fields[name].kind for name in kinds} == kinds
    assert "cosine" in fields["lr_scheduler_type"].choices and fields["beta"].default == 0.1


@pytest.mark.parametrize(
    ("command", "config"),
    [
        ("sft", VALID | {"learning_rat": 1}),
        ("sft", VALID | {"max_steps": "ten"}),
        ("sft", VALID | {"dataset_name": "missing.jsonl"}),
        ("sft", VALID | {"env": ["A"]}),
        ("sft", VALID | {"learning_rate": -1e-5}),
        ("sft", VALID | {"model_name_or_path": "./missing"}),
        ("run", VALID | {"model_name_or_path": "./missing"}),
        ("control train", {"env": "CartPole-v1", "steps": 0}),
        ("grpo", VALID | {"per_device_train_batch_size": 0}),
        ("run", VALID | {"per_device_train_batch_size": 0}),
        ("sft", {"dataset_name": "org/rows"}),
        ("dpo", VALID | {"loss_type": ["sigmoid", "ipo"], "loss_weights": [1]}),
        ("grpo", VALID | {"reward_funcs": ["acuracy"]}),
        ("run", VALID | {"sync_interval": 4, "max_staleness": 1}),
        ("run", VALID | {"stages": [{"method": "sft", "max_length": 0}]}),
        ("control train", {"env": "CartPole-v1", "gamma": 2}),
        ("control train", {"env": "CartPole-v1", "algo": "dqn", "n_epochs": 2}),
    ],
)
def test_the_message_is_the_command_lines(command, config, tmp_path):
    (tmp_path / "c.yaml").write_text(to_yaml(config))
    with pytest.raises(SystemExit) as refusal:
        main([*command.split(), "--config", "c.yaml"])
    with pytest.raises(ValueError) as fault:
        check_config(command, config)
    assert str(fault.value) == str(refusal.value).partition("error: ")[2].removeprefix("c.yaml: ")


@pytest.mark.parametrize(
    ("command", "file_name"), [("sft", "config.json"), ("run", "config.json"), ("control train", "run.json")]
)
def test_an_output_directory_is_refused_for_the_users_files_that_the_run_would_overwrite(command, file_name):
    config = ({"env": "CartPole-v1"} if command == "control train" else VALID) | {"output_dir": "."}
    Path("notes.txt").write_text("unrelated")
    check_config(command, config)
    Path(file_name).write_text("{}")
    with pytest.raises(ValueError, match=f"could overwrite: {file_name}"):
        check_config(command, config)
    with pytest.raises(ValueError, match=r"overwrite|no checkpoint|resume_from_checkpoint"):
        check_config(command, config | {"resume_from_checkpoint": True})
    assert {path.name for path in Path().iterdir()} == {file_name, "notes.txt"}


def test_a_model_that_is_not_found_and_the_archiving_of_an_earlier_run_are_warnings():
    assert "org/model is neither a directory nor in the Hub cache" in check_config("sft", VALID)
    with pytest.raises(ValueError, match="my model"):
        check_config("sft", VALID | {"model_name_or_path": "my model"})
    Path("org/model").mkdir(parents=True)
    assert check_config("run", VALID) == "`model_name_or_path`: org/model has no config.json or adapter_config.json."
    Path("org/model/config.json").touch()
    assert check_config("sft", VALID) == check_config("run", VALID) == ""
    with pytest.raises(ValueError, match="holds the adapter's base model"):
        check_config("sft", VALID | {"use_peft": True, "output_dir": "org/model"})

    shutil.copytree(Path(__file__).parents[1] / "stored/checkpoints/DPO", "out")
    assert "holds an earlier run" in check_config("dpo", VALID)
    recorded = json.loads(Path("out/checkpoint-1/training_args.json").read_text())
    config = VALID | {name: recorded[name] for name in ("per_device_train_batch_size", "sync_ref_model")}
    for checkpoint in (True, "out/checkpoint-1"):
        assert check_config("dpo", config | {"resume_from_checkpoint": checkpoint, "learning_rate": 0.5}) == ""
    with pytest.raises(ValueError, match="`seed` was 42 and is now 7"):
        check_config("dpo", config | {"resume_from_checkpoint": True, "seed": 7})


def test_a_fault_in_a_launch_option_is_a_message():
    with pytest.raises(ValueError, match="processes: invalid int"):
        check_config("sft", VALID | {"num_processes": "two"})


def test_checking_imports_nothing_that_is_named_and_leaves_no_trace(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    path, named = list(sys.path), VALID | {"reward_funcs": ["trap.f"], "env": {"STUDIO_PROBE": "1"}}
    check_config("grpo", named | {"tools": ["trap.f"], "environment_factory": "trap.F", "trust_remote_code": True})
    check_config("online-dpo", named | {"judge": "trap.f"})
    check_config("run", named | {"workflow": "trap.play"})
    curating = {"method": "data", "steps": [{"score": {"reward_funcs": ["trap.f"]}}]}
    check_config("run", named | {"stages": [curating, {"method": "rloo"}]})
    check_config("control train", {"env": "trap:make", "wrappers": ["trap:wrap"]})
    assert {each.name for each in tmp_path.iterdir()} == {"trap.py"}
    assert "STUDIO_PROBE" not in os.environ and sys.path == path
