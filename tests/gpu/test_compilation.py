"""Compiled layers, half-precision weights and synchronization on a real device."""

import logging
import math
import os
import subprocess
import sys
import warnings

import pytest
import torch
from transformers import TrainerCallback

from burnish.generation.protocol import Sampling
from burnish.trainers import master_weights
from tests import tiny
from tests.generation.test_engine import assert_plain_logps, generate, requests
from tests.models import families
from tests.models.test_compiled_layers import INDUCTOR, check_family
from tests.trainers.runs import assert_all_compiled, build, logged, train
from tests.trainers.test_precision import check_optimizer

pytestmark = pytest.mark.gpu

ON_GPU = {"use_cpu": False, "bf16": True, "optim": "adamw_torch_fused", "learning_rate": 1e-4, "max_grad_norm": 1.0}


@pytest.mark.parametrize("name", ["grouped heads", "capped scores and logits", "experts"])
def test_compiled_layers_in_fp32_equal_plain_rows(name):
    check_family(name, INDUCTOR, "cuda", tolerance=2e-3)


@pytest.mark.parametrize(
    ("method", "kind", "family", "lora"),
    [
        ("DPO", "chat_pairs", "qwen3", False),
        ("DPO", "chat_pairs", "llama", True),
        ("SFT", "messages", "mixtral", False),
    ],
)
def test_a_compiled_run_follows_the_eager_run(method, kind, family, lora, tmp_path):
    directory = tiny.save(tmp_path / "model", family, sliding_window=12)
    peft = pytest.importorskip("peft")

    def run(**options):
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if lora else None
        return train(method, directory, tiny.rows(kind), tmp_path, trainer={"peft_config": adapter}, **ON_GPU | options)

    eager, compiled = run(max_steps=8), run(max_steps=8, torch_compile=True)
    assert_all_compiled(compiled, len(eager._scorers))
    assert logged(compiled) == pytest.approx(logged(eager), abs=0.02)
    assert logged(compiled, "grad_norm") == pytest.approx(logged(eager, "grad_norm"), rel=0.05)
    assert method == "SFT" or logged(compiled)[0] == pytest.approx(math.log(2), abs=5e-3)


def test_decoding_graphs_contain_the_compiled_layers(caplog):
    model, batch = families.build("grouped heads").cuda(), requests(Sampling(), copies=12)
    with caplog.at_level(logging.WARNING, "burnish"):
        completions = generate(model, batch, autocast_dtype=torch.bfloat16, compile_options=INDUCTOR)
    assert_plain_logps(model, batch, completions, 0.15)
    assert not caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_adamw_kernel_equals_pytorch(dtype):
    assert master_weights._check_kernel(torch.device("cuda", 0), dtype)
    check_optimizer(torch.optim.AdamW, dtype, "cuda", fused=True, weight_decay=0.5)


class SyncDetector(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        torch.cuda.set_sync_debug_mode("warn" if state.global_step == 2 else "default")


@pytest.mark.parametrize(("method", "kind"), [("SFT", "messages"), ("DPO", "chat_pairs"), ("KTO", "chat_labelled")])
def test_a_step_synchronizes_at_most_twice(method, kind, model_dir, tmp_path):
    trainer = build(method, model_dir, tiny.rows(kind, 16), tmp_path, max_steps=4, logging_steps=4, **ON_GPU)
    trainer.add_callback(SyncDetector())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    locations = [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
    assert len(locations) <= 2, locations


def test_training_and_generation_need_no_c_compiler(tmp_path):
    code = f"""
from tests.online.runs import save_model, train
train("GRPO", save_model("{tmp_path}/model"), "{tmp_path}/run", use_cpu=False, bf16=True, torch_compile=True)
"""
    environment = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")}
    environment |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Triton cannot run" in process.stderr
