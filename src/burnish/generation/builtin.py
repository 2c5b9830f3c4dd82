"""The generator that needs nothing but PyTorch."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from burnish.data.sample import Sample
from burnish.declare import check
from burnish.generation.engine import Engine
from burnish.generation.layers import decoding_forwards
from burnish.generation.padded import check_options, generate_padded
from burnish.generation.protocol import Completion, Generator, Request
from burnish.generation.sampler import Draft
from burnish.models.attention import tree_attention_enabled
from burnish.models.compiled_layers import CompiledLayers, CompileOptions
from burnish.models.heap import keep_freed_memory
from burnish.models.limits import context_length, length_independent_up_to
from burnish.models.loading import transformer_of
from burnish.models.memory import cache_bytes_per_token, free_bytes
from burnish.models.patching import Forwards, evaluating, replaced_forwards
from burnish.models.probe import Traits, probe

logger = logging.getLogger(__name__)

_CACHE_SHARE = 0.6  # of free memory
_MAX_PADDED_ROWS = 256
_TOKEN_COUNT_HINT = 64  # the number of rows that compiled kernels are tuned for


class BuiltInGenerator(Generator):
    """Generates with the model's own weights, on the engine or else through `generate`.

    `tokenizer` is for stop strings. `autocast_dtype` turns on mixed precision. `cache_bytes` bounds the keys and
    values, and is by default a share of the free memory. `generate_options` are those that only `generate` has.
    `pictured` is a sample with an image, if requests will have any. With `compile_options`, the engine compiles the
    decoder layers.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any = None,
        *,
        autocast_dtype: torch.dtype | None = None,
        cache_bytes: int | None = None,
        generate_options: Mapping[str, Any] | None = None,
        pictured: Sample | None = None,
        compile_options: CompileOptions | None = None,
    ) -> None:
        self._pictured = pictured
        self._model, self._transformer, self._tokenizer = model, transformer_of(model), tokenizer
        self._autocast_dtype, self._cache_bytes, self._options = autocast_dtype, cache_bytes, generate_options or {}
        check_options(self._options)
        self.max_length = context_length(self._transformer.config)
        self._engine_length = length_independent_up_to(self._transformer.config)
        self._compiled_layers = None
        if compile_options is not None:
            self._compiled_layers = CompiledLayers(self._transformer, compile_options, _TOKEN_COUNT_HINT)
        self._traits: Traits | None = None
        self._fell_back = False  # to `generate`, for any request so far
        # Only inside a session:
        self._budget = 0
        self._engine: Engine | None = None
        self._forwards: Forwards = {}
        self._left_over: list[Draft] = []
        self._patches: ExitStack | None = None

    @property
    def _device(self) -> torch.device:
        return self._transformer.get_input_embeddings().weight.device

    @property
    def _in_fp32(self) -> bool:
        return self._autocast_dtype is None and self._transformer.dtype.itemsize >= 4

    @property
    def matches_training(self) -> bool:
        return self._in_fp32 and not self._fell_back

    @contextmanager
    def session(self) -> Iterator[None]:
        device = self._device
        if device.type == "cpu":
            keep_freed_memory()
        try:
            with torch.no_grad(), self._autocast(), evaluating(self._model):
                exact = self._in_fp32 and device.type == "cpu"
                self._traits = self._traits or probe(self._model, self._transformer, device, exact, self._pictured)
                self._forwards = decoding_forwards(self._model, self._autocast_dtype, free_bytes(device) // 2)
                self._budget = self._cache_bytes or int(_CACHE_SHARE * free_bytes(device))
                if not (self._traits.obstacle or self._options):
                    self._engine = Engine(self._model, device, self._budget)
            yield
        finally:
            self._unpatch()
            self._engine, self._forwards, self._left_over = None, {}, []

    def add(self, request: Request) -> None:
        if not self._budget or self._traits is None:
            raise RuntimeError("Requests must be added inside `session()`.")
        length = len(request.prompt) + request.max_tokens
        check(
            length <= (self.max_length or length),
            f"A prompt and its completion may take {length:,} tokens, but the model's context holds {self.max_length}.",
        )
        if request.images:
            check(self._pictured is not None, "This generator was not set up for images.")
            check(request.images.end < len(request.prompt), "A prompt must have some text after its last image.")
        draft = Draft(request, self._tokenizer)
        if self._engine is None or length > self._engine_length:
            if not self._fell_back:
                given = self._options and f"only that takes {', '.join(self._options)}"
                reason = self._traits.obstacle or given or "its rotary embeddings change with length"
                logger.warning("This model generates through `generate`, which is slower: %s.", reason)
                self._fell_back = True
            self._left_over.append(draft)
        elif length - 1 > self._engine.slots:
            raise ValueError(
                f"A prompt and its completion may take {length:,} tokens, but the memory for generation holds "
                f"{max(self._engine.slots, 0):,}. Ask for shorter completions, or raise `generation_cache_gb`."
            )
        else:
            self._engine.add(draft)

    def step(self) -> list[tuple[Request, Completion]]:
        engine, finished = self._engine, []
        with torch.no_grad(), self._autocast():
            if engine is not None and engine.busy:
                self._patch()
                # It saves time in Python, which a graph does not spend.
                with torch.inference_mode() if self._device.type == "cpu" else nullcontext():
                    finished = engine.step()
                if not engine.busy:  # so that other code finds an ordinary model
                    self._unpatch()
            elif self._left_over:
                finished = self._take_padded_batch()
                with evaluating(self._model), replaced_forwards(self._forwards):
                    generate_padded(self._model, finished, self._device, self._options)
        return [(draft.request, draft.completion) for draft in finished if draft.completion]

    def _autocast(self) -> torch.autocast:
        dtype = self._autocast_dtype
        # A graph must not read from autocast's cache, which is emptied after each step.
        return torch.autocast(self._device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def _patch(self) -> None:
        if self._patches is None:
            self._patches = ExitStack()
            attention = tree_attention_enabled(self._transformer.config)
            for patch in (evaluating(self._model), replaced_forwards(self._forwards), attention):
                self._patches.enter_context(patch)
            if self._compiled_layers is not None:
                self._patches.enter_context(self._compiled_layers.enabled())

    def _unpatch(self) -> None:
        if self._patches is not None:
            self._patches.close()
            self._patches = None

    def _take_padded_batch(self) -> list[Draft]:
        """The longest prompts that fit in memory together, of one length if padding would change their results."""
        assert self._traits is not None
        waiting = sorted(self._left_over, key=lambda draft: -len(draft.request.prompt))
        width = len(waiting[0].request.prompt)
        length = width + max(draft.request.max_tokens for draft in waiting)
        rows = min(_MAX_PADDED_ROWS, max(1, self._budget // (length * cache_bytes_per_token(self._transformer))))
        pads = self._traits.ignores_padding and length <= min(self._engine_length, self.max_length or length)
        batch = [draft for draft in waiting[:rows] if pads or len(draft.request.prompt) == width]
        self._left_over = waiting[len(batch) :]
        return batch
