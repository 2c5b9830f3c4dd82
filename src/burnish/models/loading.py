"""Models, tokenizers and adapters, from a Hub id, a folder or an object."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
import transformers
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
)
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import find_adapter_config_file, has_file

from burnish.data.sources import check_model_folder
from burnish.declare import check
from burnish.extras import require
from burnish.models import adapters
from burnish.models.frozen_weights import appearing_in_fp32, narrowing_on_load, widen_linears
from burnish.models.head import is_classifier
from burnish.models.lora import is_plain_lora_config
from burnish.models.vocabulary import fit_embeddings

_HUB_OPTIONS = ("revision", "trust_remote_code", "token", "cache_dir", "subfolder", "local_files_only")

# When to load the linear weights of an fp32 model in bf16. "lossless" means only from a bf16 checkpoint.
Narrowing = Literal["never", "lossless", "always"]


def hub_options(init_kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: init_kwargs[name] for name in _HUB_OPTIONS if init_kwargs.get(name) is not None}


def load_adapter_config(name: str, **init_kwargs: Any) -> Any:
    """Return the PEFT config of a saved adapter, or None if `name` is a whole model."""
    check_model_folder(name)
    if not find_adapter_config_file(name, **_get_location(init_kwargs)):
        return None
    peft = require("peft", extra="peft", feature="Loading an adapter")
    return peft.PeftConfig.from_pretrained(name, **_get_location(init_kwargs))


def _get_location(init_kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in hub_options(init_kwargs).items() if key != "trust_remote_code"}


def _apply_narrowing(narrowing: Narrowing, name: str, init_kwargs: dict[str, Any]) -> AbstractContextManager[None]:
    if narrowing == "never":
        return nullcontext()
    config = AutoConfig.from_pretrained(name, **hub_options(init_kwargs))
    is_quantized = init_kwargs.get("quantization_config") or getattr(config, "quantization_config", None)
    is_allowed = narrowing == "always" or config.dtype == torch.bfloat16
    return narrowing_on_load() if is_allowed and not is_quantized else nullcontext()


def load_model(name: str, architecture: Any = None, narrowing: Narrowing = "never", **init_kwargs: Any) -> nn.Module:
    """Load in fp32 unless told otherwise. A saved adapter comes back on its base model, ready to train."""
    init_kwargs = {"dtype": torch.float32, **init_kwargs}
    options = hub_options(init_kwargs)
    adapter = load_adapter_config(name, **init_kwargs)
    if isinstance(init_kwargs.get("quantization_config"), BitsAndBytesConfig):
        require("bitsandbytes", extra="quantization", feature="Quantisation")
    if adapter is not None:
        narrowing = narrowing if is_plain_lora_config(adapter) else "never"
        return _load_adapter(name, adapter, architecture, narrowing, init_kwargs)

    if architecture is None:
        # Keep the checkpoint's own class, so that a vision tower is not lost on saving.
        config = AutoConfig.from_pretrained(name, **options)
        architecture = getattr(transformers, (config.architectures or [""])[0], None)
        for part in config.sub_configs:  # ZeRO-3 breaks the constructor of a class that is imported as it builds one
            transformers.MODEL_MAPPING.get(type(getattr(config, part)), None)
        if architecture is None or not architecture.can_generate():
            architecture = AutoModelForCausalLM
    with _apply_narrowing(narrowing, name, init_kwargs):
        model = architecture.from_pretrained(name, **init_kwargs)
    model.hub_options = options  # vLLM loads the same checkpoint
    return model


def _get_base_kwargs(adapter: Any, init_kwargs: dict[str, Any]) -> dict[str, Any]:
    return init_kwargs | {"revision": adapter.revision, "subfolder": ""}


def _load_adapter(name: str, adapter: Any, architecture: Any, narrowing: Narrowing, init_kwargs: dict[str, Any]) -> Any:
    peft, location = require("peft", extra="peft", feature="Loading an adapter"), _get_location(init_kwargs)
    base_name, base_kwargs = adapter.base_model_name_or_path, _get_base_kwargs(adapter, init_kwargs)
    weights = peft.load_peft_weights(name, "cpu", **location)
    if architecture is None and adapters.is_for_text_model(
        weights, AutoConfig.from_pretrained(base_name, **hub_options(base_kwargs))
    ):
        architecture = AutoModelForCausalLM
    model: Any = load_model(base_name, architecture, narrowing, **base_kwargs)
    return _attach_adapter(model, name, adapter, weights, init_kwargs)


def _attach_adapter(model: Any, name: str, adapter: Any, weights: dict[str, Any], init_kwargs: dict[str, Any]) -> Any:
    peft, location = require("peft", extra="peft", feature="Loading an adapter"), _get_location(init_kwargs)
    if not adapters.resize_for_adapter(model, weights) and has_tokenizer(name, **location):
        fit_embeddings(model, load_tokenizer(name, **hub_options(init_kwargs)))
    _widen_saved_modules(model, adapter)
    if is_classifier(model) and adapter.task_type != adapters.get_classifier_task(model):
        return adapters.attach_to_classifier(model, adapter, weights)
    return peft.PeftModel.from_pretrained(model, name, is_trainable=True, **location)


def _widen_saved_modules(model: nn.Module, peft_config: Any) -> None:
    """PEFT trains a copy of each module in `modules_to_save`."""
    suffixes = tuple(getattr(peft_config, "modules_to_save", None) or ())
    for name, module in model.named_modules():
        if name.endswith(suffixes):
            widen_linears(module.modules())


def copy_weights(model: PreTrainedModel, folder: str) -> None:
    """From a folder in which a model of its kind was saved."""
    saved = type(model).from_pretrained(folder, config=copy.deepcopy(model.config), dtype=model.dtype)
    model.load_state_dict(saved.state_dict())


def load_classifier(
    name: str, may_be_new: bool = False, narrowing: Narrowing = "never", **init_kwargs: Any
) -> nn.Module:
    """With one output. Its head `may_be_new`, which is to say random."""
    if (adapter := load_adapter_config(name, **init_kwargs)) is not None:
        return _load_classifier_adapter(name, adapter, may_be_new, narrowing, init_kwargs)
    with _apply_narrowing(narrowing, name, init_kwargs):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            name, **{"dtype": torch.float32, **init_kwargs}, num_labels=1, output_loading_info=True
        )
    if report["missing_keys"] and not may_be_new:
        raise ValueError(
            f"{name} is not a trained reward model: it has no {', '.join(sorted(report['missing_keys']))}."
        )
    return model


def _load_classifier_adapter(
    name: str, adapter: Any, may_be_new: bool, narrowing: Narrowing, init_kwargs: dict[str, Any]
) -> nn.Module:
    """transformers alone would not resize the base, report a missing head, or leave a value model trainable."""
    peft, location = require("peft", extra="peft", feature="Loading an adapter"), _get_location(init_kwargs)
    narrowing = narrowing if is_plain_lora_config(adapter) else "never"
    check(not adapter.is_prompt_learning, f"{name} is a prompt-learning adapter, which cannot score rewards or values.")
    has_head = adapter.task_type == "SEQ_CLS"
    model: Any = load_classifier(
        adapter.base_model_name_or_path, may_be_new or has_head, narrowing, **_get_base_kwargs(adapter, init_kwargs)
    )
    weights = peft.load_peft_weights(name, "cpu", **location)
    model = transformer_of(_attach_adapter(model, name, adapter, weights, init_kwargs))
    if has_tokenizer(name, **location):  # an adapter does not store the id, which decides the token that is scored
        model.config.get_text_config().pad_token_id = load_tokenizer(name, **hub_options(init_kwargs)).pad_token_id
    return model


def has_tokenizer(name: str, **options: Any) -> bool:
    location = {key: options[key] for key in ("revision", "token", "cache_dir", "local_files_only") if key in options}
    return has_file(name, "tokenizer_config.json", **location)


def load_tokenizer(name: str, for_images: bool = False, **options: Any) -> Any:
    """The whole processor only `for_images`, as it needs more packages."""
    if not name:
        raise ValueError("The model was not loaded from a folder or the Hub. Pass its tokenizer as `processing_class`.")
    check_model_folder(name)
    if for_images:
        require("PIL", extra="vision", feature="Training on images", package="pillow")
    return (AutoProcessor if for_images else AutoTokenizer).from_pretrained(name, **options)


def is_peft_model(model: Any) -> bool:
    """accelerate's function of this name parses two packages' metadata in each call, which takes milliseconds."""
    return hasattr(model, "get_base_model")


def transformer_of(model: Any) -> PreTrainedModel:
    """The transformers model itself, or the one inside a PEFT model."""
    return model.get_base_model() if is_peft_model(model) else model


def add_adapter(model: nn.Module, peft_config: Any, new_tokens: Sequence[int]) -> nn.Module:
    """`new_tokens` were added to the vocabulary, so their embeddings must train and be saved too."""
    peft = require("peft", extra="peft", feature="`peft_config`")
    if not isinstance(peft_config, peft.PeftConfig):
        raise TypeError(f"`peft_config` must be a peft.PeftConfig, not {type(peft_config).__name__}.")
    if is_peft_model(model):
        raise ValueError(
            "The model has an adapter already. Leave out `peft_config` to go on training it, "
            "or call `merge_and_unload()` first to train a new one."
        )
    transformer = transformer_of(model)
    if is_classifier(transformer):  # its head is new, so it must train and be saved, which PEFT decides by task
        peft_config = copy.copy(peft_config)
        peft_config.task_type = adapters.get_classifier_task(transformer)
    if new_tokens:
        vocabulary_layers = (transformer.get_input_embeddings(), transformer.get_output_embeddings())
        names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in vocabulary_layers]
        peft_config = copy.copy(peft_config)
        peft_config.modules_to_save = list(dict.fromkeys([*(peft_config.modules_to_save or []), *names]))
    _widen_saved_modules(model, peft_config)
    if not is_plain_lora_config(peft_config):
        widen_linears(model.modules())
    revision = getattr(model, "hub_options", {}).get("revision")  # so that the adapter names its exact base
    with appearing_in_fp32(model):
        # ZeRO-3 cannot gather parameters of mixed types.
        return peft.get_peft_model(
            model, peft_config, revision=revision, autocast_adapter_dtype=not is_deepspeed_zero3_enabled()
        )


def keep_quantised_layers_trainable(model: nn.Module) -> None:
    """On some CPUs, one call in evaluation mode makes bitsandbytes repack a layer so that no gradient passes."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def compute_logits_in_fp32(model: PreTrainedModel) -> None:
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    widen_linears(head.modules())
    if head.weight is embeddings.weight and head.weight.dtype != torch.float32:
        embeddings.register_forward_hook(partial(_cast_output, head.weight.dtype))
    head.forward = partial(_forward_in_fp32, head.float())


def _cast_output(dtype: torch.dtype, _module: nn.Module, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output.to(dtype)


def _forward_in_fp32(head: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        # DeepSpeed and FSDP put every weight back into half precision.
        return type(head).forward(head, hidden.to(next(head.parameters()).dtype))


def disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        # Attention layers keep their rate as a number.
        for name in ("attention_dropout", "attn_dropout", "dropout", "hidden_dropout"):
            if isinstance(vars(module).get(name), float):
                setattr(module, name, 0.0)
