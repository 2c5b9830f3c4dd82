"""Optional packages, with them and without."""

import importlib.util
import math
import os
import subprocess
import sys

import pytest
import torch
from transformers import BitsAndBytesConfig

import burnish
from burnish.cli import main
from burnish.models.loading import load_model
from tests import tiny
from tests.cli.test_commands import history, write_rows
from tests.trainers.runs import assert_same_run, build, logged, train

METHODS = [("SFT", "chat_completion"), ("DPO", "chat_pairs")]
ON_GPU = torch.cuda.is_available()


@pytest.mark.parametrize(("method", "kind"), METHODS)
def test_qlora_equals_trls(method, kind, tmp_path):
    pytest.importorskip("bitsandbytes")
    peft, trl = pytest.importorskip("peft"), pytest.importorskip("trl")
    folder = tiny.save(tmp_path / "model", hidden_size=64, intermediate_size=128, head_dim=16)

    def run(library):
        torch.manual_seed(0)
        model = load_model(folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
        assert type(model.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        trainer = build(method, model, tiny.rows(kind), tmp_path, library, use_cpu=not ON_GPU)
        trainer.model.apply(lambda module: module.float() if isinstance(module, torch.nn.ModuleDict) else None)
        trainer.train()
        return trainer

    ours = run(burnish)
    assert ours.scorer(ours.model).uses_tree
    assert_same_run(ours, run(trl), metrics=False, tolerance=2e-3)


def test_qlora_from_the_command_line(tmp_path):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("peft")
    folder = tiny.save(tmp_path / "model", hidden_size=64, intermediate_size=128, head_dim=16)
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows("chat_pairs", 4))
    options = ["--use_peft", "--load_in_4bit", "--max_steps=4", "--logging_steps=1", "--learning_rate=1e-2"]
    main(["dpo", "--model", folder, "--dataset_name", data, "--output_dir", str(tmp_path), *options])
    assert history(tmp_path)[0] == pytest.approx(math.log(2), abs=1e-3)
    assert history(tmp_path)[-1] < 0.6


def test_qlora_generates_what_it_trains_on(tmp_path):
    from tests.online import runs

    pytest.importorskip("bitsandbytes")
    adapter = pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    folder = runs.save_model(tmp_path / "model", hidden_size=64, intermediate_size=128, head_dim=16)
    arguments = {"peft_config": adapter, "quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
    options = {"num_iterations": 2, "epsilon": 0.05, "learning_rate": 1e-6, "max_steps": 4, "use_cpu": not ON_GPU}
    log = runs.train("GRPO", folder, tmp_path, trainer=arguments, **options).state.log_history[:-1]
    assert all(entry["grad_norm"] > 0 and entry["clip_ratio/region_mean"] == 0 for entry in log)


def teach_the_interpreter_ligers_operations():
    """Triton's CPU interpreter has no libdevice, and passes a float argument as it is and not as a tensor."""
    import numpy as np
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    convert = interpreter._implicit_cvt

    def with_floats(value):
        if isinstance(value, float):
            return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
        return convert(value)

    interpreter._implicit_cvt = with_floats
    libdevice.rsqrt = lambda x: 1 / tl.sqrt(x)


def compare_with_liger(folder):
    """Liger patches transformers for the whole process, so this runs in one of its own."""
    model = tiny.save(f"{folder}/model", num_hidden_layers=1)
    options = {"use_cpu": not ON_GPU, "max_steps": 2, "per_device_train_batch_size": 2}
    if not ON_GPU:
        teach_the_interpreter_ligers_operations()
    plain = [train(method, model, tiny.rows(kind), folder, **options) for method, kind in METHODS]
    for (method, kind), expected in zip(METHODS, plain, strict=True):
        found = train(method, model, tiny.rows(kind), folder, use_liger_kernel=True, **options)
        assert "Liger" in found.model.model.layers[0].mlp._get_name()
        assert found.scorer(found.model).uses_tree
        assert_same_run(found, expected, tolerance=2e-3)
    assert logged(found)[0] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs liger-kernel")
def test_ligers_kernels_work_on_the_tree(tmp_path):
    code = f"from tests.trainers.test_extras import compare_with_liger; compare_with_liger({str(tmp_path)!r})"
    interpreted = {} if ON_GPU else {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | interpreted, check=True, timeout=600)


@pytest.mark.parametrize(
    ("module", "flags", "extra"),
    [
        ("peft", ["--use_peft"], "peft"),
        ("bitsandbytes", ["--load_in_4bit"], "quantization"),
        ("liger_kernel", ["--use_liger_kernel"], "liger"),
        ("deepspeed", ["--deepspeed", "zero.json"], "deepspeed"),
        ("deepspeed", ["--accelerate_config", "zero3"], "deepspeed"),
    ],
)
def test_a_missing_extra_gives_its_install_command(module, flags, extra, model_dir, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows("text"))
    with pytest.raises(SystemExit, match=rf'pip install "burnish\[{extra}\]"'):
        main(["sft", "--model", model_dir, "--dataset_name", data, "--output_dir", str(tmp_path), *flags])
