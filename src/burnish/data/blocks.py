"""TRL's `packing`: join rows into blocks of a fixed length, which then count as rows.

This decides what a step learns from. How a step is cut to fit memory is `packer`'s job.
"""

import bisect
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, IterableDataset

from burnish.data.sample import Ints

STRATEGIES = ("bfd", "bfd_split", "wrapped")


def pack_dataset(dataset: Any, seq_length: int, strategy: str = "bfd", map_kwargs: dict[str, Any] | None = None) -> Any:
    """Join the rows of a dataset of equally long list columns into blocks of at most `seq_length`.

    `bfd` (best fit, longest first) cuts off what does not fit in a block, and `bfd_split` carries it into
    another. Both add `seq_lengths`. `wrapped` cuts one stream of all rows into blocks.
    """
    if strategy not in STRATEGIES:
        raise ValueError(f"Unknown packing strategy {strategy!r}: use one of {', '.join(STRATEGIES)}.")
    return into_blocks(dataset, seq_length, strategy, truncate=strategy == "bfd", **(map_kwargs or {}))


def into_blocks(dataset: Any, length: int, strategy: str, truncate: bool, **map_kwargs: Any) -> Any:
    """Without `truncate`, `bfd` gives a row longer than `length` a block of its own."""
    if isinstance(dataset, dict):
        return type(dataset)({k: into_blocks(v, length, strategy, truncate, **map_kwargs) for k, v in dataset.items()})
    options = {"length": length, "strategy": strategy, "truncate": truncate}
    blocks = dataset.with_format("arrow").map(_pack_table, batched=True, fn_kwargs=options, **map_kwargs)
    if isinstance(dataset, Dataset):
        return blocks.with_format(dataset.format["type"], **dataset.format["format_kwargs"])
    assert isinstance(dataset, IterableDataset)
    return blocks.with_format(dataset._formatting and dataset._formatting.format_type)


def _pack_table(table: pa.Table, length: int, strategy: str, truncate: bool) -> pa.Table:
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    if not all(pa.types.is_list(column.type) or pa.types.is_large_list(column.type) for column in columns.values()):
        raise TypeError("Only columns of lists can be packed.")
    stated = columns.pop("seq_lengths", None)
    lengths, *others = (pc.list_value_length(column).to_numpy().astype(np.int64) for column in columns.values())
    if not all(np.array_equal(lengths, other) for other in others):
        raise ValueError("To be packed, the lists in a row must be equally long.")
    values = {name: column.flatten() for name, column in columns.items()}

    if strategy == "wrapped":
        ends = np.append(np.arange(0, lengths.sum(), length), lengths.sum())
        return pa.table({name: _lists(ends, flat) for name, flat in values.items()})

    if stated is not None:
        lengths = stated.flatten().to_numpy().astype(np.int64)
    starts = np.cumsum(lengths) - lengths
    if strategy == "bfd_split":
        pieces = -(-lengths // length)
        skipped = _runs(np.zeros_like(pieces), pieces) * length
        starts, lengths = starts.repeat(pieces) + skipped, lengths.repeat(pieces) - skipped
    if truncate or strategy == "bfd_split":
        lengths = np.minimum(lengths, length)

    blocks = _best_fit_decreasing(lengths.tolist(), length)
    order = np.array([row for block in blocks for row in block], dtype=np.int64)
    block_ends = np.cumsum([0, *map(len, blocks)])
    token_ends = np.cumsum([0, *lengths[order]])[block_ends]
    tokens = _runs(starts[order], lengths[order])
    packed = {name: _lists(token_ends, flat.take(tokens)) for name, flat in values.items()}
    return pa.table(packed | {"seq_lengths": _lists(block_ends, pa.array(lengths[order], pa.int32()))})


def _lists(offsets: Ints, values: pa.Array) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


def _runs(starts: Ints, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for each pair, joined."""
    return np.arange(lengths.sum()) + (starts - (np.cumsum(lengths) - lengths)).repeat(lengths)


def _best_fit_decreasing(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    blocks: list[list[int]] = []
    with_room: defaultdict[int, deque[list[int]]] = defaultdict(deque)
    rooms: list[int] = []  # sorted, with one entry for each open block
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if not lengths[row]:
            break
        tightest = bisect.bisect_left(rooms, lengths[row])
        if tightest < len(rooms):
            room = rooms.pop(tightest)
            block = with_room[room].popleft()
        else:
            room, block = capacity, []
            blocks.append(block)
        block.append(row)
        if (room := room - lengths[row]) > 0:
            with_room[room].append(block)
            bisect.insort(rooms, room)
    return blocks
