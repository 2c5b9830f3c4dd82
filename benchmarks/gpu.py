"""Time training steps on one GPU beside TRL, offline, and print a Markdown table.

A case is METHOD-MODEL-SEQUENCES[-TRAIT], on a Llama with random weights. The traits are `long` (a shared system
message), `text` (rows of 2,048 tokens that share nothing) and `named` (Burnish loads a bf16 checkpoint by name).
Each setting runs in its own process, in the given order, until the timeout. The peer is TRL's fastest setting that ran.
"""

import argparse
import copy
import gc
import importlib
import itertools
import json
import subprocess
import sys
import tempfile
import time

import torch
import transformers
from datasets import Dataset
from measure import FASTEST, GROUP, ON_GPU, QUIET, now
from workloads import Workload, build_random_model, distinct_tokens, load_tokenizer, read_problems, rows

WARMUP_STEPS = 5
TEXT_LENGTH = 2048
CASES = """
    sft-135m-8 sft-1b-8 lora-1b-8 dpo-1b-8 dpo-1b-64 sft-1b-64 sft-1b-64-long dpo-1b-32-long sft-1b-8-text
    grpo-1b-64 lora-8b-16 lora-8b-2-text lora-8b-16-named
""".split()  # noqa: SIM905
SETTINGS = {
    "burnish": {"torch_compile": True},
    "trl-tuned": {"use_liger_kernel": True},
    "trl": {},
    "burnish-eager": {"torch_compile": False},
    "trl-compiled": {"torch_compile": True},
}
# One case for each distinct graph.
CACHE_CASES = ["sft-135m-8", "dpo-1b-8", "lora-1b-8", "lora-8b-2", "grpo-1b-8"]


class StepTimer(transformers.TrainerCallback):
    """Synchronizes only around the timed steps, so that host work may overlap device work."""

    def __init__(self):
        self.timestamps = [now()]

    def on_step_end(self, args, state, control, **_):
        if state.global_step in (WARMUP_STEPS, args.max_steps):
            self.timestamps.append(now())


def attend_without_padding(module, query, key, value, attention_mask, *, position_ids, scaling, **_):
    """Variable-length flash attention for TRL's `padding_free`, which otherwise needs the flash-attn package."""
    if not hasattr(position_ids, "offsets"):
        starts = (position_ids[0] == 0).nonzero()[:, 0]
        position_ids.offsets = torch.nn.functional.pad(starts, (0, 1), value=position_ids.shape[1]).int()
        position_ids.max_length = int(position_ids.offsets.diff().max())
    states = (tensor[0].transpose(0, 1).bfloat16().contiguous() for tensor in (query, key, value))
    lengths = (position_ids.offsets, position_ids.offsets, position_ids.max_length, position_ids.max_length)
    return torch.ops.aten._flash_attention_forward(*states, *lengths, 0.0, True, False, scale=scaling)[0][None], None


def count_text_flops(model, token_count, is_lora):
    """Matmuls and causal attention, forward and backward. Frozen weights get no gradient."""
    config = model.config
    weight_count = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    attention = 6 * config.num_hidden_layers * config.hidden_size * TEXT_LENGTH
    return token_count * ((4 if is_lora else 6) * weight_count + attention)


