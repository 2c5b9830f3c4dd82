"""Time one workload on one library in this process, and print the result as JSON. See compare.py."""

import argparse
import importlib
import importlib.util
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from datasets import Dataset
from interleave import READY
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
    set_seed,
)
from workloads import (
    OTHER_FAMILY,
    SMALL_MODEL,
    TRAINERS,
    VISION_MODEL,
    Workload,
    distinct_tokens,
    generated_problems,
    read_problems,
    rows,
    save_large_vocabulary,
)

ON_GPU = torch.cuda.is_available()
GROUP = 8
# TRL's defaults, bf16 and checkpointing, would slow it down on many CPUs.
FASTEST = {"use_cpu": not ON_GPU, "bf16": ON_GPU, "gradient_checkpointing": False}
QUIET = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    def __init__(self, is_paced=False):
        self.step_starts, self.step_ends, self.saves = [], [], []
        self._is_paced = is_paced

    def on_step_begin(self, *_, **__):
        if self._is_paced:
            print(READY, flush=True)
            input()
        self.step_starts.append(now())

    def on_step_end(self, *_, **__):
        self.step_ends.append(now())

    def on_save(self, *_, **__):
        self.saves.append(now() - self.step_ends[-1])


def module_with(library, method):
    """Where the library keeps a trainer, or None."""
    path = f"{library.__name__}.experimental.{method.lower().replace('onlinedpo', 'online_dpo')}"
    if f"{method}Trainer" in library.__all__:
        return library
    return importlib.import_module(path) if importlib.util.find_spec(path) else None


def load(kind, options, **settings):
    return kind.from_pretrained(options.model, dtype=torch.float32, **settings)


def particulars(method, options, dataset):
    """The config's settings and the trainer's arguments that a method needs of its own."""
    if method in ("GRPO", "RLOO"):
        return {"num_generations": GROUP, "max_completion_length": options.tokens}, {"reward_funcs": distinct_tokens}
    if method in ("SFT", "DPO", "KTO", "Reward"):
        packing = {"packing": True} if options.workload.has("packed") else {}
        return {"max_length": 4000 if options.workload.has("4k") else 2048} | packing, {}

    # TRL's experimental trainers load no tokenizer, and some load no model.
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    settings, arguments = {"max_length": 2048}, {"processing_class": tokenizer}
    if method == "PRM":
        return settings, arguments | {"model": load(AutoModelForTokenClassification, options, num_labels=2)}
    arguments["model"] = load(AutoModelForCausalLM, options)
    if method == "OnlineDPO":
        return settings | {"max_new_tokens": options.tokens}, arguments | {"reward_funcs": distinct_tokens}
    if method in ("Distillation", "GKD"):  # a teacher of the student's size; GKD samples all answers, as the other does
        own = (
            {"max_new_tokens": options.tokens, "lmbda": 1.0}
            if method == "GKD"
            else {"max_completion_length": options.tokens}
        )
        teacher = load(AutoModelForCausalLM, options).requires_grad_(False)
        teacher.get_output_embeddings().weight.mul_(1.1)  # or every gradient would be 0
        return own, arguments | {"teacher_model": teacher}
    if method == "PPO":
        tokenizer.padding_side = "left"
        ids = tokenizer.apply_chat_template(list(dataset["prompt"]), add_generation_prompt=True)["input_ids"]
        arguments |= dict.fromkeys(("train_dataset", "eval_dataset"), Dataset.from_dict({"input_ids": ids}))
        arguments["ref_model"] = load(AutoModelForCausalLM, options)
        for name in ("reward_model", "value_model"):
            arguments[name] = load(AutoModelForSequenceClassification, options, num_labels=1)
        sampling = {"response_length": options.tokens, "stop_token": "eos", "num_sample_generations": 0}
        return sampling | {"total_episodes": 2 * options.rows * options.steps}, arguments
    return settings | {"remove_unused_columns": False}, arguments


def build_trainer(library, options, dataset, output_dir, **settings):
    method = TRAINERS[options.workload.method]
    library = module_with(library, method)
    config_class = getattr(library, f"{method}Config")
    set_seed(0)
    own_settings, arguments = particulars(method, options, dataset)
    if options.library == "trl" and hasattr(config_class, "loss_top_k"):  # TRL 1.5.1 approximates unless told not to
        settings |= {"loss_top_k": 0, "top_p": 1.0, "max_length": 2048}
    if options.workload.has("images"):  # one tile for each image, where the default of 17 would take minutes
        processor = AutoProcessor.from_pretrained(VISION_MODEL, do_image_splitting=False, padding_side="left")
        arguments |= {"model": VISION_MODEL, "processing_class": processor}
    settings["use_liger_kernel"] = options.liger
    if options.workload.has("compiled") and options.library == "burnish":
        settings["torch_compile"] = True
    adapter = None
    if options.workload.has("lora"):
        from peft import LoraConfig

        adapter = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    config = config_class(output_dir, seed=0, **FASTEST, **QUIET | settings, **own_settings)
    set_seed(0)
    arguments = {"model": options.model, "train_dataset": dataset} | arguments
    return getattr(library, f"{method}Trainer")(args=config, peft_config=adapter, **arguments)


def rows_for(options, steps):
    count = options.workload.step_rows(options.rows) * steps
    return list(rows(options.workload, read_problems(options.data, max(100, 4 + count))))


