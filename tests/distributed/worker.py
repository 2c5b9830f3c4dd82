"""Runs scenarios on one rank of a backend, and saves their results. See test_ranks.py."""

import gc
import json
import math
import os
import re

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from datasets import Dataset

import burnish
from burnish.cli.launch import finish_ranks
from burnish.data.packer import Budget
from burnish.models.sharding import read_whole
from burnish.trainers import preparation, step
from tests import pictures, tiny
from tests.distributed.processes import ON_GPU
from tests.online.runs import share_low
from tests.trainers.runs import assert_all_compiled, build

# What the scenarios import lazily.
LAZY_IMPORTS = [
    *("peft", "deepspeed", "torch._dynamo.backends.debugging", "torch._inductor.compile_fx"),
    *(f"burnish.trainers.{name}" for name in ("sft", "dpo", "kto", "reward", "online.grpo", "online.ppo")),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "llava", "clip")),
]


def skewed(kind):
    """Thirteen rows, so that the last step is short. A few are far longer than the rest."""
    rows = tiny.rows(kind, 13)
    for row in rows[::4]:
        row["prompt"][-1]["content"] *= 6
    return rows


SCENARIOS = {
    "sft": ("SFT", {}),
    "sft on an untied, wide model": ("SFT", {"model": "wide", "gradient_accumulation_steps": 1}),
    "dpo": ("DPO", {"loss_type": ["sigmoid", "sft"], "sync_ref_model": True, "ref_model_sync_steps": 1}),
    "dpo precomputed": ("DPO", {"precompute_ref_log_probs": True}),
    "dpo with LoRA": ("DPO", {"lora": {}}),
    "dpo with an existing adapter": ("DPO", {"lora": {"init_lora_weights": False}}),
    "grpo": ("GRPO", {"beta": 0.1, "num_iterations": 2, "num_generations": 8, "priority_sampling": True}),
    "grpo with LoRA and a reward model": (
        "GRPO",
        {"lora": {}, "beta": 0.1, "reward_model": True, "dynamic_sampling": True},
    ),
    "kto": ("KTO", {"loss_type": "bco", "gradient_accumulation_steps": 1}),
    "reward": ("Reward", {"lora": {}}),
    "rloo": ("RLOO", {"steps_per_generation": 4, "num_generations_eval": 1}),
    "ppo": ("PPO", {"num_ppo_epochs": 2, "num_mini_batches": 2, "kl_target": 0.1}),
    "distillation with some images": ("Distillation", {"model": "llava", "beta": 0.5, "max_completion_length": 8}),
    "online dpo with a judge and callbacks": ("OnlineDPO", {"max_new_tokens": 12}),
    "compiled dpo": ("DPO", {"lora": {"target_modules": "all-linear"}, "torch_compile_backend": "aot_eager"}),
    "compiled sft": ("SFT", {"torch_compile_backend": "aot_eager"}),
    "sft with saved embeddings": ("SFT", {"lora": {"modules_to_save": ["embed_tokens", "lm_head"]}}),
    "sft with unsharded modules": (
        "SFT",
        {"unsharded": ".*input_layernorm", "spoil": 1, "lr_scheduler_type": "constant"},
    ),
    "sft with a non-finite step": ("SFT", {"spoil": 1, "lr_scheduler_type": "constant"}),
}
RESUMED = ["sft", "dpo", "dpo with an existing adapter", "grpo", "ppo", "online dpo with a judge and callbacks"]
# To save time, the backends share the scenarios out, unless EVERY_SCENARIO is set. Those with an empty share
# differ from another backend only in their configuration.
_ON_ALL = ["sft", "sft with a non-finite step"]
# A backend is selected by `--accelerate_config` if it is named "preset", and otherwise by the trainer's options.
_SHARES = {
    "ddp preset": ["dpo precomputed", "grpo", "kto", "rloo", "compiled sft"],
    "fsdp2 preset": [
        *("ppo", "sft with saved embeddings", "sft with unsharded modules", "dpo", "dpo with LoRA"),
        *("grpo with LoRA and a reward model", "reward", "distillation with some images", "compiled dpo"),
    ],
    "fsdp2": [],
    "zero1 preset": [],
    "zero2 preset": ["compiled sft"],
    "zero3 preset": [],
    "zero3": [
        *("sft on an untied, wide model", "dpo with an existing adapter", "ppo"),
        *("online dpo with a judge and callbacks", "compiled dpo"),
    ],
}
BACKENDS = list(_SHARES)
assert set(SCENARIOS) == set(_ON_ALL).union(*_SHARES.values())


def scenarios_of(backend):
    if backend == "single" or (_SHARES[backend] and os.environ.get("EVERY_SCENARIO")):
        return list(SCENARIOS)
    return _ON_ALL + _SHARES[backend]


def backend_options(backend):
    if backend.endswith("preset"):
        return {"use_cpu": not (ON_GPU or backend.startswith("zero"))}
    if backend.startswith("zero"):
        zero = {"stage": int(backend[-1]), "stage3_gather_16bit_weights_on_model_save": True}
        zero["stage3_param_persistence_threshold"] = 0  # or a tiny model would never be partitioned
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        return {"deepspeed": {"zero_optimization": zero, **dict.fromkeys(automatic, "auto")}, "use_cpu": False}
    if backend == "fsdp2":
        config = {"version": 2}
        return {"fsdp": "full_shard auto_wrap", "fsdp_config": config, "use_cpu": not ON_GPU}
    return {"use_cpu": True}


