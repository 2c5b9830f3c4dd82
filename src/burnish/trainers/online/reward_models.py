"""A sequence classifier as a reward function. A group's completions share their prompt here too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from burnish.data.chat import Chat, Piece, tokenizer_of
from burnish.data.sample import Sample, pooled_sample
from burnish.data.tokens import PassageTokenizer
from burnish.models.limits import context_length
from burnish.models.scores import Scores
from burnish.models.vocabulary import set_special_tokens
from burnish.rewards.combine import ModelReward, RewardError


class RewardModel(ModelReward):
    """`score` runs the model. `template_options` are for its chat template."""

    def __init__(
        self,
        config: Any,
        processing_class: Any,
        score: Callable[[list[Sample]], Scores],
        template_options: Mapping[str, Any] | None,
    ) -> None:
        self.__name__ = config.name_or_path.rstrip("/").rpartition("/")[2] or "reward_model"
        self._score, self._tokenizer = score, tokenizer_of(processing_class)
        self._chat, self._template_options = Chat(processing_class), {"chat_template_kwargs": template_options}
        self._tokenize = PassageTokenizer(processing_class)
        self.config, self._context_length = config, context_length(config)
        set_special_tokens(self._tokenizer)
        config.get_text_config().pad_token_id = self._tokenizer.pad_token_id

    def rate(self, prompts: Sequence[Any], completions: Sequence[Any], token_ids: Sequence[Any]) -> list[float]:
        conversations = (prompt + answer for prompt, answer in zip(prompts, completions, strict=True))
        passages = [[Piece(self._render(conversation), False)] for conversation in conversations]
        return self._rate_tokens([ids for (ids,) in self._tokenize(passages)])

    def _render(self, conversation: Any) -> str:
        if isinstance(conversation, str):
            return conversation
        chat = self._chat.for_row(self._template_options)
        return chat.render(chat.adapt(list(map(_without_images, conversation))))

    def _rate_tokens(self, sequences: Sequence[Any]) -> list[float]:
        return self._score([self._sample(np.asarray(ids)) for ids in sequences]).values[:, 0].tolist()

    def _sample(self, ids: np.ndarray) -> Sample:
        if self._context_length and len(ids) > self._context_length:
            raise RewardError(
                f"A prompt and its completion have {len(ids):,} tokens, but the reward model `{self.__name__}` "
                f"takes {self._context_length:,}."
            )
        return pooled_sample(ids, self._tokenizer.pad_token_id)


def _without_images(message: Mapping[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    message = {**message, "content": "" if content is None else content}
    is_parts = isinstance(content, list) and message["role"] != "tool"
    return {**message, "content": "".join(part.get("text", "") for part in content or ())} if is_parts else {**message}


class TokenRewardModel(RewardModel):
    """Reads the policy's own tokens, so it must have the policy's vocabulary."""

    def rate(self, prompts: Sequence[Any], completions: Sequence[Any], token_ids: Sequence[Any]) -> list[float]:
        return self._rate_tokens(token_ids)
