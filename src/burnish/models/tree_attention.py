"""Attention over a flattened prefix tree.

Each branch's queries attend to the keys on its path from the root, so no mask spans a large pack.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import dropout, pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from burnish.data.tree import Branch, PrefixTree
from burnish.models import cpu_attention
from burnish.models.attention import AttentionLayout, Visibility, model_inputs
from burnish.models.attention_kernels import (
    AttentionKernel,
    BranchIndices,
    BranchKernel,
    FlashKernel,
    KernelAttention,
    MaskedKernel,
    supports_flash,
)
from burnish.models.attention_op import Rules
from burnish.ops.transfer import copy_to_device

_CPU_KEY_BLOCK = 512  # PyTorch's CPU kernel skips masked keys only in blocks of this size
_MAX_KEPT_REPEATS = 4  # beyond this many copies of a key on average, they are gathered again in the backward pass
_MAX_MASK_ELEMENTS = 128**2  # up to here, one masked call on a CPU is faster than a call for each branch


class TreeLayout(AttentionLayout):
    """The branches tile the queries in order, and their paths index the keys.

    With `isolates_nan`, no mask spans the pack, because a mask lets NaN pass from one branch to another.
    """

    def __init__(self, branches: Sequence[Branch], isolates_nan: bool = False) -> None:
        super().__init__()
        self.query_lengths = [branch.length for branch in branches]
        self.key_lengths = [len(branch.path) for branch in branches]
        self.key_indices = np.concatenate([branch.path for branch in branches])
        self._isolates_nan = isolates_nan
        self._paths = [torch.from_numpy(branch.path) for branch in branches]
        self._indices: dict[torch.device, BranchIndices] = {}
        self._kernels: dict[tuple[Any, ...], AttentionKernel | None] = {}

    def get_indices(self, device: torch.device) -> BranchIndices:
        if device not in self._indices:
            is_in_order = np.array_equal(self.key_indices, np.arange(len(self.key_indices)))
            self._indices[device] = BranchIndices(
                None if is_in_order else copy_to_device(self.key_indices, device),
                copy_to_device(np.cumsum([0, *self.query_lengths]), device, torch.int32),
                copy_to_device(np.cumsum([0, *self.key_lengths]), device, torch.int32),
                max(self.query_lengths),
                max(self.key_lengths),
            )
        return self._indices[device]

    def _get_kernel(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> AttentionKernel | None:
        """The fused kernel for this layer, if there is one. Layers of the same kind share it."""
        if rules.dropout or rules.softcap is not None or rules.sinks is not None:
            return None
        kind = (rules.visibility, rules.scale, query.device, query.dtype, query.shape, value.shape)
        if kind not in self._kernels:
            self._kernels[kind] = self._select_kernel(query, key, value, rules)
        return self._kernels[kind]

    def _select_kernel(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> AttentionKernel | None:
        is_causal = rules.visibility.is_causal(max(self.key_lengths))
        if supports_flash(query, value) and (is_causal or rules.visibility.window is not None):
            return FlashKernel(
                self.get_indices(query.device), rules.scale, None if is_causal else rules.visibility.window
            )
        if is_causal and cpu_attention.gains(query, key, self.query_lengths, self.key_lengths):
            return cpu_attention.BlockKernel(
                list(cpu_attention.split_into_blocks(self.query_lengths, self._paths)), rules.scale
            )
        if not query.is_cpu or key.shape != value.shape or query.dtype == torch.float64:
            return None
        if len(query) * len(key) <= _MAX_MASK_ELEMENTS and not self._isolates_nan:
            return MaskedKernel(self._build_mask(query, key, rules.visibility), rules.scale)
        if max(self.query_lengths) > _CPU_KEY_BLOCK:  # `_attend_with_sdpa` avoids a mask for such a branch
            return None
        masks = [
            None if is_causal and query_count == key_count else rules.visibility.bias(query_count, key_count, query)
            for query_count, key_count in zip(self.query_lengths, self.key_lengths, strict=True)
        ]
        return BranchKernel([MaskedKernel(mask, rules.scale) for mask in masks], self.query_lengths, self._paths)

    def _build_mask(self, query: Tensor, key: Tensor, visibility: Visibility) -> Tensor:
        mask = query.new_full((len(query), len(key)), -torch.inf)
        for rows, path in zip(mask.split(self.query_lengths), self._paths, strict=True):
            rows.index_copy_(1, path, visibility.bias(len(rows), len(path), query))
        return mask

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        kernel = self._get_kernel(query, key, value, rules)
        if kernel is not None and not isinstance(kernel, FlashKernel):
            return KernelAttention.apply(kernel, query, key, value)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if kernel is None:
                return self._attend_by_branch(query, key, value, rules)
            return kernel.run_forward(query, key, value)[0]

        # Explicit scores are quadratic in a row's length, and repeated keys grow with the number of branches.
        has_many_repeats = len(self.key_indices) > _MAX_KEPT_REPEATS * len(query)
        if torch.is_grad_enabled() and (_needs_explicit_scores(rules) or has_many_repeats):
            return checkpoint(attend, query, key, value, use_reentrant=False)
        return attend(query, key, value)

    def run_forward(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
        kernel = self._get_kernel(query, key, value, rules)
        return (
            super().run_forward(query, key, value, rules) if kernel is None else kernel.run_forward(query, key, value)
        )

    def run_backward(
        self,
        grad_output: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rules: Rules,
    ) -> Sequence[Tensor]:
        if (kernel := self._get_kernel(query, key, value, rules)) is not None:
            return kernel.run_backward(grad_output, output, logsumexp, query, key, value)

        def recompute(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
            return self._attend_by_branch(query, key, value, rules._replace(sinks=sinks))

        inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value, rules.sinks) if tensor is not None]
        with torch.enable_grad():
            return torch.autograd.grad(recompute(*inputs), inputs, grad_output)

    def _attend_by_branch(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        if (key_indices := self.get_indices(key.device).key_indices) is not None:
            key, value = key.index_select(0, key_indices), value.index_select(0, key_indices)
        branches = zip(
            _by_branch(query, self.query_lengths),
            _by_branch(key, self.key_lengths),
            _by_branch(value, self.key_lengths),
            strict=True,
        )
        attend = _attend_explicitly if _needs_explicit_scores(rules) else _attend_with_sdpa
        return torch.cat([attend(*branch, rules).squeeze(0).transpose(0, 1) for branch in branches])


def tree_inputs(tree: PrefixTree, device: torch.device, isolates_nan: bool = False) -> dict[str, Any]:
    """A model's keyword arguments for this tree."""
    tokens, positions = copy_to_device(tree.tokens, device), copy_to_device(tree.positions, device)
    return model_inputs(tokens, positions, TreeLayout(tree.branches, isolates_nan))


