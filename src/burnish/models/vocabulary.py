"""Keep a model and its tokenizer in agreement about chat templates and special tokens."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedModel

from burnish.data.chat import get_turn_stop_ids, tokenizer_of
from burnish.models.frozen_weights import widen_linears


def adopt_chat_template(processing_class: Any, source: str) -> list[int]:
    """Take the template in a Jinja file, or that of another tokenizer with its special tokens. Returns new ids."""
    if source.endswith((".jinja", ".j2")):
        processing_class.chat_template = Path(source).read_text(encoding="utf-8-sig")
        return []
    donor, tokenizer = AutoTokenizer.from_pretrained(source), tokenizer_of(processing_class)
    processing_class.chat_template = donor.get_chat_template()
    size = len(tokenizer)
    tokenizer.add_tokens(list(donor.added_tokens_decoder.values()))
    tokenizer.eos_token = donor.eos_token
    return list(range(size, len(tokenizer)))


def clone_chat_template(
    model: PreTrainedModel, tokenizer: Any, source_tokenizer_path: str, resize_to_multiple_of: int | None = 64
) -> tuple[PreTrainedModel, Any, list[int]]:
    """Give both another tokenizer's chat template, special tokens and EOS. Also returns the new tokens' ids."""
    new_tokens = adopt_chat_template(tokenizer, source_tokenizer_path)
    fit_embeddings(model, tokenizer, resize_to_multiple_of)
    model.config.get_text_config().eos_token_id = tokenizer.eos_token_id
    if model.can_generate():
        model.generation_config.eos_token_id = tokenizer.eos_token_id
    return model, tokenizer, new_tokens


def set_special_tokens(tokenizer: Any, eos_token: str | None = None, pad_token: str | None = None) -> None:
    for name, token in (("eos_token", eos_token), ("pad_token", pad_token)):
        if token is not None:
            if token not in tokenizer.get_vocab():
                raise ValueError(f"`{name}` is {token!r}, which is not in the tokenizer's vocabulary.")
            setattr(tokenizer, name, token)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token


def fit_embeddings(model: PreTrainedModel, tokenizer: Any, multiple: int | None = 64) -> None:
    if len(tokenizer) > model.config.get_text_config().vocab_size:
        widen_linears(filter(None, [model.get_output_embeddings()]))
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=multiple)


def stop_at_end_of_turn(model: PreTrainedModel, processing_class: Any) -> None:
    """A model that learns to end its turn with some token must also stop generating there."""
    stops = _own_stop_ids(model)
    if missing := [token_id for token_id in get_turn_stop_ids(processing_class) if token_id not in stops]:
        model.generation_config.eos_token_id = [*stops, *missing]


def _own_stop_ids(model: PreTrainedModel) -> list[int]:
    stops = model.generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])


def stop_ids(model: PreTrainedModel, tokenizer: Any) -> tuple[int, ...]:
    """Every token that either of them takes for the end."""
    return tuple(sorted({*_own_stop_ids(model), tokenizer.eos_token_id} - {None}))


def apply_options(model: PreTrainedModel, processing_class: Any, options: Any) -> list[int]:
    """Follow those of `chat_template_path`, `eos_token` and `pad_token` that `options` has. Returns new ids."""
    tokenizer, new_tokens = tokenizer_of(processing_class), []
    if source := getattr(options, "chat_template_path", None):
        new_tokens = adopt_chat_template(processing_class, source)
        fit_embeddings(model, tokenizer)
    set_special_tokens(tokenizer, getattr(options, "eos_token", None), options.pad_token)
    return new_tokens
