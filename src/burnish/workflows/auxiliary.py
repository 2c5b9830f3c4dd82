"""Models that a workflow may ask, but that are not trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from burnish.data.formats import Message
from burnish.data.prompts import PromptEncoder
from burnish.extras import require
from burnish.generation.builtin import BuiltInGenerator
from burnish.generation.protocol import Sampling
from burnish.models import vocabulary
from burnish.models.limits import context_length
from burnish.models.loading import load_model, load_tokenizer, transformer_of
from burnish.rewards.endpoint import Endpoint, EndpointError
from burnish.rollout.model import Model, Policy
from burnish.rollout.service import GeneratorService
from burnish.workflows.task import Auxiliary


@dataclass(frozen=True)
class AuxiliaryOptions:
    """An entry of `auxiliary_models`. Without a `base_url`, each explorer loads the model."""

    model: str
    base_url: str | None = None
    api_key_env: str = Endpoint.api_key_env
    temperature: float = 0.0
    max_tokens: int = 512
    dtype: str = "float32"

    @classmethod
    def read(cls, name: str, entry: str | Mapping[str, Any]) -> "AuxiliaryOptions":
        try:
            return cls(entry) if isinstance(entry, str) else cls(**entry)
        except TypeError:
            known = ", ".join(cls.__dataclass_fields__)
            raise ValueError(f"The auxiliary model `{name}` needs `model`, and takes only: {known}.") from None

    def load(self, device: torch.device) -> Auxiliary:
        return _Remote(self, self.base_url) if self.base_url else _Local(self, device)


class _Local:
    def __init__(self, options: AuxiliaryOptions, device: torch.device) -> None:
        model, tokenizer = load_model(options.model, dtype=options.dtype).to(device), load_tokenizer(options.model)
        transformer = transformer_of(model)
        vocabulary.stop_at_end_of_turn(transformer, tokenizer)
        encoder = PromptEncoder(processing_class=tokenizer, context_length=context_length(transformer.config))
        sampling = Sampling(options.temperature, stop_ids=vocabulary.stop_ids(transformer, tokenizer))
        self._policy = Policy(GeneratorService(BuiltInGenerator(model, tokenizer)), encoder, sampling, None)
        self._max_tokens = options.max_tokens

    async def chat(self, messages: Sequence[Message], *, max_tokens: int | None = None) -> Message:
        return await Model(self._policy).chat(messages, max_tokens=max_tokens or self._max_tokens)


class _Remote:
    def __init__(self, options: AuxiliaryOptions, base_url: str) -> None:
        require("openai", extra="judge", feature="An auxiliary model's `base_url`")
        self._endpoint = Endpoint("The auxiliary model", base_url, api_key_env=options.api_key_env, timeout=600)
        self._client, self._max_tokens = self._endpoint.client(), options.max_tokens
        self._request = {"model": options.model, "temperature": options.temperature}

    async def chat(self, messages: Sequence[Message], *, max_tokens: int | None = None) -> Message:
        own = {"messages": messages, "max_completion_tokens": max_tokens or self._max_tokens}
        if isinstance(choice := await self._endpoint.ask(self._client, self._request | own), EndpointError):
            raise choice
        return {"role": "assistant", "content": choice.message.content or ""}
