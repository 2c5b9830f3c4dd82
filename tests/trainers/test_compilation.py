"""Runs with compiled layers, and the work that a step does on the host and on the device."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from torch.utils.flop_counter import FlopCounterMode
from transformers import TrainerCallback

import burnish
from burnish.data.packer import Budget
from burnish.data.sample import unpad
from burnish.models import head
from burnish.ops import triton_support
from burnish.trainers.compilation import select_compile_options
from tests import tiny
from tests.online import runs as online
from tests.trainers.runs import assert_all_compiled, assert_same_run, build, train, weights

TRACED = {"torch_compile": True, "torch_compile_backend": "aot_eager"}


def test_dpo_with_lora_dropout_and_evaluation_equals_the_eager_run_and_resumes_exactly(model_dir, tmp_path):
    peft = pytest.importorskip("peft")

    def run(**options):
        arguments = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.2)}
        arguments["eval_dataset"] = Dataset.from_list(tiny.rows("chat_pairs", 4, seed=1))
        options |= {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 2}
        # Small packs split the pairs, so a preview must draw the same dropout masks as the training pass.
        options |= {"gradient_checkpointing": True, "disable_dropout": False, "max_tokens_per_pack": 50}
        return train("DPO", model_dir, tiny.rows("chat_pairs"), tmp_path, trainer=arguments, **options)

    eager, compiled = run(), run(**TRACED)
    assert_all_compiled(compiled, 1)
    assert_same_run(compiled, eager)
    assert torch.equal(weights(run(**TRACED, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))), weights(compiled))


def test_ppo_compiles_the_policy_value_reference_and_reward_models(tmp_path):
    directory = online.save_model(tmp_path / "model")

    def run(**options):
        arguments = {"reward_model": tiny.classifier(), "value_model": tiny.classifier(seed=2)}
        return online.train("PPO", directory, tmp_path, None, trainer=arguments, max_steps=1, **options)

    compiled = run(**TRACED)
    assert_all_compiled(compiled, 3)
    assert compiled._scorers[compiled.wrapped]._critic.compiled_layers.graph_count > 0
    assert compiled.generator._compiled_layers.graph_count > 0
    assert_same_run(compiled, run(), ignoring=("eps", "time"))


def test_distillation_compiles_the_teacher(tmp_path):
    directory = online.save_model(tmp_path / "model")

    def run(**options):
        arguments = {"teacher_model": tiny.model(seed=1)}
        return train("GKD", directory, tiny.rows("messages"), tmp_path, trainer=arguments, lmbda=0.0, **options)

    compiled = run(**TRACED)
    assert_all_compiled(compiled, 2)
    assert_same_run(compiled, run(), ignoring=("time",))


def test_qlora_equals_the_eager_run(tmp_path):
    pytest.importorskip("bitsandbytes")
    peft = pytest.importorskip("peft")
    from transformers import BitsAndBytesConfig

    directory = tiny.save(tmp_path / "model", hidden_size=64, intermediate_size=128, head_dim=16)

    def run(**options):
        arguments = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
        arguments["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return train("SFT", directory, tiny.rows("messages"), tmp_path, trainer=arguments, **options)

    compiled = run(**TRACED)
    assert_all_compiled(compiled, 1)
    assert_same_run(compiled, run())


@pytest.mark.parametrize(
    ("device", "parameter_count", "options", "expected"),
    [
        ("cuda", 10**8, {"max_steps": 20}, False),
        ("cuda", 10**8, {"max_steps": 1000}, True),
        ("cuda", 10**8, {"num_train_epochs": 5}, True),
        ("cuda", 8 * 10**9, {"max_steps": 200}, True),
        ("cuda", 8 * 10**9, {"max_steps": 1000, "torch_compile": False}, False),
        ("cpu", 10**4, {"max_steps": 1000}, False),
        ("cpu", 10**4, {"max_steps": 1, "torch_compile": True}, True),
    ],
)
def test_the_default_depends_on_device_size_and_step_count(device, parameter_count, options, expected, monkeypatch):
    args = burnish.SFTConfig("unused", **options)
    monkeypatch.setattr(type(args), "device", torch.device(device))
    model = torch.nn.Linear(parameter_count, 1, bias=False, device="meta")
    assert (select_compile_options(args, model, range(1000)) is not None) == expected


@pytest.mark.parametrize("failure", ["no compiler", "no headers"])
def test_triton_is_not_used_where_it_cannot_build_a_launcher(failure, monkeypatch, caplog):
    pytest.importorskip("triton")

    def launch(device):
        if failure == "no headers":
            raise RuntimeError("Python.h: No such file or directory")

    monkeypatch.setattr(triton_support, "_launch_trial_kernel", launch)
    monkeypatch.setattr(shutil, "which", lambda name: None if failure == "no compiler" else name)
    assert not triton_support.can_run_triton.__wrapped__(torch.device("cuda"))
    assert "Triton cannot run" in caplog.text


class SecondStepProfiler(TrainerCallback):
    """Enters `context` from the start of the second step until its optimizer update."""

    def __init__(self, context):
        self._context = context

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            self._context.__enter__()

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == 1:
            self._context.__exit__(None, None, None)


def count_distinct(rows):
    return len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})


@pytest.mark.parametrize(
    ("method", "kind", "logits_fit"),
    [("SFT", "chat_completion", True), ("SFT", "chat_completion", False), ("DPO", "chat_pairs", True)],
)
def test_matmul_flops_are_the_minimum_for_the_distinct_tokens(
    method, kind, logits_fit, model_dir, tmp_path, monkeypatch
):
    monkeypatch.setitem(head._CHUNK_ELEMENTS, "cpu", 8 * tiny.VOCABULARY)
    if not logits_fit:
        monkeypatch.setattr("burnish.trainers.preparation.choose_budget", lambda *_, **__: Budget(4096, 4096, 4096, 0))
    trainer = build(method, model_dir, tiny.rows(kind, 4), tmp_path, max_steps=2)
    trainer.add_callback(SecondStepProfiler(counter := FlopCounterMode(display=False)))
    trainer.train()

    samples = unpad(trainer.model_inputs(trainer.data_collator(list(trainer.train_dataset))))
    token_count = count_distinct(sample.context for sample in samples)
    scored_count = len({tuple(sample.input_ids[: index + 2]) for sample in samples for index in sample.predicting})
    layer_weights = sum(weight.numel() for weight in trainer.model.model.layers.parameters() if weight.dim() == 2)
    forward_flops = 2 * (token_count * layer_weights + scored_count * trainer.model.lm_head.weight.numel())
    pass_count = 4 if method == "DPO" else 3  # the reference's forward pass, and two matmuls in the backward pass
    counts = counter.get_flop_counts()["Global"]
    actual = sum(count for operator, count in counts.items() if "attention" not in str(operator))
    assert actual == pytest.approx(pass_count * forward_flops, rel=0.03)


@pytest.mark.parametrize("options", [{}, {"label_smoothing_factor": 0.1}, {"loss_type": "dft"}], ids=str)
def test_gradients_from_the_forward_pass_equal_those_from_kept_logits(options, tmp_path, monkeypatch):
    directory = tiny.save(tmp_path / "model", tie_word_embeddings=True)
    rows = tiny.rows("messages", 6) * 2  # equal rows share their logits
    options |= {"gradient_accumulation_steps": 2}
    expected = train("SFT", directory, rows, tmp_path, **options)
    monkeypatch.setitem(head._CHUNK_ELEMENTS, "cpu", 8 * tiny.VOCABULARY)
    monkeypatch.setattr("burnish.models.cpu.SMALLEST_WEIGHT", 1)
    monkeypatch.setattr("burnish.trainers.preparation.choose_budget", lambda *_, **__: Budget(200, 4096, 4096, 0))
    monkeypatch.setattr(head, "checkpoint", None)
    assert_same_run(train("SFT", directory, rows, tmp_path, **options), expected)


@pytest.mark.parametrize(("method", "kind"), [("SFT", "messages"), ("DPO", "chat_pairs"), ("KTO", "chat_labelled")])
def test_a_step_reads_at_most_two_scalars(method, kind, model_dir, tmp_path):
    options = {"max_steps": 3, "logging_steps": 3, "optim": "adamw_torch_fused", "max_grad_norm": 1.0}
    trainer = build(method, model_dir, tiny.rows(kind), tmp_path, **options)
    trainer.add_callback(SecondStepProfiler(profiler := torch.profiler.profile()))
    trainer.train()
    names = [event.name for event in profiler.events()]
    assert "aten::mm" in names
    assert names.count("aten::item") <= 2
    assert not {"zero_grad", "forward"} & vars(trainer.model).keys()
    json.dumps(trainer.state.log_history)  # no tensor is left in the log
