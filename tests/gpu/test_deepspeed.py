"""ZeRO in bf16 on one GPU. tests/distributed covers two ranks."""

import importlib.util
import math
import subprocess
import sys

import pytest

from tests import tiny
from tests.cli.test_commands import history, write_rows
from tests.distributed.test_ranks import free_port

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")]


def test_zero3_follows_a_plain_run(model_dir, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows("chat_pairs"))
    command = [sys.executable, "-m", "burnish", "dpo", "--model", model_dir, "--dataset_name", data]
    command += ["--max_steps=3", "--logging_steps=1", "--learning_rate=1e-4", "--max_tokens_per_pack=70"]
    launch = ["--accelerate_config=zero3", "--num_processes=1", f"--main_process_port={free_port()}"]
    for name, flags in {"plain": [], "zero": launch}.items():
        subprocess.run([*command, f"--output_dir={tmp_path / name}", *flags], check=True)
    assert history(tmp_path / "zero")[0] == pytest.approx(math.log(2), abs=1e-3)
    assert history(tmp_path / "zero") == pytest.approx(history(tmp_path / "plain"), abs=0.03)
