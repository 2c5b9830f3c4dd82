"""Recognise PEFT's plain LoRA layers, for which there are shortcuts."""

from typing import Any

import torch
from torch import Tensor


def is_lora(module: Any) -> bool:
    return type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ == "Linear"


def is_plain_lora_config(config: Any) -> bool:
    """Whether this PEFT config describes LoRA that neither reads nor changes the base weights, except to merge."""
    if getattr(config, "peft_type", None) != "LORA":
        return False
    has_variant = config.use_dora or config.target_parameters or config.trainable_token_indices
    return config.init_lora_weights in (True, False, "gaussian") and not has_variant


def is_plain_lora(module: Any) -> bool:
    """Whether it now only adds a product of two matrices to its base layer's weight."""
    if not is_lora(module):
        return False
    hooked = any(each._forward_hooks or each._forward_pre_hooks for each in module.modules() if each is not module)
    return not (
        hooked or module.merged or module.disable_adapters or module.lora_variant or any(module.lora_bias.values())
    )


def active_adapters(module: Any) -> list[str]:
    return [name for name in module.active_adapters if name in module.lora_A]


def forward_in_one_pass(module: Any, inputs: Tensor) -> Tensor:
    """For a plain layer in fp32. PEFT makes three passes over the wide result: to write, scale and add it."""
    result = module.base_layer(inputs)
    for name in active_adapters(module):
        narrow = module.lora_A[name](module.lora_dropout[name](inputs)) * module.scaling[name]
        result = torch.addmm(result.flatten(0, -2), narrow.flatten(0, -2), module.lora_B[name].weight.T).view_as(result)
    return result
