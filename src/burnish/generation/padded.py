"""Generation through the model's own `generate`, for what the engine cannot serve. The sampler is the same."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from burnish.declare import check
from burnish.generation.sampler import Draft, sample
from burnish.models.loading import transformer_of
from burnish.models.vision import row_inputs

# The options of `generate` that change logits before any token is drawn. Others would not reach the sampler.
_OPTIONS = (
    *("bad_words_ids", "begin_suppress_tokens", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty"),
    *("forced_bos_token_id", "forced_eos_token_id", "no_repeat_ngram_size", "sequence_bias"),
)


def check_options(options: Mapping[str, Any]) -> None:
    for name in options:
        check(name in _OPTIONS, f"`generation_kwargs` has `{name}`, which the built-in generator does not take.")


def generate_padded(model: Any, drafts: Sequence[Draft], device: torch.device, options: Mapping[str, Any]) -> None:
    """Finish the drafts as one batch. `options` are for `generate`, and may add logits processors."""
    transformer = transformer_of(model)
    prompts = [torch.from_numpy(draft.request.prompt) for draft in drafts]
    input_ids, attention_mask = (
        pad_sequence(rows, batch_first=True, padding_side="left").to(device)
        for rows in (prompts, [torch.ones_like(prompt) for prompt in prompts])
    )
    latest: dict[str, Tensor] = {}

    def force_sampled(_input_ids: Tensor, scores: Tensor) -> Tensor:
        live = [row for row, draft in enumerate(drafts) if not draft.completion]
        if live:
            sample([drafts[row] for row in live], latest["logits"][live], scores[live] if options else None)
        tokens = torch.tensor([[draft.tokens[-1]] for draft in drafts], device=scores.device)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

    def all_finished(input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return input_ids.new_full((len(drafts),), all(draft.completion for draft in drafts), dtype=torch.bool)

    def note_logits(_module: Any, _inputs: Any, outputs: Any) -> None:
        latest["logits"] = outputs["logits"][:, -1]

    own_config, transformer.generation_config = transformer.generation_config, GenerationConfig()
    try:
        with transformer.register_forward_hook(note_logits):
            # A PEFT model that prepends tokens has to be called itself. It passes on its own generation config.
            model.generate(
                input_ids=input_ids,
                attention_mask=attention_mask,
                **row_inputs([draft.request.images for draft in drafts], attention_mask),
                generation_config=GenerationConfig(
                    max_new_tokens=max(draft.request.max_tokens for draft in drafts),
                    **{"use_cache": True, "disable_compile": True, **options},
                ),
                logits_processor=LogitsProcessorList([force_sampled]),
                stopping_criteria=StoppingCriteriaList([all_finished]),
                synced_gpus=False,
            )
    finally:
        transformer.generation_config = own_config
