"""Images as a model's inputs, and what they cost."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.sample import IMAGES, Images
from burnish.models.memory import estimate_layer_activations


def pixel_inputs(images: Sequence[Images | None], device: torch.device) -> dict[str, Tensor]:
    """Joined as processors join a batch: along the first axis, and filled up with zeros along the others."""
    present = [each.pixels for each in images if each]
    return {name: _joined([each[name] for each in present], device) for name in (present[0] if present else ())}


def row_inputs(images: Sequence[Images | None], real: Tensor) -> dict[str, Tensor]:
    """What a model needs besides tokens, for rows whose `real` tokens may be padded on either side."""
    inputs = pixel_inputs(images, real.device)
    example = next((each for each in images if each), None)
    for name, values in example.per_token.items() if example else ():
        rows = [
            (each.per_token[name] if each else np.zeros_like(values)).take(np.arange(length), axis=0, mode="clip")
            for each, length in zip(images, real.sum(1).tolist(), strict=True)
        ]
        joined = _joined(rows, real.device)
        inputs[name] = joined.new_zeros(*real.shape, *joined.shape[1:]).index_put((real.bool(),), joined)
    return inputs


def with_pixels(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """A collator's batch as a model takes it."""
    if IMAGES not in batch:
        return batch
    if any(len(each or ()) > 1 for each in batch[IMAGES]):
        raise ValueError("A row with images is several sequences, as its chat template rewrites earlier turns.")
    own = row_inputs([each[0] if each else None for each in batch[IMAGES]], batch["attention_mask"])
    return {name: value for name, value in batch.items() if name != IMAGES} | own


def _joined(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    shape = np.max([array.shape for array in arrays], axis=0)
    padded = [np.pad(array, [(0, 0), *((0, more) for more in (shape - array.shape)[1:])]) for array in arrays]
    return torch.from_numpy(np.concatenate(padded)).to(device)


def read_per_token(model: Any, images: Images) -> list[str]:
    """The inputs by which the model gives an image's tokens positions or a mask of their own."""
    return [name for name in images.per_token if name in inspect.signature(type(model).forward).parameters]


class ImageCost:
    """The memory that a model's vision encoder takes for images, counted in tokens of text."""

    def __init__(self, model: Any) -> None:
        self._per_value, config = 0.0, getattr(model.config, "vision_config", None)
        patch = getattr(config, "patch_size", None)
        if isinstance(patch, int) and hasattr(config, "hidden_size"):
            towers = (module for module in model.modules() if getattr(module, "config", None) is config)
            trains = any(each.requires_grad for tower in towers for each in tower.parameters())
            of_token = sum(estimate_layer_activations(model.config.get_text_config()))
            of_patch = (sum if trains else max)(estimate_layer_activations(config))
            self._per_value = of_patch / of_token / (3 * patch**2 * getattr(config, "temporal_patch_size", 1))

    def __call__(self, images: Images | None) -> int:
        return math.ceil(self._per_value * max(each.size for each in images.pixels.values())) if images else 0
