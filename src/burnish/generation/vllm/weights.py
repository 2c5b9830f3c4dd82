"""The model in training as a checkpoint would hold it: whole, dense, and with its adapter added. It is only read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from burnish.declare import check
from burnish.models.loading import transformer_of
from burnish.models.sharding import read_whole

_UNSENDABLE_LORA_OPTIONS = ("lora_bias", "trainable_token_indices", "layer_replication")


@dataclass
class _Weight:
    name: str
    tensor: Tensor
    owner: Any
    lora_layers: list[Any] = field(default_factory=list)


def check_sendable(model: Any) -> None:
    """Refuse a model that vLLM's copy of the architecture could not be made equal to."""
    transformer = transformer_of(model)
    check(
        not getattr(transformer, "is_quantized", False) or getattr(transformer, "is_loaded_in_4bit", False),
        "Of quantised models, only those loaded with `load_in_4bit` can be sent to vLLM.",
    )
    if not is_peft_model(model):
        return
    for config in (model.peft_config[name] for name in model.active_adapters):
        check(config.peft_type == "LORA", f"vLLM takes LoRA adapters, not those of {type(config).__name__}.")
        for name in _UNSENDABLE_LORA_OPTIONS:
            check(not getattr(config, name), f"An adapter with `{name}` cannot be sent to vLLM.")
    for weight in _walk(transformer):
        for layer in weight.lora_layers:
            for variant in (type(each).__name__ for each in layer.lora_variant.values()):
                check(variant == "DoraLinearVariant", f"{weight.name} uses {variant}, which cannot be sent to vLLM.")

    embedding, embedding_lora = _unwrap(transformer.get_input_embeddings())
    head, head_lora = _unwrap(transformer.get_output_embeddings())
    check(
        not getattr(transformer.config, "tie_word_embeddings", False)
        or (embedding.weight is head.weight and not embedding_lora and not head_lora),
        "vLLM holds one matrix for this model's embeddings and head, but the adapter trains them apart. Leave them "
        "out of `target_modules`, and use `modules_to_save` on them only with `ensure_weight_tying=True`.",
    )


def checkpoint_tensors(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Matrices come in `dtype`, and one layer is whole at a time. Every rank must run through all of it."""
    transformer = transformer_of(model)
    distinct: dict[int, _Weight] = {}
    for weight in _walk(transformer):
        distinct.setdefault(id(weight.tensor), weight)
    # transformers renames, fuses and splits tensors on loading. Undoing a split takes all its parts, which lie in one
    # layer.
    for _, layer in groupby(distinct.values(), key=lambda weight: re.sub(r"(\.\d+)\..*", r"\1", weight.name)):
        tensors = {weight.name: _value(weight, device, dtype) for weight in layer}
        for name, tensor in revert_weight_conversion(transformer, tensors).items():
            yield name, tensor.contiguous()


def _unwrap(module: Any) -> tuple[Any, list[Any]]:
    """The module whose weights a forward pass uses, and the LoRA layers that act on it."""
    lora_layers = []
    while True:
        children = dict(module.named_children())
        if "_checkpoint_wrapped_module" in children:
            module = children["_checkpoint_wrapped_module"]
        elif "original_module" in children:
            copies = [module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save]
            module = copies[0] if copies else module.original_module
        elif "base_layer" in children:
            if set(module.active_adapters) & set(module.r):
                lora_layers.append(module)
            module = module.base_layer
        else:
            return module, lora_layers


def _walk(module: nn.Module, prefix: str = "") -> Iterator[_Weight]:
    owner, lora_layers = _unwrap(module)
    for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
        if name not in owner._non_persistent_buffers_set:
            adapting = [layer for layer in lora_layers if getattr(layer, "parameter_name", "weight") == name]
            yield _Weight(prefix + name, tensor, owner, adapting)
    for name, child in owner.named_children():
        yield from _walk(child, f"{prefix}{name}.")


@torch.no_grad()
def _value(weight: _Weight, device: torch.device, dtype: torch.dtype) -> Tensor:
    value = read_whole(weight.tensor).to(device)
    if weight.tensor is getattr(weight.owner, "weight", None) and hasattr(weight.owner, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        value = dequantize_4bit(value, getattr(weight.tensor, "quant_state", None) or weight.owner.quant_state)
    for layer in weight.lora_layers:
        value = _add_lora(value.float(), _whole_replica(layer, device))
    # vLLM keeps some vectors, such as a router's bias, in fp32.
    return value.to(dtype if value.ndim > 1 else torch.float32) if value.is_floating_point() else value


def _add_lora(value: Tensor, layer: Any) -> Tensor:
    for name in layer.active_adapters:
        if name in layer.r and name not in layer.merged_adapters:
            value = value + layer.get_delta_weight(name).to(value.device)
            if name in layer.lora_variant:  # DoRA sets the norm of each output's weights
                inputs = 0 if layer.fan_in_fan_out else 1
                magnitude = layer.lora_magnitude_vector[name].weight.unsqueeze(inputs)
                value = value * magnitude / value.norm(dim=inputs, keepdim=True)
    return value


def _whole_replica(module: Any, device: torch.device) -> Any:
    """A LoRA layer with its own parameters gathered, for PEFT to compute with. FSDP forbids `copy`."""
    replica = object.__new__(type(module))
    parameters = {name: read_whole(each).to(device).float() for name, each in module.named_parameters(recurse=False)}
    children = {
        name: child if name == "base_layer" else _whole_replica(child, device)
        for name, child in module.named_children()
    }
    vars(replica).update(vars(module), _parameters=parameters, _modules=children)
    return replica
