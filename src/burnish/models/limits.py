"""What a model's config says about its inputs."""

import math
from typing import Any

from transformers import PreTrainedConfig

from burnish.declare import check


def get_layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Return each layer's config. If layers differ in an attribute, reading it from `config` itself raises."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * (getattr(config, "num_hidden_layers", None) or getattr(config, "depth", None) or 1)


def _rope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    return by_layer_type or [parameters]


def context_length(config: PreTrainedConfig) -> int | None:
    """The longest row that the model takes, if it has a limit."""
    return min(filter(None, map(_compute_layer_context, get_layer_configs(config.get_text_config()))), default=None)


def _compute_layer_context(config: PreTrainedConfig) -> int | None:
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not length or length < 0:
        return None
    stretched = [
        rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)
        for rope in _rope_settings(config)
        if rope.get("rope_type") in ("linear", "dynamic", "yarn")
    ]
    return int(max([length, *stretched]))


def length_independent_up_to(config: PreTrainedConfig) -> float:
    """Some rotary embeddings change with the longest row in the input, once it is longer than this."""
    thresholds = [math.inf]
    for layer in get_layer_configs(config.get_text_config()):
        for rope in _rope_settings(layer):
            if rope.get("rope_type") == "longrope":
                thresholds.append(rope["original_max_position_embeddings"])
            elif "dynamic" in rope.get("rope_type", ""):
                thresholds.append(layer.max_position_embeddings)
    return min(thresholds)


def experts_per_token(config: PreTrainedConfig) -> int | None:
    """Return the router's top-k, for its auxiliary loss."""
    layers = get_layer_configs(config.get_text_config())
    counts = {getattr(layer, "num_experts_per_tok", None) or getattr(layer, "moe_topk", None) or 0 for layer in layers}
    counts.discard(0)
    check(
        len(counts) <= 1,
        f"The router loss needs one `num_experts_per_tok` for all layers, got {sorted(counts)}. "
        "Set `router_aux_loss_coef=0`.",
    )
    return max(counts, default=None)
