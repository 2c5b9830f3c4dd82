"""Fit a base model to a saved adapter, as the adapter's weights describe it."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from burnish.models.frozen_weights import appearing_in_fp32, widen_linears
from burnish.models.head import classifies_tokens


def get_classifier_task(model: Any) -> str:
    return "TOKEN_CLS" if classifies_tokens(model) else "SEQ_CLS"


def is_for_text_model(weights: Mapping[str, Tensor], base_config: Any) -> bool:
    """Whether the adapter trained on the text-only class that `AutoModelForCausalLM` makes of a multimodal model.

    The layers have other names in the multimodal class, and PEFT skips weights that match no layer.
    """
    has_text_model = (
        base_config.get_text_config() is not base_config and type(base_config) in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return has_text_model and any(name.startswith("base_model.model.model.layers.") for name in weights)


def resize_for_adapter(model: Any, weights: Mapping[str, Tensor]) -> bool:
    """Resize `model` to the embeddings that the adapter stores. Returns whether it stores any."""
    embeddings = model.get_input_embeddings()
    layer = next(name for name, module in model.named_modules() if module is embeddings).rpartition(".")[2]
    suffixes = tuple(f".{layer}.{wrapper}weight" for wrapper in ("", "base_layer.", "token_adapter.base_layer."))
    stored = next((weight for name, weight in weights.items() if name.endswith(suffixes)), None)
    if stored is None:
        return False
    if len(stored) != model.config.get_text_config().vocab_size:
        widen_linears(filter(None, [model.get_output_embeddings()]))
        model.resize_token_embeddings(len(stored), mean_resizing=False)
    return True


def attach_to_classifier(model: Any, config: Any, weights: Mapping[str, Tensor]) -> Any:
    """Continue a language model's adapter on a classifier, whose new head then trains and is saved with it."""
    import peft

    config = copy.deepcopy(config)
    config.task_type, config.inference_mode = get_classifier_task(model), False
    with appearing_in_fp32(model):
        model = peft.get_peft_model(model, config)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(model) | dict(weights))
    return model
