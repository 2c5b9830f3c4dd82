"""Causal attention along a tree's paths from oneDNN's products, for branches long enough to gain from them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.ops.onednn import HAS_ONEDNN, product, transposed

_BLOCK = 192  # queries; a block's scores should stay in cache
_SMALLEST_TILE = 80_000  # scores for one key head; below this, the calls cost more than SDPA's single one


class _Block(NamedTuple):
    nodes: slice
    seen: int  # how much of the branch's path its last node sees
    mask: Tensor  # among its own nodes


_Branch = tuple[Tensor, list[_Block]]  # with its path


def gains(query: Tensor, key: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int]) -> bool:
    if not (HAS_ONEDNN and query.is_cpu and query.dtype == torch.float32):
        return False
    tiles = [min(queries, _BLOCK) * keys for queries, keys in zip(query_lengths, key_lengths, strict=True)]
    return query.shape[1] // key.shape[1] * sum(tiles) >= _SMALLEST_TILE * len(tiles)


def split_into_blocks(query_lengths: Sequence[int], paths: Sequence[Tensor]) -> Iterator[_Branch]:
    future, start = torch.full((_BLOCK, _BLOCK), -torch.inf).triu_(1), 0
    for length, path in zip(query_lengths, paths, strict=True):
        count, blocks = -(-length // _BLOCK), []
        for begin, end in pairwise(block * length // count for block in range(count + 1)):
            mask = future[: end - begin, None, : end - begin]
            blocks.append(_Block(slice(start + begin, start + end), len(path) - length + end, mask))
        yield path, blocks
        start += length


def _by_key_head(states: Tensor, key_heads: int) -> Tensor:
    """`[nodes, heads, dim]` as `[key heads, nodes, heads per key head, dim]`."""
    return states.unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()


def _probabilities(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """From a block's `[nodes, group, dim]` queries and `[path, dim]` keys to `[nodes * group, path]`."""
    nodes = len(queries)
    scores = product(queries.flatten(0, 1), keys)
    scores.view(nodes, -1, len(keys))[:, :, -nodes:].add_(mask)
    return torch.softmax(scores, -1, out=scores)


class BlockKernel(NamedTuple):
    """An `AttentionKernel` that recomputes the probabilities in the backward pass, so it needs no log-sum-exp."""

    branches: list[_Branch]
    scale: float

    def _group_by_key_head(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query = _by_key_head(query * self.scale, key.shape[1])
        return query, key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()

    def run_forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        unused = query.new_empty(query.shape[1], query.shape[0])
        query, key, value = self._group_by_key_head(query, key, value)
        heads = len(key)
        output = query.new_empty(query.shape[1], heads, query.shape[2], value.shape[2])
        for path, blocks in self.branches:
            for head in range(heads):
                keys, values = key[head].index_select(0, path), value[head].index_select(0, path)
                for nodes, seen, mask in blocks:
                    probabilities = _probabilities(query[head, nodes], keys[:seen], mask)
                    output[nodes, head] = product(probabilities, values[:seen].T).unflatten(0, (-1, query.shape[2]))
        return output.flatten(1, 2), unused

    def run_backward(
        self, grad_output: Tensor, output: Tensor, logsumexp: Tensor, query: Tensor, key: Tensor, value: Tensor
    ) -> Sequence[Tensor]:
        query, key, value = self._group_by_key_head(query, key, value)
        heads = len(key)
        grad = _by_key_head(grad_output, heads)
        grad_query, grad_key, grad_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        for path, blocks in self.branches:
            for head in range(heads):
                keys, values = key[head].index_select(0, path), value[head].index_select(0, path)
                # Transposed, as the products then need no copy of the scores.
                grad_keys, grad_values = keys.new_zeros(keys.T.shape), values.new_zeros(values.T.shape)
                for nodes, seen, mask in blocks:
                    queries, grad_block = query[head, nodes], grad[head, nodes].flatten(0, 1)
                    probabilities = _probabilities(queries, keys[:seen], mask)
                    grad_probabilities = product(grad_block, values[:seen])
                    grad_scores = torch._softmax_backward_data(grad_probabilities, probabilities, -1, torch.float32)
                    grad_query[head, nodes] = product(grad_scores, keys[:seen].T).view_as(queries)
                    grad_keys[:, :seen].add_(product(transposed(queries.flatten(0, 1)), grad_scores.T))
                    grad_values[:, :seen].add_(product(transposed(grad_block), probabilities.T))
                grad_key[head].index_add_(0, path, transposed(grad_keys))
                grad_value[head].index_add_(0, path, transposed(grad_values))
        grad_query = grad_query.mul_(self.scale).transpose(0, 1).flatten(1, 2)
        return grad_query, grad_key.transpose(0, 1), grad_value.transpose(0, 1)
