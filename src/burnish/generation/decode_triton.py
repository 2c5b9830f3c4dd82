"""One level of decoding attention on a GPU. Keys are read in place, once for a tile of the rows that share them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BUSY_PROGRAMS = 256  # runs are split along their keys until there are about this many programs
_MAX_SPLITS = 16
_TILE_BYTES = 2**14  # of queries, keys or values, so that a few of each fit in shared memory


@triton.jit
def _attention_kernel(
    query_ptr: tl.tensor,
    stored_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    first_visible_ptr: tl.tensor,
    results_ptr: tl.tensor,
    batch: int,
    most_rows: int,
    most_keys: int,
    tiles: int,
    scale: float,
    cap: float,
    CAPPED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    run, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    key_head, split = tl.program_id(1), tl.program_id(2)
    queries, dims = tile * QUERIES + tl.arange(0, QUERIES), tl.arange(0, DIMS)
    rows = tl.load(rows_ptr + run * most_rows + queries // GROUP, mask=queries // GROUP < most_rows, other=-1)
    reading = rows >= 0
    heads = (rows * KEY_HEADS + key_head) * GROUP + queries % GROUP
    query = tl.load(query_ptr + heads[:, None] * KEY_DIM + dims, mask=reading[:, None] & (dims < KEY_DIM), other=0.0)
    first_keys = tl.load(first_visible_ptr + rows, mask=reading, other=0) - tl.load(starts_ptr + run)
    length = tl.load(lengths_ptr + run)

    peak = tl.full((QUERIES,), -1e30, tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    output = tl.zeros((QUERIES, DIMS), tl.float32)
    for start in range(split * KEYS, length.to(tl.int32), tl.num_programs(2) * KEYS):
        keys = start + tl.arange(0, KEYS)
        real = keys < length
        slots = tl.load(slots_ptr + run * most_keys + keys, mask=real, other=0)
        states = stored_ptr + ((slots * KEY_HEADS + key_head) * (KEY_DIM + VALUE_DIM))[:, None] + dims
        key = tl.load(states, mask=real[:, None] & (dims < KEY_DIM), other=0.0)
        value = tl.load(states + KEY_DIM, mask=real[:, None] & (dims < VALUE_DIM), other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
        scores = tl.where(real[None, :] & (keys[None, :] >= first_keys[:, None]), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        rescale, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        output = output * rescale[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        mass = mass * rescale + tl.sum(weights, 1)
        peak = new_peak

    mass = tl.maximum(mass, 1.0)  # it is less only where no key was seen
    results = results_ptr + (split * batch * KEY_HEADS * GROUP + heads) * (VALUE_DIM + 1)
    tl.store(results[:, None] + dims, output / mass[:, None], mask=reading[:, None] & (dims < VALUE_DIM))
    tl.store(results + VALUE_DIM, peak + tl.log(mass), mask=reading)


def attend(
    query: Tensor,
    stored: Tensor,
    rows: Tensor,
    slots: Tensor,
    starts: Tensor,
    lengths: Tensor,
    first_visible: Tensor,
    scale: float,
    cap: float | None,
) -> Tensor:
    """Takes the fields of a `decode.Reads`, and gives what a `decode.Reader` gives."""
    (batch, heads, key_dim), (runs, most_rows), key_heads = query.shape, rows.shape, stored.shape[1]
    group, value_dim = heads // key_heads, stored.shape[2] - key_dim
    dims = max(16, triton.next_power_of_2(max(key_dim, value_dim)))
    keys = min(64, max(16, _TILE_BYTES // (dims * stored.element_size())))
    queries = min(keys, max(16, triton.next_power_of_2(most_rows * group)))
    tiles = triton.cdiv(most_rows * group, queries)
    splits = min(_MAX_SPLITS, triton.cdiv(_BUSY_PROGRAMS, runs * tiles * key_heads), triton.cdiv(slots.shape[1], keys))

    results = query.new_zeros((splits, batch, heads, value_dim + 1), dtype=torch.float32)
    results[..., -1].fill_(-1e30)  # for rows that read no run
    tensors = (query.contiguous(), stored, rows, slots, starts, lengths, first_visible, results)
    numbers = (batch, most_rows, slots.shape[1], tiles, scale, cap or 1.0)
    constants = (bool(cap), key_heads, group, key_dim, value_dim, dims, queries, keys)
    with torch.cuda.device_of(stored):
        _attention_kernel[(runs * tiles, key_heads, splits)](*tensors, *numbers, *constants, num_stages=2)
    return results