def batch_sizes(options):
    step_rows = options.workload.step_rows(options.rows)
    batch = options.micro_batch or step_rows
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), batch)
    return sizes | {"gradient_accumulation_steps": step_rows // batch}


def train(library, options, output_dir, callback, **settings):
    dataset = Dataset.from_list(rows_for(options, options.steps))
    trainer = build_trainer(
        library, options, dataset, output_dir, max_steps=options.steps, **batch_sizes(options), **settings
    )
    trainer.add_callback(callback)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def time_steps(library, options, output_dir):
    losses = train(library, options, output_dir, clock := Clock(options.paced))
    durations = [end - start for start, end in zip(clock.step_starts, clock.step_ends, strict=True)]
    seconds = (clock.step_ends[-1] - clock.step_ends[0]) / (options.steps - 1)
    return {"seconds": seconds, "step_durations": durations, "losses": losses}


def time_saving(library, options, output_dir):
    train(library, options, output_dir, clock := Clock(), save_strategy="steps", save_steps=1, save_total_limit=1)
    return {"seconds": statistics.median(clock.saves)}


def time_process(*command):
    start = now()
    subprocess.run(list(map(str, command)), check=True)
    return {"seconds": now() - start}


def time_start(library, options, output_dir):
    job = {"method": TRAINERS[options.workload.method], "model": options.model, "rows": rows_for(options, 1)}
    job["settings"] = FASTEST | QUIET | {"output_dir": output_dir}
    return time_process(sys.executable, Path(__file__).with_name("start.py"), options.library, json.dumps(job))


def time_command(library, options, output_dir):
    data = Path(output_dir, "data")
    Dataset.from_list(rows_for(options, options.steps)).to_json(data / "train.jsonl")
    settings = FASTEST | QUIET | batch_sizes(options) | {"max_steps": options.steps, "dtype": "float32"}
    settings |= {"model_name_or_path": options.model, "dataset_name": data, "output_dir": Path(output_dir, "run")}
    flags = (word for name, value in settings.items() for word in (f"--{name}", value))
    return time_process(Path(sys.executable).with_name(options.library), options.workload.method, *flags)


def time_evaluation(library, options, output_dir):
    dataset = Dataset.from_list(rows_for(options, 2)[: 2 * options.workload.step_rows(options.rows)])
    trainer = build_trainer(library, options, dataset, output_dir, **batch_sizes(options))
    trainer.evaluate(trainer.train_dataset.select([0]))
    start = now()
    loss = trainer.evaluate(trainer.train_dataset)["eval_loss"]
    return {"seconds": now() - start, "losses": [loss]}


def time_generation(library, options, output_dir):
    """A step's groups, each row to the full length. TRL leaves this to `model.generate`."""
    device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    problems = read_problems(options.data, 4 + 2 * options.rows // GROUP)
    chats = [row["prompt"] for row in rows(options.workload, problems) for _ in range(GROUP)]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def with_transformers(tokens):
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(**batch.to(device), do_sample=True, temperature=1.0, top_k=0, top_p=1.0, **lengths)

    def with_burnish(tokens):
        from burnish.generation.builtin import BuiltInGenerator
        from burnish.generation.protocol import Request

        prompts = [ids[mask == 1].numpy() for ids, mask in zip(batch.input_ids, batch.attention_mask, strict=True)]
        with (generator := BuiltInGenerator(model)).session():
            generator.generate([Request(prompt, tokens, seed=seed) for seed, prompt in enumerate(prompts)])

    generate = with_burnish if options.library == "burnish" else with_transformers
    generate(2)
    start = now()
    generate(options.tokens)
    return {"seconds": now() - start}


def time_preparation(library, options, output_dir):
    dataset = Dataset.from_list(list(rows(options.workload, [*generated_problems(options.chats + 4)])))
    options.model = AutoModelForCausalLM.from_pretrained(options.model)
    start = now()
    build_trainer(library, options, dataset, output_dir)
    return {"seconds": now() - start}


JOBS = {"evaluate": time_evaluation, "prepare": time_preparation, "save": time_saving}
JOBS |= {"start": time_start, "command": time_command}


def timer_of(workload):
    usual = time_generation if workload.method == "generate" else time_steps
    return next((timer for trait, timer in JOBS.items() if workload.has(trait)), usual)


def add_options(parser):
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--data", help="JSONL with `question`, `right` and a list `wrong`; by default, generated")
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--rows", type=int, default=8, help="sequences in a step; a pair is two; online, twice this")
    parser.add_argument("--tokens", type=int, default=128, help="in a generated completion")
    parser.add_argument("--chats", type=int, default=20_000, help="rows in a `prepare` workload")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["burnish", "trl"])
    parser.add_argument("workload", type=Workload.parse)
    parser.add_argument("--micro-batch", type=int, help="by default, the whole step")
    parser.add_argument("--paced", action="store_true", help="wait for interleave.py before each step")
    parser.add_argument("--liger", action="store_true")
    add_options(parser)
    options = parser.parse_args()

    library, workload = importlib.import_module(options.library), options.workload
    if workload.method in TRAINERS and not module_with(library, TRAINERS[workload.method]):
        print("null")  # this release has no such trainer
        return
    with tempfile.TemporaryDirectory() as output_dir, tempfile.TemporaryDirectory() as model_dir:
        if workload.has("vocabulary"):
            save_large_vocabulary(model_dir, options.model)
        options.model = (
            model_dir if workload.has("vocabulary") else OTHER_FAMILY if workload.has("gpt2") else options.model
        )
        result = {"losses": []} | timer_of(workload)(library, options, output_dir)
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"library": f"{options.library} {library.__version__}", "peak_gb": peak / 2**30, **result}))


if __name__ == "__main__":
    main()
