"""Which rows run, what must be computed before they do, and which keys they read together."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from burnish.data.sample import Images, Ints, distinguished
from burnish.data.tree import Branch, shared_length
from burnish.generation.prefixes import SCRATCH_SLOT, Node, PrefixCache
from burnish.generation.sampler import Draft

MAX_SHARED_LEVELS = 3
_SMALLEST_SAVING = 128  # in keys read; for less, a level of its own costs more than it saves


@dataclass(frozen=True, eq=False)
class Row:
    draft: Draft
    node: Node  # holds the prompt but for its last token, which is the row's first input
    path: Ints  # a slot for each token that it may ever read


class Prefill(NamedTuple):
    tokens: Ints
    branch: Branch  # of slots
    images: Images | None = None  # if their tokens are among these


class Scheduler:
    """A row enters with all the slots that it can need, so none is ever set back."""

    def __init__(self, slots: int, max_rows: int) -> None:
        self.cache, self._max_rows = PrefixCache(slots), max_rows
        self.waiting: deque[Draft] = deque()
        self.running: list[Row] = []
        self._full = False

    def admit(self) -> list[Prefill]:
        """Start the waiting rows that fit. Returns the tokens that are new to the cache, parents first."""
        cache, prefills = self.cache, []
        while self.waiting and len(self.running) < self._max_rows and not self._full:
            request = self.waiting[0].request
            node, known = cache.hold(keys := distinguished(request.prompt[:-1], request.images))
            fresh = request.prompt[known:-1]
            if cache.held + len(fresh) + request.max_tokens > cache.limit:
                cache.release(node)
                self._full = True
                break
            node = cache.extend(node, keys[known:], cache.allocate(len(fresh)))
            path = node.path()
            if len(fresh):
                images = request.images if request.images and known <= request.images.start else None
                prefills.append(Prefill(fresh, Branch(path, len(fresh)), images))
            self.running.append(Row(self.waiting.popleft(), node, np.append(path, cache.allocate(request.max_tokens))))
        return prefills

    def retire(self) -> list[Draft]:
        """Take out the finished rows. Their tokens stay cached for a next turn."""
        cache, finished = self.cache, [row for row in self.running if row.draft.completion]
        for row in finished:
            computed = distinguished(row.draft.tokens[:-1], row.draft.request.images)
            node, known = cache.hold(computed)
            cache.free(np.append(row.path[len(row.draft.request.prompt) - 1 : known], row.path[len(computed) :]))
            cache.release(cache.extend(node, computed[known:], row.path[known : len(computed)]))
            cache.release(row.node)
            self._full = False
        self.running = [row for row in self.running if not row.draft.completion]
        return [row.draft for row in finished]


def in_chunks(prefills: Sequence[Prefill], size: int) -> Iterator[list[Prefill]]:
    """The same tokens in the same order, at most `size` at a time. Those with images are not cut, and run alone."""
    chunk: list[Prefill] = []
    room = size
    for tokens, branch, images in prefills:
        if images:
            yield from filter(None, [chunk, [Prefill(tokens, branch, images)]])
            chunk, room = [], size
            continue
        while len(tokens):
            part, tokens = tokens[:room], tokens[room:]
            chunk.append(Prefill(part, Branch(branch.path[: len(branch.path) - len(tokens)], len(part))))
            room -= len(part)
            if not room:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk


class Level(NamedTuple):
    """Runs of keys, each read once for all its rows. A row reads at most one run of a level."""

    rows: Ints  # [runs, most rows], filled up with -1
    slots: Ints  # [runs, most keys]
    starts: Ints  # [runs], the position of the first key
    lengths: Ints  # [runs]


def plan_reads(paths: Sequence[Ints]) -> list[Level]:
    """Cut the rows' paths into runs. The first level has each row's own run, in order, and the others shared ones."""
    own: list[tuple[list[int], int, Ints]] = []
    shared = defaultdict(list)
    pending = [(list(range(len(paths))), 0, 0)]
    while pending:
        rows, start, level = pending.pop()
        path = paths[rows[0]]
        if len(rows) == 1:
            own.append((rows, start, path[start:]))
            continue
        end = start + min(shared_length(path[start:], paths[row][start:]) for row in rows[1:])
        forks = defaultdict(list)
        for row in rows:
            forks[paths[row][end]].append(row)
        if (len(forks) - 1) * (end - start) >= _SMALLEST_SAVING and level < MAX_SHARED_LEVELS:
            shared[level].append((rows, start, path[start:end]))
            start, level = end, level + 1
        pending += [(fork, start, level) for fork in forks.values()]
    return [_level(runs) for runs in (sorted(own, key=lambda run: run[0]), *shared.values())]


def _level(runs: Sequence[tuple[list[int], int, Ints]]) -> Level:
    rows, starts, slots = zip(*runs, strict=True)
    lengths = np.array([len(each) for each in slots])
    return Level(_stacked(rows, -1), _stacked(slots, SCRATCH_SLOT), np.array(starts), lengths)


def _stacked(lists: Sequence[Sequence[int]], filler: int) -> Ints:
    table = np.full((len(lists), max(map(len, lists))), filler)
    for row, values in zip(table, lists, strict=True):
        row[: len(values)] = values
    return table
