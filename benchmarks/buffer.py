"""How many thousand-token samples a second the SQLite buffer moves, empty and at a million rows.

python benchmarks/buffer.py [--rows 1000000] [--folder DIR]

A step puts 32 groups of 8, takes them, and commits. Every row is full size, so a million take 9 GB until the end.
"""

import argparse
import os
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from burnish.experience.buffer import READ_ORDERS, Buffer, Group, Record, Rules
from burnish.experience.sql import SQLBuffer
from burnish.generation.protocol import Completion
from burnish.rollout.calls import Call, encode_call

GROUP_SIZE, GROUPS_PER_STEP, STEPS_PER_ROUND, ROUNDS = 8, 32, 8, 5
SAMPLES_PER_ROUND = GROUP_SIZE * GROUPS_PER_STEP * STEPS_PER_ROUND

_random = np.random.default_rng(0)
_prompt, _sampled = _random.integers(50_000, size=(2, 500))
DATA = encode_call(Call(_prompt, Completion(_sampled, "stop_id", *_random.random((2, 500), dtype=np.float32)), 0))


def new_groups(count: int) -> list[Group]:
    """With random keys, which are the worst for an index."""

    def episodes(key: str) -> list[Record]:
        rewards = _random.random(GROUP_SIZE).tolist()
        return [Record(f"{key}-{at}", DATA, 0, each, {"metrics": {"turns": 1}}) for at, each in enumerate(rewards)]

    return [Group(key, episodes(key)) for key in (secrets.token_hex(8) for _ in range(count))]


def opened(path: Path, order: str = "fifo") -> closing[SQLBuffer]:
    return closing(SQLBuffer(path, "benchmark", Rules(GROUP_SIZE, order, capacity=10**9)))


def move(buffer: Buffer, per_put: int) -> float:
    """Samples a second, in one round."""
    puts = [[new_groups(per_put) for _ in range(GROUPS_PER_STEP // per_put)] for _ in range(STEPS_PER_ROUND)]
    first, start = buffer.backlog(0, 0).next_step, time.perf_counter()
    for step, batches in enumerate(puts, first):
        for groups in batches:
            buffer.put(groups)
        taken = buffer.take(step, GROUPS_PER_STEP)
        assert taken and all(len(episode.data) == len(DATA) for group in taken for episode in group.episodes)
        buffer.commit(step + 1)
    return SAMPLES_PER_ROUND / (time.perf_counter() - start)


def floor(path: Path, per_put: int) -> float:
    """The same bytes, appended to a plain file with an fsync for each put, and read back."""
    data, start = DATA * GROUP_SIZE * per_put, time.perf_counter()
    with path.open("wb", buffering=0) as writer, path.open("rb", buffering=0) as reader:
        for _ in range(STEPS_PER_ROUND):
            for _ in range(GROUPS_PER_STEP // per_put):
                writer.write(data)
                os.fsync(writer.fileno())
            reader.read()
    seconds = time.perf_counter() - start
    path.unlink()
    return SAMPLES_PER_ROUND / seconds


def medians(*rounds: Callable[[], float]) -> list[float]:
    """They take turns, so that a slow spell of the disk falls on all."""
    return [statistics.median(each) for each in zip(*([run() for run in rounds] for _ in range(ROUNDS)), strict=True)]


def report_empty(folder: Path) -> None:
    print("| Groups in a put | Buffer | Plain file |\n|---|---|---|")
    for per_put in (1, 4, 32):
        with tempfile.TemporaryDirectory(dir=folder) as own, opened(Path(own, "empty.db")) as buffer:
            rates = medians(lambda n=per_put: move(buffer, n), lambda n=per_put: floor(Path(own, "plain"), n))
        print(f"| {per_put} | {rates[0]:,.0f} | {rates[1]:,.0f} |", flush=True)


def report_full(path: Path, per_put: int) -> None:
    with opened(path) as full:
        print(f"\nWith these groups: {full.status()}\n| Order | Empty | Full | Ratio |\n|---|---|---|---|")
    for order in READ_ORDERS:
        with (
            tempfile.TemporaryDirectory(dir=path.parent) as own,
            opened(Path(own, "empty.db"), order) as empty,
            opened(path, order) as full,
        ):
            full.take(full.backlog(0, 0).next_step, 1)  # a change of order ranks every unread group again, once
            rates = medians(lambda: move(empty, per_put), lambda: move(full, per_put))
        print(f"| `{order}` | {rates[0]:,.0f} | {rates[1]:,.0f} | {rates[1] / rates[0]:.2f} |", flush=True)


def fill(path: Path, rows: int) -> None:
    with opened(path) as buffer:
        for _ in range(rows // GROUP_SIZE // 500):
            buffer.put(new_groups(500))


def consume(path: Path) -> None:
    with opened(path) as buffer:
        while (backlog := buffer.backlog(0, 1000)).unread == 1000:
            buffer.take(backlog.next_step, 500)
        buffer.commit(backlog.next_step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--groups-per-put", type=int, choices=[1, 2, 4, 8, 16, 32], default=1)
    parser.add_argument("--folder", type=Path, default=Path(), help="On the disk to measure.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        report_empty(Path(scratch))
        fill(file := Path(scratch, "full.db"), arguments.rows)
        report_full(file, arguments.groups_per_put)
        consume(file)
        report_full(file, arguments.groups_per_put)
