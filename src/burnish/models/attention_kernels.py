"""Fused attention kernels for a whole pack, each with an explicit backward pass."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# What `torch.nn.attention.varlen` calls. That wrapper takes no scale, window or grouped heads in PyTorch 2.10.
_flash_forward = torch.ops.aten._flash_attention_forward.default
_flash_backward = torch.ops.aten._flash_attention_backward.default
_cpu_flash_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class AttentionKernel(Protocol):
    """All tensors are `[tokens, heads, dim]`, except the `[heads, tokens]` log-sum-exp of the scores."""

    def run_forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp."""

    def run_backward(
        self, grad_output: Tensor, output: Tensor, logsumexp: Tensor, query: Tensor, key: Tensor, value: Tensor
    ) -> Sequence[Tensor]:
        """Return the gradients of `query`, `key` and `value`."""


class KernelAttention(torch.autograd.Function):
    """Runs an `AttentionKernel` under eager autograd."""

    @staticmethod
    def forward(ctx: Any, kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, logsumexp = kernel.run_forward(query, key, value)
        ctx.save_for_backward(output, logsumexp, query, key, value)
        ctx.kernel = kernel
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernel.run_backward(grad_output, *ctx.saved_tensors)


class BranchIndices(NamedTuple):
    """The branches of a tree as variable-length sequences."""

    key_indices: Tensor | None  # the nodes of each path in turn; None if that is every node in order
    query_offsets: Tensor
    key_offsets: Tensor
    max_query_length: int
    max_key_length: int


def supports_flash(query: Tensor, value: Tensor) -> bool:
    dim = query.shape[-1]
    return query.element_size() == 2 and dim == value.shape[-1] and dim % 8 == 0 and dim <= _get_max_dim(query.device)


@cache
def _get_max_dim(device: torch.device) -> int:
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return 0
    capability = torch.cuda.get_device_capability(device)
    # The backward kernel for wide heads needs the shared memory of an A100 or H100.
    return 0 if capability < (8, 0) else 256 if capability in ((8, 0), (9, 0)) else 192


class FlashKernel(NamedTuple):
    """Variable-length flash attention, which aligns each branch's last query with its last key.

    `run_forward` is differentiable, so eager layers use PyTorch's own backward pass, against which `run_backward` is
    checked. That gathers shared keys again, so memory does not grow with the number of branches.
    """

    branches: BranchIndices
    scale: float
    window: int | None

    def _gather(self, states: Tensor) -> Tensor:
        indices = self.branches.key_indices
        if indices is None:
            return states.contiguous()
        return _GatherKeys.apply(states, indices) if torch.is_grad_enabled() else states.index_select(0, indices)

    def _get_options(self) -> dict[str, Any]:
        return {
            "cum_seq_q": self.branches.query_offsets,
            "cum_seq_k": self.branches.key_offsets,
            "max_q": self.branches.max_query_length,
            "max_k": self.branches.max_key_length,
            "dropout_p": 0.0,
            "is_causal": self.window is None,
            "scale": self.scale,
            "window_size_left": -1 if self.window is None else self.window - 1,
            "window_size_right": 0,
        }

    def run_forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        inputs = query.contiguous(), self._gather(key), self._gather(value)
        return _flash_forward(*inputs, return_debug_mask=False, **self._get_options())[:2]

    def run_backward(
        self, grad_output: Tensor, output: Tensor, logsumexp: Tensor, query: Tensor, key: Tensor, value: Tensor
    ) -> Sequence[Tensor]:
        inputs = grad_output.contiguous(), query.contiguous(), self._gather(key), self._gather(value)
        rng_state = query.new_empty(2, dtype=torch.uint64)  # is read only with dropout
        grad_query, grad_key, grad_value = _flash_backward(
            *inputs, output, logsumexp, rng_state=rng_state, unused=rng_state, **self._get_options()
        )
        if (indices := self.branches.key_indices) is None:
            return grad_query, grad_key, grad_value
        return grad_query, _sum_by_node(grad_key, indices, len(key)), _sum_by_node(grad_value, indices, len(value))


def _sum_by_node(grad: Tensor, indices: Tensor, node_count: int) -> Tensor:
    """A prefix has one term for each of its branches, which is too many to add in half precision."""
    total = grad.new_zeros(node_count, *grad.shape[1:], dtype=torch.float32)
    return total.index_add_(0, indices, grad.float()).to(grad.dtype)


class _GatherKeys(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, indices: Tensor) -> Tensor:
        ctx.indices, ctx.node_count = indices, len(states)
        return states.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_by_node(grad, ctx.indices, ctx.node_count), None


class MaskedKernel(NamedTuple):
    """One call of PyTorch's CPU kernel, with a `[queries, keys]` additive mask. Without one, it is causal."""

    mask: Tensor | None
    scale: float

    def run_forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        inputs = map(_to_batched, (query, key, value))
        output, logsumexp = _cpu_flash_forward(*inputs, 0.0, self.mask is None, attn_mask=self.mask, scale=self.scale)
        return _from_batched(output), logsumexp[0]

    def run_backward(
        self, grad_output: Tensor, output: Tensor, logsumexp: Tensor, query: Tensor, key: Tensor, value: Tensor
    ) -> Sequence[Tensor]:
        inputs = (*map(_to_batched, (grad_output, query, key, value, output)), logsumexp[None])
        grads = _cpu_flash_backward(*inputs, 0.0, self.mask is None, attn_mask=self.mask, scale=self.scale)
        return [_from_batched(grad) for grad in grads]


class BranchKernel(NamedTuple):
    """A `MaskedKernel` for each branch, on that branch's queries and on the keys of its path."""

    kernels: list[MaskedKernel]
    query_lengths: list[int]
    paths: list[Tensor]

    def run_forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        results = [
            kernel.run_forward(queries, key.index_select(0, path), value.index_select(0, path))
            for kernel, queries, path in zip(self.kernels, query.split(self.query_lengths), self.paths, strict=True)
        ]
        return torch.cat([output for output, _ in results]), torch.cat([logsumexp for _, logsumexp in results], dim=1)

    def run_backward(
        self, grad_output: Tensor, output: Tensor, logsumexp: Tensor, query: Tensor, key: Tensor, value: Tensor
    ) -> Sequence[Tensor]:
        grad_query = query.new_empty(query.shape)
        grad_key, grad_value = (states.new_zeros(states.shape, dtype=torch.float32) for states in (key, value))
        row_slices = starmap(slice, pairwise(accumulate(self.query_lengths, initial=0)))
        for kernel, rows, path in zip(self.kernels, row_slices, self.paths, strict=True):
            states = query[rows], key.index_select(0, path), value.index_select(0, path)
            grad_query[rows], *path_grads = kernel.run_backward(
                grad_output[rows], output[rows], logsumexp[:, rows], *states
            )
            for total, grad in zip((grad_key, grad_value), path_grads, strict=True):
                total.index_add_(0, path, grad.float())
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)


def _to_batched(states: Tensor) -> Tensor:
    """From `[tokens, heads, dim]` to `[1, heads, tokens, dim]`. The kernel assumes a stride of 1 along `dim`."""
    token_count, head_count, dim = states.shape
    return states.contiguous().as_strided((1, head_count, token_count, dim), (states.numel(), dim, head_count * dim, 1))


def _from_batched(states: Tensor) -> Tensor:
    _, head_count, token_count, dim = states.shape
    _, head_stride, token_stride, dim_stride = states.stride()
    return states.as_strided((token_count, head_count, dim), (token_stride, head_stride, dim_stride))
