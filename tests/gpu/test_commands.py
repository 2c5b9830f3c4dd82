"""Every method on a GPU, with the defaults that a user gets there."""

import json
import math
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from burnish.cli import main
from ci.commands import TRAINERS, training_command
from tests import pictures, tiny
from tests.cli.test_commands import history, write_rows
from tests.distributed.test_ranks import free_port
from tests.online.runs import save_model
from tests.trainers.runs import logged, train

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_model(folder / "model"), save_model(folder / "teacher", seed=1)
    return folder


def saved_weights(folder):
    (path,) = folder.glob("*model.safetensors")
    return torch.cat([each.flatten() for each in load_file(path).values()])


@pytest.mark.parametrize("kind", [kind for kind in TRAINERS if not kind.startswith("run")])
def test_a_command_trains_in_bf16_and_resumes(kind, scratch, tmp_path):
    flags = ["--max_steps=6", "--save_steps=3", "--logging_steps=1", "--learning_rate=1e-4", "--report_to=none"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    main([*training_command(kind, scratch, whole), *flags])
    main([*training_command(kind, scratch, resumed), *flags, f"--resume_from_checkpoint={whole / 'checkpoint-3'}"])
    assert json.loads((whole / "training_args.json").read_text())["bf16"]
    assert all(map(math.isfinite, history(whole)))
    expected = saved_weights(whole)
    learned = (expected - saved_weights(whole / "checkpoint-3")).norm()
    assert (saved_weights(resumed) - expected).norm() < 0.2 * learned  # a GPU adds in no fixed order


def test_an_agent_run_in_one_process(scratch, tmp_path):
    pytest.importorskip("sqlalchemy")
    main([*training_command("run", scratch, tmp_path), "--max_steps=4", "--logging_steps=1", "--learning_rate=1e-3"])
    assert 0 < tiny.relative_error(saved_weights(tmp_path), saved_weights(scratch / "model")) < 0.1


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_images_train_as_on_a_cpu(family, tmp_path):
    arguments = ("DPO", pictures.save(tmp_path / "model", family), pictures.rows("chat_pairs"), tmp_path)
    on_cpu = train(*arguments, learning_rate=1e-3)
    on_gpu = train(*arguments, learning_rate=1e-3, use_cpu=False, bf16=None)
    assert logged(on_gpu) == pytest.approx(logged(on_cpu), abs=0.03)


@pytest.mark.parametrize("preset", ["multi_gpu", "fsdp2"])
def test_one_rank_on_nccl_follows_a_plain_run(preset, model_dir, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows("chat_pairs"))
    command = ["dpo", "--model", model_dir, "--dataset_name", data]
    command += ["--max_steps=3", "--logging_steps=1", "--learning_rate=1e-4", "--max_tokens_per_pack=70"]
    main([*command, f"--output_dir={tmp_path / 'plain'}"])
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=1", f"--master-port={free_port()}", "-m", "burnish"]
    sharding = ["--fsdp=full_shard", '--fsdp_config={"version": 2}'] * (preset == "fsdp2")
    subprocess.run([sys.executable, *launch, *command, *sharding, f"--output_dir={tmp_path / preset}"], check=True)
    assert history(tmp_path / preset) == pytest.approx(history(tmp_path / "plain"), abs=0.03)
