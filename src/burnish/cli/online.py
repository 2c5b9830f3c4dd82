"""The functions that an online command names: rewards, tools and environments."""

from typing import Any

from burnish.cli.arguments import RewardArguments
from burnish.rewards.named import as_mapping, imported, named_reward, named_rewards

# What the built-in rewards read, so that a file's header may have them in any case.
REWARD_COLUMNS = ("solution", "nums", "target", "reference", "label", "expected_calls")


def trainer_arguments(given: RewardArguments) -> dict[str, Any]:
    models = [given.reward_model_name_or_path] if given.reward_model_name_or_path else []
    arguments: dict[str, Any] = {"reward_funcs": models + named_rewards(given.reward_funcs or [], given.reward_options)}
    if tools := getattr(given, "tools", None):
        arguments["tools"] = [imported(name) for name in tools]
    if factory := getattr(given, "environment_factory", None):
        arguments["environment_factory"] = imported(factory)
    judge, judge_options = getattr(given, "judge", None), as_mapping(getattr(given, "judge_options", None)) or None
    if judge or judge_options:
        arguments["judge"] = named_reward(judge or "burnish.rewards.get_pairwise_judge", judge_options, "judge_options")
    return arguments
