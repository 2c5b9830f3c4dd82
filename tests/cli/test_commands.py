import json
import os
import subprocess
import sys

import pytest
from datasets import Dataset, DatasetDict

from burnish.cli import main
from tests import tiny
from tests.cli.hub import local_hub
from tests.trainers.runs import logged, train


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def history(folder, name="loss"):
    return [
        each[name] for each in json.loads((folder / "trainer_state.json").read_text())["log_history"] if name in each
    ]


@pytest.fixture
def flags(model_dir, tmp_path):
    return [
        "--model_name_or_path",
        model_dir,
        "--output_dir",
        str(tmp_path / "out"),
        "--max_steps",
        "3",
        "--logging_steps=1",
        "--use_cpu",
    ]


@pytest.mark.parametrize(("method", "kind"), [("SFT", "messages"), ("DPO", "chat_pairs"), ("SFT", "tokenised")])
def test_the_command_trains_as_python_does(method, kind, flags, model_dir, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows(kind))
    more = ["--optim", "sgd", "--learning-rate", "5e-2", "--per_device_train_batch_size", "4", "--max_grad_norm", "1e6"]
    main([method.lower(), "--dataset_name", data, *flags, *more])
    assert history(tmp_path / "out") == logged(train(method, model_dir, tiny.rows(kind), tmp_path))
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_a_yaml_file_with_flags_on_top(flags, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setenv("NOTE", "")
    first = write_rows(tmp_path / "a.jsonl", tiny.rows("chat_pairs", 10))
    second = write_rows(tmp_path / "b.jsonl", tiny.rows("chat_pairs", 30))
    config = f"""\ufeff# a comment
env: {{NOTE: 7}}
datasets:
  - {{path: {first}, fraction: 0.5}}
  - {{path: {second}, fraction: 0.5}}
test_split_size: 0.2
learning_rate: 1e-5
max_steps: 100
save_strategy: no
eval_strategy: steps
max_length: null
loss_type: [sigmoid, sft]
loss_weights: [1, 1e-1]
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {{min_lr: 1e-6}}
use_peft: true
lora_target_modules: all-linear
gradient_checkpointing: true
report_to: none
"""
    (tmp_path / "run.yaml").write_bytes(config.replace("\n", "\r\n").encode())
    main(["dpo", "--config", str(tmp_path / "run.yaml"), *flags])
    saved = json.loads((tmp_path / "out" / "training_args.json").read_text())
    assert (saved["learning_rate"], saved["max_steps"], saved["save_strategy"]) == (1e-5, 3, "no")
    assert (saved["loss_type"], saved["loss_weights"]) == (["sigmoid", "sft"], [1.0, 0.1])
    assert history(tmp_path / "out", "epoch")[0] == 8 / 16
    assert len(history(tmp_path / "out", "eval_loss")) == 3
    assert len(json.loads((tmp_path / "out" / "adapter_config.json").read_text())["target_modules"]) >= 7
    assert os.environ["NOTE"] == "7"


@pytest.mark.parametrize("streaming", ["true", "false"])
@pytest.mark.parametrize("saved", [True, False])
def test_a_dataset_folder_with_splits(saved, streaming, flags, tmp_path):
    splits = DatasetDict(train=Dataset.from_list(tiny.rows("text", 30)), test=Dataset.from_list(tiny.rows("text", 3)))
    if saved:
        splits.save_to_disk(tmp_path / "data")
    else:  # as on the Hub
        for name, split in splits.items():
            split.to_parquet(tmp_path / "data" / f"{name}.parquet")
    main(["sft", "--dataset_name", str(tmp_path / "data"), "--dataset_streaming", streaming, "--do_eval", *flags])
    assert len(history(tmp_path / "out", "eval_loss")) == 1


@pytest.mark.parametrize("option", ["--test_split_size", "--eval_dataset_name"])
def test_held_out_rows_are_evaluated_and_a_short_run_logs_each_step(option, flags, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows("text"))
    flags.remove("--logging_steps=1")
    main(["sft", "--dataset_name", data, option, "4" if option == "--test_split_size" else data, *flags])
    assert len(history(tmp_path / "out", "eval_loss")) == 1
    assert len(history(tmp_path / "out")) == 3


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["--learning_rat", "1"], "", "unknown option `--learning_rat`. Did you mean `--learning_rate`?"),
        (["--max_length", "many"], "", "--max_length"),
        ([], "learning_rat: 1", "run.yaml: unknown option `learning_rat`. Did you mean `learning_rate`?"),
        ([], "learning_rate: fast", "run.yaml: argument --learning_rate"),
        ([], "a: [", "run.yaml is not valid YAML"),
        (["--dataset_name", "absent.jsonl"], "", "There is no file absent.jsonl"),
        (["--model", "./absent"], "", "There is no model folder ./absent"),
        (["--eval_strategy", "epoch"], "", "nothing to evaluate on"),
        (["--dataset_columns", "text=body"], "", "has no column `body`. Its columns are: messages."),
        ([], "", "rows.jsonl, line 2: `messages[0]` has the unknown role '\\x1b[2J'"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(arguments, config, message, flags, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [*tiny.rows("messages", 1), {"messages": tiny.turn("\x1b[2J", "a")}])
    (tmp_path / "run.yaml").write_text(config or "seed: 1")
    with pytest.raises(SystemExit) as stop:
        main(["sft", "--config", str(tmp_path / "run.yaml"), "--dataset_name", data, *flags, *arguments])
    assert message in stop.value.code


@pytest.mark.parametrize(
    ("command", "mention"),
    [
        ([], "dpo"),
        (["sft"], "--warmup_steps"),
        (["dpo"], "--ld_alpha"),
        (["data", "show"], "--row"),
        (["grpo"], "--reward_funcs"),
        (["chat"], "--system"),
        (["env"], "versions"),
    ],
)
def test_help_needs_no_heavy_import(command, mention):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "burnish", *command, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert mention in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported & {"torch", "transformers", "datasets", "numpy"}


def test_env(capsys):
    main(["env"])
    assert f"- torch: {sys.modules['torch'].__version__.partition('+')[0]}" in capsys.readouterr().out


def test_data_show(model_dir, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("Q,A\nhello,yes\nhello,no\x1b\n")
    main(
        [
            "data",
            "show",
            str(tmp_path / "rows.csv"),
            "--model",
            model_dir,
            "--row",
            "1",
            "--dataset_columns",
            "instruction=Q",
            "output=A",
        ]
    )
    output = capsys.readouterr().out
    assert "<|start|>user\nhello<|end|>\n<|start|>assistant\n⟦no\\x1b<|end|>\n⟧" in output
    prompt = len(tiny.tokenizer().encode("<|start|>user\nhello<|end|>\n<|start|>assistant\n"))
    total = 2 * prompt + 3 + 4
    assert f"2 rows, {total} tokens, 7 of them trained" in output
    assert f"saves {(prompt + 2) / total:.0%} of the tokens" in output


def test_data_show_on_pairs_in_colour(model_dir, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "the", "chosen": " cat", "rejected": " dog"}])
    main(["data", "show", "--dataset_name", data, "--model", model_dir, "--color", "always"])
    assert "── rejected: 3 tokens, 2 trained ──\nthe\x1b[1;32m dog<|end|>\x1b[0m" in capsys.readouterr().out


def test_push_to_hub(flags, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows("text"))
    pushing = ["--push_to_hub", "--hub_model_id", "team/tuned", "--hub_token", "hf_secret", "--save_steps", "2"]
    with local_hub() as (address, files):
        environment = os.environ | {
            "HF_ENDPOINT": address,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HOME": str(tmp_path / "home"),
        }
        command = [sys.executable, "-m", "burnish", "sft", "--dataset_name", data, *flags, *pushing]
        subprocess.run(command, env=environment, check=True, timeout=120)
    assert files["model.safetensors"] == (tmp_path / "out" / "model.safetensors").read_bytes()
    assert b"model='team/tuned'" in files["README.md"]
    assert not any(name.startswith("checkpoint") or b"hf_secret" in content for name, content in files.items())
