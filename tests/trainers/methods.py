"""A small run of each trainer."""

import burnish
from tests import tiny
from tests.online.runs import share_low
from tests.trainers.runs import build

METHODS = [name.removesuffix("Trainer") for name in burnish.__all__ if name.endswith("Trainer")]
ROW_KINDS = {"SFT": "text", "KTO": "labelled", "BCO": "labelled", "PRM": "steps", "GKD": "completion"}
ROW_KINDS |= dict.fromkeys(["DPO", "CPO", "ORPO", "Reward"], "pairs")
ROW_KINDS |= dict.fromkeys(["GRPO", "RLOO", "PPO", "OnlineDPO", "Distillation"], "prompts")


def build_method(method, model_dir, output_dir, rows=None, trainer=None, **options):
    """Return a trainer with the rewards or teacher that `method` needs, and completions of three tokens."""
    rewards, teacher = {"reward_funcs": share_low}, {"teacher_model": model_dir}
    groups = {"num_generations": 2, "max_completion_length": 3}
    arguments, defaults = {
        "GRPO": (rewards, groups),
        "RLOO": (rewards, groups),
        "PPO": (rewards, {"response_length": 3, "num_ppo_epochs": 1, "num_sample_generations": 0}),
        "OnlineDPO": (rewards, {"max_new_tokens": 3}),
        "Distillation": (teacher, {"max_completion_length": 3}),
        "GKD": (teacher, {"max_new_tokens": 3}),
    }.get(method, ({}, {}))
    rows = tiny.rows(ROW_KINDS[method]) if rows is None else rows
    return build(method, model_dir, rows, output_dir, trainer=arguments | (trainer or {}), **defaults | options)
