"""Store the frozen linear weights of an fp32 model in bf16, the dtype to which autocast rounds them in any case.

Such a layer is called "narrowed". Outside autocast it converts its weight on each call, so the model stays usable.
"""

import threading
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from burnish.models.lora import is_lora
from burnish.models.sharding import is_split


class NarrowedLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return _apply_linear(inputs, self.weight, self.bias)


class NarrowedConv1D(Conv1D):
    def forward(self, inputs: Tensor) -> Tensor:
        return _apply_linear(inputs, self.weight.T, self.bias)


_NARROWED_CLASSES: dict[type, type] = {nn.Linear: NarrowedLinear, Conv1D: NarrowedConv1D}


def _apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_autocast = torch.is_autocast_enabled(inputs.device.type)
    return nn.functional.linear(inputs, weight if is_autocast else weight.to(inputs.dtype), bias)


def is_narrowed(module: nn.Module) -> bool:
    return type(module) in (NarrowedLinear, NarrowedConv1D)


def narrow_frozen_linears(model: Any, lossless_only: bool, exclude: Container[Tensor] = ()) -> None:
    """Narrow each linear layer whose fp32 weight is frozen, untied and not in `exclude`.

    With `lossless_only`, a weight is narrowed only if bf16 holds its values exactly, as with a bf16 checkpoint.
    """
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    fp32_names = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    for name, module in model.named_modules():
        if _can_narrow(module) and not any(fp32_name in name for fp32_name in fp32_names):
            weight = module.weight
            if weight.requires_grad or weight.is_meta or weight in embeddings or weight in exclude:
                continue
            if not lossless_only or torch.equal(weight.bfloat16().float(), weight):
                _narrow(module)
    for module in model.modules():
        if is_lora(module) and is_narrowed(module.base_layer):
            module.merge = partial(_merge_in_fp32, module)


def widen_linears(modules: Iterable[Any]) -> None:
    """Convert the narrowed layers among `modules` back to fp32, before their weights are changed."""
    for module in filter(is_narrowed, modules):
        if not is_split(module.weight):
            module.weight.data = module.weight.data.float()
            module.__class__ = type(module).__base__


@contextmanager
def narrowing_on_load() -> Iterator[None]:
    """Make `from_pretrained` load linear weights directly in bf16, so that no fp32 copy is ever allocated.

    It builds the model on the meta device, and then converts each stored tensor to the dtype of its parameter.
    """
    thread = threading.get_ident()

    def narrow_submodule(parent: nn.Module, _name: str, module: nn.Module | None) -> None:
        if threading.get_ident() != thread:  # the hook is global
            return
        if isinstance(module, GradientCheckpointingLayer):
            candidates = list(module.modules())
        else:
            candidates = [module] if module is not None and _is_untied_head(parent, module) else []
        for candidate in candidates:
            if _can_narrow(candidate) and candidate.weight.is_meta:
                _narrow(candidate)

    with nn.modules.module.register_module_module_registration_hook(narrow_submodule):
        yield


@contextmanager
def appearing_in_fp32(model: nn.Module) -> Iterator[None]:
    """Replace narrowed weights by fp32 placeholders, because PEFT rounds a new adapter to its base layer's dtype."""
    weights: dict[Any, Tensor] = {module: module.weight.data for module in model.modules() if is_narrowed(module)}  # type: ignore[misc]
    for module, weight in weights.items():
        module.weight.data = weight.new_zeros((), dtype=torch.float32).expand(weight.shape)
    try:
        yield
    finally:
        for module, weight in weights.items():
            module.weight.data = weight


def _is_untied_head(parent: nn.Module, module: nn.Module) -> bool:
    if not (isinstance(parent, PreTrainedModel) and isinstance(module, nn.Linear) and parent.can_generate()):
        return False
    config = parent.config.get_text_config()
    is_tied = any(getattr(each, "tie_word_embeddings", False) for each in (parent.config, config))
    return module.out_features == getattr(config, "vocab_size", None) and not is_tied


def _can_narrow(module: Any) -> bool:
    if type(module) not in _NARROWED_CLASSES or "forward" in vars(module):
        return False
    return type(module.weight) is nn.Parameter and module.weight.dtype == torch.float32 and not is_split(module.weight)


def _narrow(module: Any) -> None:
    module.weight.data = module.weight.data.bfloat16()
    module.__class__ = _NARROWED_CLASSES[type(module)]


def _merge_in_fp32(layer: Any, *args: Any, **kwargs: Any) -> None:
    """A merge into a bf16 weight would round away most of the adapter."""
    widen_linears([layer.base_layer])
    type(layer).merge(layer, *args, **kwargs)
