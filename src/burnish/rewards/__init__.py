"""Reward functions. Importing them loads neither PyTorch nor an optional dependency."""

from collections.abc import Callable
from functools import partial
from typing import Any

from burnish.rewards.accuracy import accuracy_reward, get_cosine_scaled_reward, reasoning_accuracy_reward
from burnish.rewards.countdown import countdown_reward
from burnish.rewards.form import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward
from burnish.rewards.judge import get_judge_reward, get_pairwise_judge
from burnish.rewards.label_match import get_label_match_reward
from burnish.rewards.meteor import get_meteor_reward
from burnish.rewards.tool_use import get_tool_use_reward

# By command-line name. A name that starts with `get_` is a factory: call it, with any options, for the reward function.
BUILT_IN: dict[str, Callable[..., Any]] = {
    "accuracy_reward": accuracy_reward,
    "reasoning_accuracy_reward": reasoning_accuracy_reward,
    "think_format_reward": think_format_reward,
    "countdown_reward": countdown_reward,
    "get_cosine_scaled_reward": get_cosine_scaled_reward,
    "get_repetition_penalty_reward": get_repetition_penalty_reward,
    # The lengths that TRL's command line uses.
    "get_soft_overlong_punishment": partial(
        get_soft_overlong_punishment, max_completion_len=1280, soft_punish_cache=256
    ),
    "get_tool_use_reward": get_tool_use_reward,
    "get_meteor_reward": get_meteor_reward,
    "get_label_match_reward": get_label_match_reward,
    "get_judge_reward": get_judge_reward,
}

__all__ = [
    "BUILT_IN",
    "accuracy_reward",
    "countdown_reward",
    "get_cosine_scaled_reward",
    "get_judge_reward",
    "get_label_match_reward",
    "get_meteor_reward",
    "get_pairwise_judge",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "get_tool_use_reward",
    "reasoning_accuracy_reward",
    "think_format_reward",
]