def _needs_explicit_scores(rules: Rules) -> bool:
    return rules.softcap is not None or rules.sinks is not None


def _by_branch(states: Tensor, lengths: list[int]) -> list[Tensor]:
    return [part.transpose(0, 1)[None] for part in states.split(lengths)]


def _attend_with_sdpa(query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
    queries, keys, visibility = query.shape[2], key.shape[2], rules.visibility
    options: dict[str, Any] = {"scale": rules.scale, "dropout_p": rules.dropout}
    if query.is_cpu:
        options["enable_gqa"] = True
    else:  # the memory-efficient kernel has no grouped heads
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))

    if visibility.is_causal(keys):
        if queries == keys:
            return scaled_dot_product_attention(query, key, value, is_causal=True, **options)
        if query.is_cuda:
            return scaled_dot_product_attention(query, key, value, causal_lower_right(queries, keys), **options)
        if queries > max(keys / 2, _CPU_KEY_BLOCK):  # a triangle with idle rows is less work than the rectangle
            square = pad(query, (0, 0, keys - queries, 0))
            return scaled_dot_product_attention(square, key, value, is_causal=True, **options)[:, :, -queries:]
    return scaled_dot_product_attention(query, key, value, visibility.bias(queries, keys, query), **options)


def _attend_explicitly(query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
    """For soft-capped scores and attention sinks, which no fused kernel in PyTorch takes."""
    visibility, scale, drop_rate, softcap, sinks = rules
    heads, queries, keys = query.shape[1], query.shape[2], key.shape[2]
    key, value = (states.repeat_interleave(heads // key.shape[1], dim=1) for states in (key, value))
    scores = (query @ key.mT).float() * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + visibility.bias(queries, keys, scores)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, heads, 1, 1).expand(-1, -1, queries, -1)], dim=-1)
    return dropout(scores.softmax(-1)[..., :keys], drop_rate).to(value.dtype) @ value
