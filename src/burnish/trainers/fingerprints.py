"""Hashes of a run's data and starting weights, by which a resumed run detects that they have changed.

Each reads a bounded sample, so its cost does not grow with the dataset or the model.
"""

import hashlib
import json
from itertools import islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset, IterableDataset
from torch import nn

from burnish.data.rows import IMAGE_COLUMNS, TEXT_COLUMNS
from burnish.models.sharding import is_split, named_weights, read_whole

_SAMPLED_ROWS, _SAMPLED_STREAM_ROWS, _SAMPLED_ELEMENTS = 1024, 16, 256
_CONTENT_COLUMNS = (*TEXT_COLUMNS, "completions", "input_ids", "prompt_ids", "completion_ids", "chosen_ids")
# LoRA's random factors do nothing while the other factors are zero, and PEFT never runs an `original_module`.
_IDLE_PARAMETERS = ("lora_A", "lora_embedding_B", "original_module")


def _hash_json(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=lambda item: type(item).__name__)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _select_columns(columns: Any) -> list[str]:
    """Other columns, such as a generated id, may differ between two builds of the same rows."""
    content = [name for name in columns if name in _CONTENT_COLUMNS]
    return content or [name for name in columns if name not in IMAGE_COLUMNS and not name.startswith("_")]


def hash_dataset(dataset: Any) -> str | None:
    """Hash evenly spaced rows, or the first rows of a stream. None for a dataset that is not from `datasets`."""
    if isinstance(dataset, Dataset):
        indices = np.linspace(0, len(dataset) - 1, min(len(dataset), _SAMPLED_ROWS)).round().astype(int).tolist()
        columns = _select_columns(dataset.column_names)
        return _hash_json(dataset.with_format(None, columns=columns)[indices] if columns else None)
    if isinstance(dataset, IterableDataset):
        rows = islice(dataset.with_format(None), _SAMPLED_STREAM_ROWS)  # a copy, at epoch 0
        return _hash_json([dataset.num_shards, *({name: row[name] for name in _select_columns(row)} for row in rows)])
    return None


def hash_weights(model: nn.Module, frozen_only: bool = False) -> str | None:
    """Hash the first elements of each parameter, rounded to bf16 as loading may do. Every rank must make the call.

    A model and a new LoRA adapter on it have one hash. Returns None if the adapter's initialization, such as PiSSA's,
    has changed the base weights, since its rounding depends on the device.
    """
    initializations = [getattr(config, "init_lora_weights", True) for config in get_adapter_configs(model).values()]
    if any(name not in (True, False, "gaussian") for name in initializations):
        return None
    digest = hashlib.sha256()
    for name, weight in named_weights(model).items():
        if weight.is_meta or (frozen_only and weight.requires_grad) or any(part in name for part in _IDLE_PARAMETERS):
            continue
        values = read_whole(weight) if is_split(weight) else weight.data
        if type(values) is torch.Tensor:  # a quantized tensor subclass may not support slicing
            sample = values.flatten()[:_SAMPLED_ELEMENTS].bfloat16().float().cpu()
            digest.update(sample.numpy().tobytes() if sample.any() else b"")
    return digest.hexdigest()[:16]


def hash_trainable_shapes(model: nn.Module) -> str:
    """Hash the names and shapes of the parameters that train."""
    weights = named_weights(model).items()
    return _hash_json(
        {name: list(getattr(weight, "ds_shape", weight.shape)) for name, weight in weights if weight.requires_grad}
    )


def get_adapter_configs(model: nn.Module) -> dict[str, Any]:
    """Return the PEFT configs by name, whether PEFT or transformers attached the adapters."""
    return getattr(model, "peft_config", {})