def allow_fsdp_on_the_cpu():
    """PyTorch can shard over CPU ranks. Accelerate only does not try."""
    original = AcceleratorState.__init__

    def with_fsdp(self, *arguments, fsdp_plugin=None, **options):
        original(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = with_fsdp


def describe_wrapper(trainer):
    if trainer.is_deepspeed_enabled:
        return f"zero{trainer.model_wrapped.zero_optimization_stage()}"
    if isinstance(trainer.model_wrapped, torch.distributed.fsdp.FSDPModule):
        return "fsdp2"
    return "ddp" if isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel) else "single"


def run(
    backend,
    models,
    output_dir,
    method,
    model="tied",
    lora=None,
    spoil=None,
    reward_model=False,
    unsharded=None,
    **options,
):
    rank_count = int(os.environ.get("WORLD_SIZE", 1))
    kind = (
        "chat_prompts" if method in ("GRPO", "RLOO", "PPO") else "chat_completion" if method == "SFT" else "chat_pairs"
    )
    arguments = {"eval_dataset": Dataset.from_list(tiny.rows(kind, 5, seed=1))}
    if kind == "chat_prompts":
        arguments["reward_funcs"] = [share_low, *[str(models / "judge")] * reward_model]
        sizes = {"num_generations": 4, "num_generations_eval": 3, "max_completion_length": 12}
        options = ({"response_length": 12} if method == "PPO" else sizes) | options
        options |= {"per_device_eval_batch_size": 4 // rank_count}
        model = "stops"
    rows = skewed(kind)
    if method == "Distillation":  # one rank's packs may have an image while the other's have none
        rows = pictures.rows("chat_prompts", 16)
        rows = [row | {"images": row["images"] * (at % 3 == 0)} for at, row in enumerate(rows)]
        arguments = {"teacher_model": str(models / "teacher"), "eval_dataset": Dataset.from_list(rows[:4])}
        options |= {"per_device_eval_batch_size": 4 // rank_count}
    if method == "OnlineDPO":  # five pairs to evaluate on, so the ranks share one
        kind, model, arguments["judge"] = "chat_prompts", "stops", lambda _, pairs: [int(a < b) for a, b in pairs]
        options |= {"per_device_eval_batch_size": 4 // rank_count}
    if lora is not None:
        from peft import LoraConfig

        arguments["peft_config"] = LoraConfig(task_type="CAUSAL_LM", **lora)
    options = {
        "per_device_train_batch_size": 4 // rank_count,
        "gradient_accumulation_steps": 2,
        "per_device_eval_batch_size": 2,
        "optim": "adamw_torch",
        "adam_epsilon": 0.1,  # large, so that the gradient's scale still shows in the weights
        "learning_rate": 0.01,
        "max_grad_norm": 5.0,
        "max_steps": 4,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "steps",
        "save_steps": 3,
    } | options
    if backend == "single":  # the expected results come from eager layers
        options.pop("torch_compile_backend", None)
    trainer = build(
        method, str(models / model), rows, output_dir, trainer=arguments, **options | backend_options(backend)
    )
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.ignored_modules = unsharded
    samples = burnish.LogCompletionsCallback(trainer, num_prompts=3) if method == "OnlineDPO" else None
    for callback in (samples, burnish.BEMACallback(update_freq=2)) if samples else ():
        trainer.add_callback(callback)
    if spoil is not None and trainer.args.process_index == rank_count - 1:

        def spoiled(module, _, output):
            return output * math.nan if module.training and trainer.state.global_step == spoil else output

        trainer.model.model.layers[0].mlp.register_forward_hook(spoiled)
    trainer.train()
    trainer.save_model()
    if trainer.args.torch_compile:
        assert_all_compiled(trainer, len(trainer._scorers))
    managed = [each for name, each in trainer.model.named_parameters() if not (unsharded and re.match(unsharded, name))]
    sharded = [hasattr(each, "ds_id") or hasattr(each, "placements") for each in managed]
    reference, synced = getattr(trainer, "ref_model", None), options.get("sync_ref_model")
    return {
        "log": trainer.state.log_history,
        "samples": samples and samples.table,
        "wrapper": describe_wrapper(trainer),
        "sharded": all(sharded),
        "reference": sum(read_whole(each).double().abs().sum().item() for each in reference.parameters())
        if synced
        else 0,
    }


def main(backend, names, models, folder):
    if backend.startswith("fsdp2") and not ON_GPU:
        allow_fsdp_on_the_cpu()
    # Small packs split the long pairs, and some are checkpointed.
    preparation.choose_budget = lambda *_, **__: Budget(60, 60, 90) if backend != "single" else Budget(4096, 4096, 4096)
    pack_counts, backward = [], step.Step.backward
    step.Step.backward = lambda self, *more: pack_counts.append(len(self._packs)) or backward(self, *more)

    results = {}
    for name in names:
        gc.freeze()  # each run forces a garbage collection
        method, options = SCENARIOS[name]
        results[name] = run(backend, models, folder / name, method, **options)
        if name in RESUMED and backend != "single":
            checkpoint = str(folder / name / "checkpoint-3")
            results[f"{name} resumed"] = run(
                backend, models, folder / f"{name} resumed", method, resume_from_checkpoint=checkpoint, **options
            )
    (folder / f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps({"pack_counts": pack_counts, **results}))
    finish_ranks()
