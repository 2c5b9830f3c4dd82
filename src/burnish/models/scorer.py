"""The one forward pass, for a model in any role."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.data.packer import Budget, Pack, Packer, PaddedMeter, TreeMeter
from burnish.data.sample import Ints, Sample, distinguished, real_tokens, unpad
from burnish.models.activations import fewer_activations
from burnish.models.attention import tree_attention_enabled
from burnish.models.compiled_layers import CompiledLayers, CompileOptions
from burnish.models.cpu import cpu_forwards
from burnish.models.head import Lesson, Needs, classifies_tokens, is_classifier, summarise_logits, summarising
from burnish.models.heap import keep_freed_memory
from burnish.models.layout import Layout, Readout
from burnish.models.limits import length_independent_up_to
from burnish.models.patching import Forwards, replaced_forwards
from burnish.models.probe import probe
from burnish.models.scores import Scores
from burnish.models.sharding import is_sharded
from burnish.models.vision import ImageCost, with_pixels
from burnish.models.weight_cache import WeightCache
from burnish.ops.softmax import Summary

logger = logging.getLogger(__name__)

_LARGE_PACK = 1.25  # times the target; from here, memory is worth the few percent of time that sparing it takes
_TOKEN_COUNT_HINTS, _DEFAULT_TOKEN_COUNT_HINT = {"cpu": 512}, 4096  # pack sizes that compiled kernels are tuned for

# Runs in a pack without samples, so that every rank makes the same number of calls.
FILLER = Sample(np.zeros(2, dtype=np.int64), np.zeros(2, dtype=np.int64))


class Scorer:
    """Scores samples with `model`, in packs that fit `budget`.

    `wrapped` is the model inside whatever distributes it, and `call` runs it if `wrapped` holds others
    too. `exact` says that it computes in fp32. `pictured` is a sample with an image, if the model will get any.
    With `compile_options`, its layers are compiled. `autocast_dtype` is the dtype of mixed precision, if that is on.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        budget: Budget,
        *,
        wrapped: nn.Module | None = None,
        call: Callable[..., Any] | None = None,
        device: torch.device | None = None,
        exact: bool = True,
        pictured: Sample | None = None,
        compile_options: CompileOptions | None = None,
        autocast_dtype: torch.dtype | None = None,
    ) -> None:
        self.model, self.budget = model, budget
        self.wrapped = model if wrapped is None else wrapped
        self.device = device or model.device
        self.traits = probe(call or self.wrapped, model, self.device, exact, pictured)
        # Ranks exchange the vision encoder's weights or gradients, so on several, no pack may leave it out.
        self._filler_with_image = pictured if torch.distributed.is_initialized() else None
        self._image_cost, self._probed_with_image = ImageCost(model), pictured is not None
        self._classifies = is_classifier(model)
        self.columns: int = model.config.num_labels if self._classifies else len(Summary._fields)
        self.uses_tree = self.traits.obstacle is None
        if not self.uses_tree:
            name = model.config.model_type
            logger.warning("This %s model runs on ordinary rows, which is slower: %s.", name, self.traits.obstacle)
        alone_above = length_independent_up_to(model.config) if self.traits.ignores_padding else 0
        self._packer = Packer(budget, TreeMeter if self.uses_tree else PaddedMeter, alone_above)
        self._layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        self.forwards: Forwards = {}
        self._spares_activations = self.device.type == "cpu" and not is_sharded(model)
        if self.device.type == "cpu":
            keep_freed_memory()
            self.forwards = cpu_forwards(model, is_autocast=autocast_dtype is not None)
        self._weight_cache = WeightCache(model, autocast_dtype) if autocast_dtype and not is_sharded(model) else None
        self.compiled_layers: CompiledLayers | None = None
        if compile_options is not None and self.uses_tree:
            hint = _TOKEN_COUNT_HINTS.get(self.device.type, _DEFAULT_TOKEN_COUNT_HINT)
            self.compiled_layers = CompiledLayers(model, compile_options, hint)

    def constant_weights(self) -> AbstractContextManager[None]:
        """Enter this around several packs between which the weights do not change, so that they are cast once."""
        return nullcontext() if self._weight_cache is None else self._weight_cache.enabled()

    def release_memory(self) -> None:
        """Free the buffers that are reused between steps."""
        if self._weight_cache is not None:
            self._weight_cache.release()

    def pack_also_for(self, other: "Scorer") -> None:
        """Plan only packs that the other model can take too."""
        packer = self._packer if other.uses_tree else other._packer
        self._packer = replace(packer, alone_above=min(self._packer.alone_above, other._packer.alone_above))

    def shrink_below(self, tokens: int) -> bool:
        """A pack of this size did not fit. Returns whether anything is left to try."""
        before, self.budget = self.budget, self.budget.at_most(max(tokens // 2, 1))
        self._packer = replace(self._packer, budget=self.budget)
        return self.budget != before

    def _sequence(self, sample: Sample, needs: Needs) -> Ints:
        """Tokens after the last scored one are skipped, unless their number or their routing counts."""
        if self._classifies and len(sample.predicting):
            # A token classifier that cannot take a tree may look ahead.
            return sample.context if self.uses_tree or not classifies_tokens(self.model) else sample.input_ids[:-1]
        if needs.experts_per_token or len(sample) > self._packer.alone_above:
            return sample.input_ids
        return sample.context if self.uses_tree or not len(sample.context) else sample.input_ids

    def plan(self, samples: Sequence[Sample], groups: Iterable[Sequence[int]], needs: Needs) -> list[Pack]:
        return self._packer.plan([self._as_packed(sample, needs) for sample in samples], groups)

    def _as_packed(self, sample: Sample, needs: Needs) -> Ints:
        """Its tokens, with as many more in place of its images as make up for the vision encoder."""
        keys, images = distinguished(self._sequence(sample, needs), sample.images), sample.images
        if images is None or not len(keys):
            return keys
        return np.insert(keys, images.start, np.full(self._image_cost(images), images.key))

    @contextmanager
    def forward(self, samples: Sequence[Sample], needs: Needs, checkpointed: bool = False) -> Iterator[Scores]:
        """Score one pack. Run its backward pass inside the `with` block, where layers may be computed again."""
        with self.staged(samples, needs, checkpointed) as (inputs, read):
            yield read(self.wrapped(**inputs))

    @contextmanager
    def staged(
        self, samples: Sequence[Sample], needs: Needs, checkpointed: bool, lesson: Lesson | None = None
    ) -> Iterator[tuple[dict[str, Any], Callable[[Any], Scores]]]:
        """The model's inputs, and what reads its outputs."""
        samples = samples or [FILLER]
        rows = list(samples)
        if self._filler_with_image and not any(sample.images for sample in samples):
            rows.append(self._filler_with_image)
        sequences, images = [self._sequence(row, needs) for row in rows], [row.images for row in rows]
        if any(images) and not self._probed_with_image:
            raise ValueError("There are images to score, but the trainer was made with datasets that have none.")
        with ExitStack() as stack:
            layout = (Layout.tree if self.uses_tree else Layout.rows)(sequences, self.device, images)
            layout = replace(layout, paths=layout.paths[: len(samples)])
            if self.uses_tree:
                stack.enter_context(tree_attention_enabled(self.model.config))
            readout = Readout(layout, samples, needs, lesson)
            stack.enter_context(replaced_forwards(self.forwards))
            size = layout.inputs["input_ids"].numel() + sum(map(self._image_cost, set(images)))
            if self.compiled_layers is not None:  # a pack of one token would need a graph of its own
                stack.enter_context(self.compiled_layers.enabled(uses_graphs=layout.inputs["input_ids"].numel() > 1))
            if self._spares_activations and size > _LARGE_PACK * self.budget.target:
                stack.enter_context(fewer_activations())
            if checkpointed:
                stack.enter_context(replaced_forwards({layer: _checkpointed(layer.forward) for layer in self._layers}))
            summary_of = stack.enter_context(
                summarising(self.model, self.traits.head, readout.targets, self.budget.max_logits)
            )

            def read(outputs: Any) -> Scores:
                return readout.scores(summary_of(outputs), outputs["router_logits"])

            yield layout.inputs | needs.model_arguments, read

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], packs: Iterable[Pack], needs: Needs) -> Scores:
        """Score the members of `packs` without gradients."""
        scores = Scores.zeros(samples, self.device, self.columns)
        for pack in packs:
            with self.forward([samples[member] for member in pack.members], needs) as part:
                scores = scores.updated(pack.members, part)
        return scores


