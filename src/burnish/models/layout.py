"""The samples of a pack as one model input: a prefix tree, or padded rows for models that cannot take one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.data.sample import Images, Ints, Sample, distinguished
from burnish.data.tree import PrefixTree
from burnish.models.head import Lesson, Needs, Targets
from burnish.models.scores import Scores
from burnish.models.tree_attention import tree_inputs
from burnish.models.vision import pixel_inputs, row_inputs
from burnish.ops.language import expert_usage
from burnish.ops.transfer import copy_to_device


@dataclass(frozen=True)
class Layout:
    inputs: dict[str, Any]  # the model's keyword arguments
    paths: Sequence[Ints]  # for each sample, the flat indices of its tokens in `inputs["input_ids"]`

    @classmethod
    def tree(cls, sequences: Sequence[Ints], device: torch.device, images: Sequence[Images | None] = ()) -> "Layout":
        """`images` has those of each sequence, if there are any."""
        images = images or [None] * len(sequences)
        tree = PrefixTree.build([distinguished(*each) for each in zip(sequences, images, strict=True)])
        by_first_node = {}
        for sequence, path, own in zip(sequences, tree.paths, images, strict=True):
            if own is not None:
                tree.tokens[path[own.start]], by_first_node[path[own.start]] = sequence[own.start], own
        pixels = pixel_inputs([by_first_node[node] for node in sorted(by_first_node)], device)
        return cls(tree_inputs(tree, device) | pixels, tree.paths)

    @classmethod
    def rows(cls, sequences: Sequence[Ints], device: torch.device, images: Sequence[Images | None] = ()) -> "Layout":
        input_ids = pad_sequence([torch.from_numpy(sequence) for sequence in sequences], batch_first=True)
        width = input_ids.shape[1]
        real = copy_to_device(np.arange(width) < np.array([len(sequence) for sequence in sequences])[:, None], device)
        inputs = {
            "input_ids": copy_to_device(input_ids, device),
            "attention_mask": real.long(),
            **row_inputs(images, real),
        }
        return cls(inputs, [row * width + np.arange(len(sequence)) for row, sequence in enumerate(sequences)])


class Readout:
    """Which outputs of a layout to compute, and how they return to the samples."""

    def __init__(self, layout: Layout, samples: Sequence[Sample], needs: Needs, lesson: Lesson | None = None) -> None:
        input_ids = layout.inputs["input_ids"]
        self._paths, self._device = layout.paths, input_ids.device
        self._offsets = np.cumsum([0, *(len(sample.predicting) for sample in samples)])
        nodes = np.concatenate([path[sample.predicting] for path, sample in zip(layout.paths, samples, strict=True)])
        labels = np.concatenate([sample.targets for sample in samples])
        # Samples that score the same label at the same node share one row of logits.
        places = nodes if lesson is None else nodes + lesson.kinds * input_ids.numel()
        _, distinct, copies = np.unique(places << 32 | labels, return_index=True, return_inverse=True)
        self._copies = self._tensor(copies)
        scored = self._tensor(nodes[distinct]), self._tensor(labels[distinct])
        self.targets = Targets(input_ids.shape[1], *scored, distinct, np.bincount(copies), needs, lesson)

    def _tensor(self, array: Ints) -> Tensor:
        return copy_to_device(array, self._device)

    def scores(self, summary: Tensor, router_logits: Sequence[Tensor] | None) -> Scores:
        usage, experts_per_token = None, self.targets.needs.experts_per_token
        if experts_per_token and router_logits:
            by_node = expert_usage(router_logits, experts_per_token).to(self._device)
            along_paths = by_node.index_select(0, self._tensor(np.concatenate(self._paths)))
            usage = torch.stack([part.sum(0) for part in along_paths.split([len(path) for path in self._paths])])
        return Scores(summary.to(self._device).index_select(0, self._copies), self._offsets, usage)
