"""Help for each command, built without importing torch or transformers."""

import argparse
import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from burnish.cli.arguments import (
    ONLINE_ARGUMENTS,
    ChatArguments,
    DataArguments,
    ModelConfig,
    RewardArguments,
    ShowArguments,
)
from burnish.cli.flags import flag_help
from burnish.cluster.options import ClusterOptions, ExploringOptions
from burnish.experience.options import GatewayOptions
from burnish.trainers.online.distillation_options import DistillationOptions, GKDOptions
from burnish.trainers.online.options import GRPOOptions, OnlineDPOOptions, PPOOptions, RLOOOptions
from burnish.trainers.options import (
    BCOOptions,
    CPOOptions,
    DPOOptions,
    KTOOptions,
    ORPOOptions,
    PRMOptions,
    RewardOptions,
    SFTOptions,
)

SUMMARIES = {
    "sft": "Fine-tune a model on text or conversations.",
    "dpo": "Train a model on preference pairs.",
    "kto": "Train a model on answers that are each labelled good or bad.",
    "bco": "The same with a binary classifier's loss.",
    "orpo": "Fine-tune on preference pairs by their odds ratio, with no reference.",
    "cpo": "Train on preference pairs with CPO or SimPO, with no reference.",
    "reward": "Train a reward model on preference pairs.",
    "prm": "Train a reward model on labelled steps.",
    "grpo": "Train a model on rewards for its own completions, with tools if you like.",
    "rloo": "The same with REINFORCE and a leave-one-out baseline.",
    "ppo": "The same with a value model.",
    "online-dpo": "Train a model to prefer the better of two of its own completions.",
    "distillation": "Train a model to match a teacher on its own completions.",
    "gkd": "The same on a mix of the dataset's answers and its own.",
    "run": "Train an agent: explorers, an experience buffer and a trainer, side by side on Ray.",
    "serve": "Serve a model as OpenAI's API does, and record its episodes for `burnish run --mode train`.",
    "buffer": "Count a run's experience, list the episodes that await rewards, and give those.",
    "chat": "Talk to a model.",
    "control": "Train, evaluate, film and export agents for Gymnasium and PettingZoo.",
    "sim": "Serve a simulator to a skills agent on another machine.",
    "studio": "Open a local page to configure, launch and watch runs, and to label data.",
    "env": "Print versions and devices, for a bug report.",
    "data show": "Print a row as the model will see it, with statistics on the dataset.",
    "data clean": "Drop empty, malformed, duplicate and unwanted rows, and keep them aside with their reasons.",
    "data convert": "Rename columns, and change the layout or the kind of file.",
    "data compare": "Show how two datasets, or two versions of one, differ.",
    "data score": "Add each row's difficulty, quality and diversity.",
    "data select": "Take the best rows by weighted priority, round by round.",
    "data synthesize": "Have a model rewrite prompts, or write answers or pairs by best-of-n.",
    "data plan": "Have a model draft a pipeline, which is checked and shown but not run.",
    "data run": "Run a pipeline of those steps from a YAML file.",
    "data query": "Query stored scores in SQL.",
}

TRAINER_OPTIONS = {
    "sft": SFTOptions,
    "dpo": DPOOptions,
    "kto": KTOOptions,
    "bco": BCOOptions,
    "orpo": ORPOOptions,
    "cpo": CPOOptions,
    "reward": RewardOptions,
    "prm": PRMOptions,
    "grpo": GRPOOptions,
    "rloo": RLOOOptions,
    "ppo": PPOOptions,
    "online-dpo": OnlineDPOOptions,
    "distillation": DistillationOptions,
    "gkd": GKDOptions,
}

# What a stage of `burnish run` can be.
EXPLORING_METHODS = ("grpo", "rloo")
OFFLINE_METHODS = ("sft", "dpo", "kto", "bco", "orpo", "cpo", "gkd")

_OF_AGENTS: dict[str, type] = {
    "model": ModelConfig,
    "data": DataArguments,
    "reward": RewardArguments,
    "exploring": ExploringOptions,
    "GRPO": GRPOOptions,
}
OPTION_GROUPS: dict[str, dict[str, type]] = {
    **{
        command: {"model": ModelConfig, "data": DataArguments}
        | ({"reward": ONLINE_ARGUMENTS[command]} if command in ONLINE_ARGUMENTS else {})
        | {command.upper(): options}
        for command, options in TRAINER_OPTIONS.items()
    },
    "run": {"cluster": ClusterOptions, **_OF_AGENTS},
    "serve": {"endpoint": GatewayOptions, **_OF_AGENTS},
    "chat": {"chat": ChatArguments},
    "data show": {"data": DataArguments, "encoding": ShowArguments},
}
_POSITIONALS = {"run": "FILE ", "serve": "[FILE] ", "chat": "MODEL ", "data show": "[DATASET] "}


def _training_arguments() -> Iterator[tuple[str, str]]:
    """The name and help of each field of `TrainingArguments`, from its source: importing it takes seconds."""
    spec = importlib.util.find_spec("transformers")
    assert spec is not None and spec.origin is not None
    module = ast.parse(Path(spec.origin).with_name("training_args.py").read_bytes())
    (definition,) = (node for node in module.body if getattr(node, "name", None) == "TrainingArguments")
    for node in ast.iter_child_nodes(definition):
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.target.id[0] != "_":
            texts = (
                value.value
                for mapping in ast.walk(node)
                if isinstance(mapping, ast.Dict)
                for key, value in zip(mapping.keys, mapping.values, strict=True)
                if getattr(key, "value", None) == "help" and isinstance(value, ast.Constant)
            )
            yield node.target.id, str(next(texts, "")).replace("%%", "%")


def help_parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"burnish {command}",
        usage=f"%(prog)s {_POSITIONALS.get(command, '')}[--config FILE] [--OPTION VALUE ...]",
        description=SUMMARIES[command],
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these options. Flags override it.")
    listed = set()
    for title, options in OPTION_GROUPS[command].items():
        group = parser.add_argument_group(f"{title} options")
        for name, text in flag_help(options):
            group.add_argument(f"--{name}", metavar="", help=text.replace("%", "%%"))
            listed.add(name)
    if command in TRAINER_OPTIONS:
        group = parser.add_argument_group("launch options", "Any flag of `accelerate launch` is taken too.")
        group.add_argument("--num_processes", metavar="", help="Processes to train on. By default, one for each GPU.")
        presets = "single_gpu, multi_gpu, zero1, zero2, zero3 or fsdp2"
        group.add_argument("--accelerate_config", metavar="", help=f"An accelerate config file, or {presets}.")
    if command == "run":
        methods = ", ".join((*EXPLORING_METHODS, *OFFLINE_METHODS))
        parser.add_argument("--method", metavar="", help=f"One of {methods}. Each takes its own command's options.")
    if command in (*TRAINER_OPTIONS, "run"):
        group = parser.add_argument_group("options from transformers.TrainingArguments")
        for name, text in _training_arguments():
            if name not in listed:
                group.add_argument(f"--{name}", metavar="", help=text.replace("%", "%%"))
    return parser
