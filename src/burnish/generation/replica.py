"""Generation from a model whose weights are sharded over ranks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from burnish.generation.builtin import BuiltInGenerator
from burnish.models.sharding import named_weights, read_whole


class GatheringGenerator(BuiltInGenerator):
    """Gathers the weights into a copy of the model for each session, so that ranks need not keep in step.

    Build it before the model is wrapped, as the copy must have none of the hooks that gather weights.
    """

    def __init__(self, model: nn.Module, tokenizer: Any, device: torch.device, **options: Any) -> None:
        if getattr(model, "is_quantized", False):
            raise ValueError("A quantised model cannot generate under ZeRO-3 or FSDP. Use DDP or ZeRO-2.")
        empty = {id(each): nn.Parameter(torch.empty(0), requires_grad=False) for each in model.parameters()}
        self._source, self._target = model, device
        super().__init__(copy.deepcopy(model, memo=empty), tokenizer, **options)

    @contextmanager
    def session(self) -> Iterator[None]:
        weights, buffers = named_weights(self._source), dict(self._source.named_buffers())
        for name, parameter in self._model.named_parameters():
            parameter.data = read_whole(weights[name]).to(self._target, self._autocast_dtype)
        for name, buffer in self._model.named_buffers():
            buffer.data = buffers.get(name, buffer).to(self._target)
        try:
            with super().session():
                yield
        finally:
            for parameter in self._model.parameters():
                parameter.data = parameter.new_empty(0)
