"""From a trainer's arguments to its model and tokenizer."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import set_seed

from burnish.data.chat import tokenizer_of
from burnish.models.frozen_weights import is_narrowed, narrow_frozen_linears, widen_linears
from burnish.models.head import is_classifier
from burnish.models.limits import context_length
from burnish.models.loading import (
    Narrowing,
    add_adapter,
    has_tokenizer,
    hub_options,
    is_peft_model,
    keep_quantised_layers_trainable,
    load_adapter_config,
    load_model,
    load_tokenizer,
)
from burnish.models.lora import is_plain_lora_config
from burnish.models.patching import evaluating
from burnish.trainers.config import TrainerConfig

logger = logging.getLogger(__name__)

ModelSource = str | os.PathLike[str] | nn.Module
MODEL_TYPES = (str, os.PathLike, nn.Module)


def name_of(model: Any) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else model.config.name_or_path


def default_output_dir(model: ModelSource, method: str) -> str:
    return f"{name_of(model).rstrip('/').rpartition('/')[2] or 'model'}-{method}"


def placement_kwargs(args: TrainerConfig) -> dict[str, Any]:
    """For loading any model."""
    spreads = args.device.type == "cuda" and args.world_size == 1 and args.deepspeed_plugin is None
    return {"trust_remote_code": args.trust_remote_code} | ({"device_map": "auto"} if spreads else {})


def init_kwargs(args: TrainerConfig, quantization_config: Any = None) -> dict[str, Any]:
    assert not isinstance(args.model_init_kwargs, str)
    kwargs = placement_kwargs(args) | (args.model_init_kwargs or {})
    if quantization_config is not None:
        if kwargs.get("quantization_config") is not None:
            raise ValueError("Pass `quantization_config` to the trainer or in `model_init_kwargs`, but not both.")
        kwargs["quantization_config"] = quantization_config
    return kwargs


def companion_kwargs(args: TrainerConfig) -> dict[str, Any]:
    """For loading a reward or value model, which has another repository than the policy."""
    return {name: value for name, value in init_kwargs(args).items() if name not in ("revision", "subfolder")}


def select_narrowing(args: TrainerConfig, narrowing: Narrowing = "always") -> Narrowing:
    """Return `narrowing` under bf16 autocast. DeepSpeed converts every weight itself."""
    return narrowing if args.bf16 and args.deepspeed_plugin is None else "never"


def get_model(
    model: ModelSource,
    args: TrainerConfig,
    quantization_config: Any = None,
    peft_config: Any = None,
    is_frozen: bool = False,
    **loading: Any,
) -> Any:
    """`peft_config` is the adapter that the caller will add. `is_frozen` means that no weight will ever change."""
    set_seed(args.seed)  # new weights, such as an adapter's, are drawn before `Trainer` sets it
    if not isinstance(model, nn.Module):
        name, kwargs = name_of(model), init_kwargs(args, quantization_config) | loading
        # A LoRA base may be merged and saved, so it must keep its exact values.
        narrowing = select_narrowing(args, "always" if is_frozen else "lossless")
        if narrowing == "lossless" and not is_plain_lora_config(peft_config or load_adapter_config(name, **kwargs)):
            narrowing = "never"
        return load_model(name, narrowing=narrowing, **kwargs)
    if quantization_config is not None:
        raise ValueError("`quantization_config` applies on loading. Pass the model by name.")
    if args.model_init_kwargs:
        logger.warning("`model_init_kwargs` does not apply to a model that is loaded already.")
    return model


def get_reference(given: ModelSource | None, model: ModelSource, args: TrainerConfig) -> Any:
    if isinstance(model, nn.Module) and given is model:
        raise ValueError("`ref_model` cannot be the model in training. Leave it out to get a frozen copy.")
    return None if given is None else get_model(given, args, is_frozen=not getattr(args, "sync_ref_model", False))


def with_adapter(model: Any, peft_config: Any, args: TrainerConfig, new_tokens: Sequence[int] = ()) -> Any:
    if peft_config is not None:
        model = add_adapter(model, peft_config, new_tokens)
    keep_quantised_layers_trainable(model)
    is_plain_lora = is_peft_model(model) and all(map(is_plain_lora_config, model.peft_config.values()))
    if is_plain_lora and select_narrowing(args) != "never":
        narrow_frozen_linears(model, lossless_only=True)
    if args.bf16 and getattr(model, "is_quantized", False):
        for name, parameter in model.named_parameters():  # as QLoRA does; DoRA's magnitudes need fp32
            if parameter.requires_grad and "lora_magnitude_vector" not in name:
                parameter.data = parameter.data.bfloat16()
    return model


def widen_where_needed(model: Any) -> None:
    """Convert narrowed layers back if they train, or if the model reads their weights directly and fails on bf16."""
    narrowed: list[Any] = list(filter(is_narrowed, model.modules()))
    widen_linears([module for module in narrowed if module.weight.requires_grad])
    if narrowed and model.device.type != "meta" and not getattr(model, "is_quantized", False):
        try:
            with torch.no_grad(), evaluating(model):
                model(input_ids=torch.ones(1, 2, dtype=torch.long, device=model.device), use_cache=False)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            widen_linears(narrowed)


def get_processing_class(
    given: Any, source: ModelSource, model: Any, args: TrainerConfig, for_images: bool = False
) -> Any:
    if given is not None:
        if not hasattr(tokenizer_of(given), "get_added_vocab"):
            raise TypeError(f"`processing_class` must be a tokenizer or a processor, not {type(given).__name__}.")
        return given
    name, options = name_of(source), hub_options(init_kwargs(args))
    if name != name_of(model) and not has_tokenizer(name, **options):  # an adapter need not come with one
        name, options = name_of(model), options | {"revision": None}
    return load_tokenizer(name, for_images, **options)


def input_limits(model: Any) -> dict[str, Any]:
    """What an `Encoder` checks rows against."""
    return {
        "context_length": context_length(model.config),
        "vocabulary": model.config.get_text_config().vocab_size,
        "image_token_id": getattr(model.config, "image_token_id", None),
    }


def router_weight(model: Any, given: float | None) -> float:
    config = model.config.get_text_config()
    if is_classifier(model) or not hasattr(config, "output_router_logits"):
        if given:
            raise ValueError("`router_aux_loss_coef` is set, but the model gives no router logits.")
        return 0.0
    return getattr(config, "router_aux_loss_coef", 0.0) if given is None else given
