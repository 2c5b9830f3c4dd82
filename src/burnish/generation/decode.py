"""Attention for one new token a row. Each level of runs is attended to apart, and the results are merged."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.generation.store import Store
from burnish.models.attention import AttentionLayout, Visibility
from burnish.models.attention_op import Rules
from burnish.ops.triton_support import can_run_triton

_HIDDEN = -1e30  # finite, so that a row which sees none of a run gives it no weight, and not NaN

# From queries and the store to fp32 `[parts, rows, heads, value dim + 1]`: one level's output, then the log-sum-exp
# of its scores.
Reader = Callable[[Tensor, Tensor, Rules], Tensor]


class Reads(NamedTuple):
    """A `scheduler.Level` on the device."""

    rows: Tensor
    slots: Tensor
    starts: Tensor
    lengths: Tensor


class DecodeLayout(AttentionLayout):
    """For one forward pass. With the kernel, nothing here waits for the device or has a shape that varies."""

    def __init__(self, store: Store, levels: list[Reads], positions: Tensor) -> None:
        super().__init__()
        self._store, self._positions = store, positions
        own, *shared = levels
        offsets = positions - own.starts
        self._written = own.slots.gather(1, offsets[:, None])[:, 0]
        self._levels = [own._replace(lengths=offsets + 1), *shared]
        self._readers: dict[tuple[Visibility | None, int, int, torch.device], list[Reader]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        stored = self._store.write(self.call_index, self._written, key, value)
        self.call_index += 1
        visibility = None if rules.visibility.is_causal() else rules.visibility
        kind = (visibility, query.shape[1], stored.shape[1], stored.device)  # head counts may differ by layer
        if kind not in self._readers:
            first_visible = rules.visibility.first_visible(self._positions).to(stored.device)
            portable = partial(_PortableReader, query_heads=query.shape[1], key_heads=stored.shape[1])
            reader: Any = _KernelReader if can_run_triton(stored.device) else portable
            levels = (Reads(*(each.to(stored.device) for each in level)) for level in self._levels)
            self._readers[kind] = [reader(level, first_visible) for level in levels]

        with torch.autocast(query.device.type, enabled=False):
            parts = [reader(query, stored, rules) for reader in self._readers[kind]]
            if len(parts) == len(parts[0]) == 1 and rules.sinks is None:
                return parts[0][0, ..., :-1].to(query.dtype)
            outputs, masses = torch.cat(parts).split([value.shape[-1], 1], dim=-1)
            if rules.sinks is not None:
                masses = torch.cat([masses, rules.sinks.float()[:, None].expand_as(masses[:1])])
            return (outputs * masses.softmax(0)[: len(outputs)]).sum(0).to(query.dtype)


class _KernelReader(NamedTuple):
    level: Reads
    first_visible: Tensor

    def __call__(self, query: Tensor, stored: Tensor, rules: Rules) -> Tensor:
        from burnish.generation import decode_triton

        return decode_triton.attend(query, stored, *self.level, self.first_visible, rules.scale, rules.softcap)


class _PortableReader:
    def __init__(self, level: Reads, first_visible: Tensor, query_heads: int, key_heads: int) -> None:
        rows, slots, starts, lengths = level
        keys = torch.arange(int(lengths.max()), device=slots.device)
        heads = torch.arange(key_heads, device=slots.device)[:, None]
        real = keys < lengths[:, None]
        # Slots past a run's end hold garbage, which no mask can hide if it is NaN.
        slots = slots[:, : len(keys)].where(real, slots[:, :1])
        self._keys = (slots[:, None] * key_heads + heads).flatten()  # [runs, key heads, keys]
        self._queries = (rows.clamp(min=0)[:, None] * key_heads + heads).flatten()  # [runs, key heads, rows]
        visible = real[:, None] & (starts[:, None, None] + keys >= first_visible[rows][..., None])
        self._bias = torch.where(visible, 0.0, _HIDDEN).repeat_interleave(query_heads // key_heads, dim=1)[:, None]
        # Where each row's result stands. One that reads no run here takes any, with no weight.
        self._results = rows.new_zeros(len(first_visible) * key_heads)
        reading = (rows >= 0)[:, None].expand(-1, key_heads, -1).flatten()
        self._results[self._queries[reading]] = reading.nonzero()[:, 0]
        self._absent = (~torch.isin(torch.arange(len(first_visible), device=rows.device), rows)).nonzero()[:, 0]
        self._in_order = torch.equal(self._queries, torch.arange(len(self._results), device=rows.device))

    def __call__(self, query: Tensor, stored: Tensor, rules: Rules) -> Tensor:
        count, heads, dim = query.shape
        runs, key_heads = len(self._bias), stored.shape[1]
        states = stored.flatten(0, 1).index_select(0, self._keys).view(runs, key_heads, -1, stored.shape[2]).float()
        if not self._in_order:
            query = query.reshape(count * key_heads, -1).index_select(0, self._queries)
        queries = query.float().contiguous().view(runs, key_heads, -1, dim)
        outputs, masses = _attend(queries, states[..., :dim], states[..., dim:], self._bias, rules)
        results = torch.cat([outputs, masses[..., None]], dim=-1)
        if not self._in_order:
            results = results.reshape(len(self._queries), -1).index_select(0, self._results)
        results = results.reshape(1, count, heads, -1)
        if len(self._absent):
            results[:, self._absent, :, -1] = _HIDDEN
        return results


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    """The outputs, and the log-sum-exp of the scores, which SDPA's kernel gives but SDPA leaves out."""
    if queries.is_cpu and rules.softcap is None and keys.shape == values.shape:
        return torch._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, values, attn_mask=bias, scale=rules.scale
        )
    scores = (queries * rules.scale) @ keys.mT
    if rules.softcap is not None:
        scores.div_(rules.softcap).tanh_().mul_(rules.softcap)
    probabilities = scores.add_(bias).softmax(-1)
    return probabilities @ values, scores.amax(-1).sub_(probabilities.amax(-1).log_())
