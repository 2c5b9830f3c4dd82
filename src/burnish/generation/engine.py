"""Continuous batching over the model's own forward pass, with keys and values shared along a prefix tree."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.data.tree import Branch
from burnish.generation.decode import DecodeLayout, Reads
from burnish.generation.graphs import Decoder, GraphDecoder
from burnish.generation.sampler import Draft, sample
from burnish.generation.scheduler import Prefill, Scheduler, in_chunks, plan_reads
from burnish.generation.store import PrefillLayout, Store
from burnish.models.attention import model_inputs, tree_attention_enabled
from burnish.models.loading import transformer_of
from burnish.models.vision import pixel_inputs
from burnish.ops.triton_support import can_run_triton

_MAX_ROWS, _DEFAULT_MAX_ROWS = {"cpu": 128}, 512
_PREFILL_TOKENS, _DEFAULT_PREFILL_TOKENS = {"cpu": 768}, 8192


class Engine:
    """Serves drafts with fixed weights, in at most `cache_bytes` of keys and values. It needs tree attention on."""

    def __init__(self, model: nn.Module, device: torch.device, cache_bytes: int) -> None:
        self._model, self._transformer, self._device = model, transformer_of(model), device
        self._store = Store(capacity=1)
        nothing = np.zeros(1, dtype=np.int64)
        with tree_attention_enabled(self._transformer.config):  # to learn what a token takes
            self._prefill([Prefill(nothing, Branch(nothing, 1))])
        self.slots = cache_bytes // self._store.bytes_per_slot - 1
        self._scheduler = Scheduler(self.slots, _MAX_ROWS.get(device.type, _DEFAULT_MAX_ROWS))
        on_one_gpu = can_run_triton(device) and {each.device for each in model.parameters()} == {device}
        self._decoder = (GraphDecoder if on_one_gpu else Decoder)(partial(_decode, model, self._store), device)
        self._planned: list[Any] = []

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running)

    def add(self, draft: Draft) -> None:
        self._scheduler.waiting.append(draft)

    def step(self) -> list[Draft]:
        """Give each running row a token, and return the drafts that are finished."""
        scheduler = self._scheduler
        prefills = scheduler.admit()
        if scheduler.cache.size > self._store.capacity:
            self._decoder.forget()
            self._store.grow(min(self.slots + 1, scheduler.cache.size * 3 // 2))
        for chunk in in_chunks(prefills, _PREFILL_TOKENS.get(self._device.type, _DEFAULT_PREFILL_TOKENS)):
            self._prefill(chunk)
        if scheduler.running != self._planned:
            self._planned = list(scheduler.running)
            self._decoder.plan(plan_reads([row.path for row in self._planned]))

        drafts = [row.draft for row in scheduler.running]
        inputs = np.array([(tokens[-1], len(tokens) - 1) for tokens in (draft.tokens for draft in drafts)])
        sample(drafts, self._decoder(torch.from_numpy(inputs.T.copy())))
        return scheduler.retire()

    def _prefill(self, chunk: Sequence[Prefill]) -> None:
        branches = [prefill.branch for prefill in chunk]
        tokens = np.concatenate([prefill.tokens for prefill in chunk])
        positions = np.concatenate([np.arange(len(each.path) - each.length, len(each.path)) for each in branches])
        inputs = torch.from_numpy(np.stack([tokens, positions])).to(self._device)
        layout = PrefillLayout(self._store, branches, self._device)
        head = self._transformer.get_output_embeddings()
        pixels = pixel_inputs([prefill.images for prefill in chunk], self._device)
        with head.register_forward_pre_hook(lambda _, hidden: hidden[0][:, :1]):  # no logits are wanted
            self._model(**model_inputs(inputs[0], inputs[1], layout), **pixels, use_cache=False)


def _decode(model: nn.Module, store: Store, inputs: Tensor, levels: list[Reads]) -> Tensor:
    """Not a method, as a cycle through the decoder would keep the store's memory from training."""
    layout = DecodeLayout(store, levels, inputs[1])
    return model(**model_inputs(inputs[0], inputs[1], layout), use_cache=False)["logits"][0]