def measure_case(case, options, tokenizer, directory):
    method, size, sequence_count, *traits = case.split("-")
    kind = "sft" if method == "lora" else method
    library = importlib.import_module(options.worker.partition("-")[0])
    batch_size = int(sequence_count) // (2 if kind == "dpo" else 1)
    timed_steps = min(3, options.steps) if kind == "grpo" else options.steps
    settings = FASTEST | QUIET | SETTINGS[options.worker] | {"logging_steps": WARMUP_STEPS}
    settings |= {"per_device_train_batch_size": batch_size, "max_steps": WARMUP_STEPS + timed_steps, "seed": 0}
    workload = Workload(kind, frozenset("4k" if trait == "text" else trait for trait in traits))
    distinct_rows = list(rows(workload, read_problems(options.data, 100 if "text" in traits else 1000)))
    dataset = Dataset.from_list(
        list(itertools.islice(itertools.cycle(distinct_rows), batch_size * settings["max_steps"]))
    )

    model = build_random_model(size, tokenizer, options.layers)
    flops = count_text_flops(model, batch_size * TEXT_LENGTH, method == "lora") if "text" in traits else None
    if "named" in traits:
        model.save_pretrained(model_directory := f"{directory}/model")
        model, settings["gradient_checkpointing"] = model_directory, None
    else:
        model.to(getattr(torch, "bfloat16" if size == "8b" else options.dtype))
    arguments = {}
    if kind == "grpo":
        settings |= {"num_generations": GROUP, "max_completion_length": 256}
        arguments["reward_funcs"] = distinct_tokens
    else:
        settings["max_length"] = TEXT_LENGTH
    if kind == "dpo":
        arguments["ref_model"] = copy.deepcopy(model)
    if method == "lora":
        from peft import LoraConfig

        arguments["peft_config"] = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    if options.worker == "trl-tuned" and kind == "sft" and "text" not in traits:
        transformers.AttentionInterface.register("without_padding", attend_without_padding)
        model.config._attn_implementation = "without_padding"
        settings |= {"padding_free": True, "max_length": None}

    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    config = getattr(library, f"{kind.upper()}Config")(f"{directory}/run", **settings)
    trainer_class = getattr(library, f"{kind.upper()}Trainer")
    trainer = trainer_class(model=model, args=config, train_dataset=dataset, processing_class=tokenizer, **arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(timer := StepTimer())
    trainer.train()
    start, warm, end = timer.timestamps
    return {
        "step_ms": 1000 * (end - warm) / timed_steps,
        "warmup_s": warm - start,
        "peak_gb": torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else 0.0,
        "tflops": flops and flops * timed_steps / (end - warm) / 1e12,
        "loss": None if kind == "grpo" else trainer.state.log_history[0]["loss"],  # each samples its own completions
    }


def run_worker(options):
    tokenizer = load_tokenizer(options.tokenizer)
    for case in options.cases:
        if case.endswith("-named") and options.worker != "burnish":
            continue
        with tempfile.TemporaryDirectory() as directory:
            try:
                print(json.dumps({"case": case} | measure_case(case, options, tokenizer, directory)), flush=True)
            except torch.OutOfMemoryError:
                print(f"{options.worker} ran out of memory in {case}.", file=sys.stderr)
        gc.collect()
        torch.compiler.reset()
        torch.cuda.empty_cache()


def start_worker(setting, cases, options, **overrides):
    flags = {name: getattr(options, name) for name in ("tokenizer", "data", "dtype", "steps", "layers")} | overrides
    command = [sys.executable, __file__, f"--worker={setting}", *cases]
    command += [f"--{name}={value}" for name, value in flags.items() if value is not None]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def collect_results(process, timeout):
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        process.kill()
        output = process.communicate()[0]
    return {result["case"]: result for result in (json.loads(line) for line in output.splitlines() if line[:2] == '{"')}


def format_row(case, results):
    """`results` has the result of each setting that ran the case."""
    actual = results.get("burnish") or results.get("burnish-eager")
    peers = {setting: result for setting, result in results.items() if setting.startswith("trl")}
    if actual is None:
        return f"| {case} | did not run |"
    cells = [
        case,
        *(f"{actual[name]:.1f}" if actual[name] else "" for name in ("step_ms", "warmup_s", "peak_gb", "tflops")),
    ]
    cells.append(f"{results['burnish-eager']['step_ms']:.1f}" if "burnish-eager" in results else "")
    if peers:
        fastest = min(peers, key=lambda setting: peers[setting]["step_ms"])
        peer = peers[fastest]
        cells += [f"{peer['step_ms']:.1f} ({fastest})", f"{peer['step_ms'] / actual['step_ms']:.1f}x", ", ".join(peers)]
        cells.append("" if actual["loss"] is None else f"{abs(actual['loss'] - peer['loss']):.0e}")
    return f"| {' | '.join(cells)} |"


def compare_settings(options):
    deadline, results = time.monotonic() + options.timeout, {case: {} for case in options.cases}
    for setting in options.settings:
        if time.monotonic() < deadline:
            process = start_worker(setting, options.cases, options)
            for case, result in collect_results(process, deadline - time.monotonic()).items():
                results[case][setting] = result
                print(setting, result, file=sys.stderr)
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU", f"with PyTorch {torch.__version__}\n")
    columns = ["Case", "Burnish, ms", "Warm-up, s", "GB", "TFLOP/s", "Eager, ms", "Peer, ms", "Speed-up"]
    columns += ["Peer's settings that ran", "Gap in loss"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for case, case_results in results.items():
        print(format_row(case, case_results))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--tokenizer", help="a directory with one; by default, one is trained on the spot")
    parser.add_argument("--data", help="JSONL with `question`, `right` and a list `wrong`; by default, generated")
    parser.add_argument("--dtype", default="float32", help="of the weights, except the 8b model's, which are bf16")
    parser.add_argument("--steps", type=int, default=10, help="timed steps")
    parser.add_argument("--layers", type=int, help="replaces the model's number of layers")
    parser.add_argument("--timeout", type=float, default=3600, help="in seconds, for all settings")
    parser.add_argument("--fill-cache", action="store_true", help="only compile Burnish's kernels, in parallel")
    parser.add_argument("--worker", choices=SETTINGS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        run_worker(options)
    elif options.fill_cache:
        processes = [start_worker("burnish", [case], options, layers=2, steps=1) for case in CACHE_CASES]
        deadline = time.monotonic() + 150
        for process in processes:
            collect_results(process, deadline - time.monotonic())
    else:
        compare_settings(options)


if __name__ == "__main__":
    main()