def _checkpointed(forward: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def score_with_logits(model: nn.Module, batch: Mapping[str, Any], needs: Needs) -> tuple[Scores, Any]:
    """Run a collator's batch as it is, for code that needs whole logits or passes inputs of its own."""
    batch = with_pixels(batch)
    samples = unpad(batch)
    input_ids = batch["input_ids"]
    real = real_tokens(batch)
    own_mask = "attention_mask" in batch and batch["attention_mask"].dim() != 2
    packed = len(samples) > len(input_ids) and not own_mask
    if packed:  # not every model keeps the sequences of a packed row apart
        layout = Layout.rows([sample.input_ids for sample in samples], input_ids.device)
    else:
        paths = np.split(np.flatnonzero(real), np.cumsum([len(sample) for sample in samples])[:-1])
        layout = Layout({name: value for name, value in batch.items() if name != "labels"}, paths)

    outputs = model(**layout.inputs | needs.model_arguments)
    readout = Readout(layout, samples, needs)
    summary = summarise_logits(outputs["logits"], readout.targets)
    scores = readout.scores(summary, outputs.get("router_logits"))
    if packed:
        logits = outputs["logits"][layout.inputs["attention_mask"].bool()]
        outputs["logits"] = logits.new_zeros(*real.shape, logits.shape[-1]).index_put((torch.from_numpy(real),), logits)
    return scores, outputs
