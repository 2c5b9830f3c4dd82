"""Token sequences as a prefix tree, in which each distinct prefix stands once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from burnish.data.sample import Ints


def shared_length(first: Ints, second: Ints) -> int:
    """The length of the common prefix."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length


def prefix_order(sequence: Ints) -> bytes:
    """A sort key under which sequences with a common prefix are neighbours."""
    return sequence.astype(">i8").tobytes()


@dataclass(frozen=True)
class Branch:
    """The nodes that one sequence adds to the tree: the last `length` of its `path`, which are consecutive."""

    path: Ints
    length: int


@dataclass(frozen=True)
class PrefixTree:
    """A tree flattened depth first, so that the branches tile the nodes in order."""

    tokens: Ints
    positions: Ints
    branches: list[Branch]
    paths: list[Ints]  # for each input sequence, the nodes that spell it

    @classmethod
    def build(cls, sequences: Sequence[Ints]) -> "PrefixTree":
        nothing = np.empty(0, dtype=np.int64)
        tokens, positions, branches = [nothing], [nothing], []
        paths = [nothing] * len(sequences)
        previous, path, size = nothing, nothing, 0
        for index in sorted(range(len(sequences)), key=lambda index: prefix_order(sequences[index])):
            sequence = sequences[index]
            shared = shared_length(previous, sequence)
            added = len(sequence) - shared
            path = paths[index] = np.concatenate([path[:shared], np.arange(size, size + added)])
            if added:
                tokens.append(sequence[shared:])
                positions.append(np.arange(shared, len(sequence)))
                branches.append(Branch(path, added))
            previous, size = sequence, size + added
        return cls(np.concatenate(tokens), np.concatenate(positions), branches, paths)

    def __len__(self) -> int:
        return len(self.tokens)
