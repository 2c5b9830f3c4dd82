"""How many tokens fit in a pack, from the model's shape and the device's free memory."""

import math
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, PreTrainedModel

from burnish.data.packer import Budget
from burnish.models.limits import get_layer_configs

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_USABLE = 0.7  # of free memory; the rest covers the logits, fragmentation and error in the estimate
_LOGIT_SHARE = 0.15  # of free memory, from that rest
_SMALLEST_PACK = 256
_GPU_TARGET = 16384
# A CPU is at full speed on a few hundred tokens. Only tiny models gain from more, by needing fewer calls.
_CPU_TARGET_BYTES, _CPU_TARGET_RANGE = 2**29, (384, 8192)


def choose_budget(
    models: Sequence[PreTrainedModel],
    device: torch.device,
    *,
    mixed_precision: bool = False,
    checkpointing: bool | None = None,
    max_tokens: int | None = None,
    has_master_weights: bool = False,
) -> Budget:
    """For `models` that train together.

    `checkpointing` is on for every pack, off for every pack, or (None) on for those that need it.
    `has_master_weights` says that half-precision weights will get a residual and fp32 moments.
    """
    layers = min(len(get_layer_configs(model.config.get_text_config())) for model in models)
    per_token = sum(_estimate_activation_bytes(model, mixed_precision) for model in models)
    available = _USABLE * (
        free_bytes(device) - sum(_bytes_still_to_allocate(each, mixed_precision, has_master_weights) for each in models)
    )

    def tokens(bytes_per_token: float) -> int:
        # Powers of two, so that small changes in free memory do not change a run's rounding.
        return 2 ** int(math.log2(max(_SMALLEST_PACK, available / bytes_per_token)))

    plain = tokens(per_token)
    # Checkpointing keeps each layer's input, about a twentieth of its activations, and reruns one at a time.
    checkpointed = tokens(per_token * min(1, 1 / 20 + 2 / layers))
    limit = max_tokens or (plain if checkpointing is False else checkpointed)
    target = _GPU_TARGET
    if device.type == "cpu":
        target = min(max(int(_CPU_TARGET_BYTES / per_token), _CPU_TARGET_RANGE[0]), _CPU_TARGET_RANGE[1])
    uncheckpointed = plain if checkpointing is None else math.inf
    max_logits = tokens((2 if mixed_precision else 4) * _USABLE / _LOGIT_SHARE)
    return Budget(max_tokens or int(min(target, uncheckpointed, limit)), uncheckpointed, limit, max_logits)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdigit():
        free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def cache_bytes_per_token(model: PreTrainedModel) -> int:
    """Roughly what `generate` keeps of a token."""
    value_count = 0
    for layer in get_layer_configs(model.config.get_text_config()):
        heads = getattr(layer, "num_attention_heads", 1)
        head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        value_count += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_dim
    return value_count * model.dtype.itemsize


def estimate_layer_activations(config: PreTrainedConfig) -> list[int]:
    """For each layer, roughly how many values it keeps of a token for the backward pass."""
    return [_estimate_activations(layer) for layer in get_layer_configs(config)]


def _estimate_activations(config: PreTrainedConfig) -> int:
    def largest(name: str) -> int:
        value = getattr(config, name, None) or 0
        return max(value) if isinstance(value, list) else value

    hidden = config.hidden_size
    attention = max(hidden, largest("num_attention_heads") * largest("head_dim"))
    expert = largest("moe_intermediate_size") or largest("intermediate_size")
    top_k = largest("num_experts_per_tok") or largest("top_k_experts")
    inner = max(largest("intermediate_size"), top_k * (expert + hidden)) or 8 * hidden
    return 8 * hidden + 6 * attention + 4 * inner


def _estimate_activation_bytes(model: PreTrainedModel, mixed_precision: bool) -> float:
    """Of one token in all layers."""
    values: float = sum(estimate_layer_activations(model.config.get_text_config()))
    if any(isinstance(module, nn.Dropout) and module.p for module in model.modules()):
        values *= 1.5  # masks, and an adapter's own copy of each input
    return values * (3 if mixed_precision or model.dtype.itemsize == 2 else 4)  # norms stay in fp32


def _bytes_still_to_allocate(model: nn.Module, mixed_precision: bool, has_master_weights: bool) -> int:
    """Gradients, Adam's two moments and autocast's copy of the weights."""
    total = 0
    for parameter in model.parameters():
        local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        is_half_with_master = has_master_weights and local.element_size() == 2
        total += (6 if is_half_with_master else 3) * local.nbytes * parameter.requires_grad
        total += local.nbytes // 2 * (mixed_precision and local.dtype == torch.float32)
    return total
