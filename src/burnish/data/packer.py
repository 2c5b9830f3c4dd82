"""Cut an optimizer step into packs that fit in memory. The cut changes the cost of a step, never its result."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from burnish.data.sample import Ints
from burnish.data.tree import prefix_order, shared_length

# The share of a pack that a cut which memory does not force may repeat: at the target size, and at most.
_CHEAP_CUT, _DEAREST_CUT = 0.12, 0.25


@dataclass(frozen=True)
class Budget:
    """Tokens in a pack."""

    target: int  # more brings no speed, so packs end here unless that would repeat a long prefix
    uncheckpointed: float  # more needs activation checkpointing
    limit: int  # only a single sequence may exceed this
    max_logits: float = math.inf  # elements that may be kept for the backward pass

    def at_most(self, tokens: int) -> "Budget":
        """Where checkpointing is not left to the budget, it stays so. Memory is short, so no logits are kept."""
        uncheckpointed = math.inf if math.isinf(self.uncheckpointed) else min(self.uncheckpointed, tokens)
        return Budget(min(self.target, tokens), uncheckpointed, min(self.limit, tokens), max_logits=0)


@dataclass(frozen=True)
class Pack:
    members: list[int]  # indices of sequences
    size: int
    # Holds part of a group that an earlier pack began, so that pack needs these scores in advance.
    previewed: bool = False


class _Meter(Protocol):
    """Counts the tokens that a growing set of sequences costs."""

    size: int

    def add(self, sequence: Ints) -> None: ...

    @staticmethod
    def order(sequence: Ints) -> bytes: ...


class TreeMeter:
    def __init__(self) -> None:
        self.size = 0
        self._sorted: list[tuple[bytes, Ints]] = []

    def add(self, sequence: Ints) -> None:
        key = prefix_order(sequence)
        at = bisect.bisect(self._sorted, key, key=lambda entry: entry[0])
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        self.size += len(sequence) - max((shared_length(sequence, other) for _, other in neighbours), default=0)
        self._sorted.insert(at, (key, sequence))

    @staticmethod
    def order(sequence: Ints) -> bytes:
        return prefix_order(sequence)


class PaddedMeter:
    def __init__(self) -> None:
        self.size = self._rows = self._width = 0

    def add(self, sequence: Ints) -> None:
        self._rows, self._width = self._rows + 1, max(self._width, len(sequence))
        self.size = self._rows * self._width

    @staticmethod
    def order(sequence: Ints) -> bytes:
        return len(sequence).to_bytes(8, "big")


@dataclass(frozen=True)
class Packer:
    budget: Budget
    meter: type[_Meter] = TreeMeter
    alone_above: float = math.inf  # a longer sequence shares its pack with no other

    def plan(self, sequences: Sequence[Ints], groups: Iterable[Sequence[int]]) -> list[Pack]:
        """Put each non-empty sequence in one pack. The members of a group stay together where they fit."""
        live = [members for group in groups if (members := [index for index in group if len(sequences[index])])]
        live.sort(key=lambda group: min(self.meter.order(sequences[index]) for index in group))
        total = self._measure(sequences, (index for group in live for index in group)).size
        # Packs of even size need less memory than full ones and a remainder.
        target = total / max(1, math.ceil(total / self.budget.target))

        limits = {min(self.budget.uncheckpointed, self.budget.limit)}
        if total > self.budget.uncheckpointed:
            limits.add(self.budget.limit)
        return min((self._fill(sequences, live, total, target, limit) for limit in sorted(limits)), key=self._cost)

    def _cost(self, packs: list[Pack]) -> int:
        """In forward passes of one token; a backward pass counts two."""
        return sum(pack.size * (3 + pack.previewed + (pack.size > self.budget.uncheckpointed)) for pack in packs)

    def _measure(self, sequences: Sequence[Ints], members: Iterable[int], meter: _Meter | None = None) -> _Meter:
        meter = meter or self.meter()
        for index in members:
            meter.add(sequences[index])
        return meter

    def _fill(
        self, sequences: Sequence[Ints], groups: list[list[int]], left: int, target: float, limit: float
    ) -> list[Pack]:
        """`left` is the size of all the groups together."""

        def alone(members: list[int]) -> bool:
            return any(len(sequences[index]) > self.alone_above for index in members)

        packs: list[Pack] = []
        meter = self.meter()
        for group in groups:
            fits = not alone(group) and self._measure(sequences, group).size <= limit
            units = [group] if fits else [[i] for i in sorted(group, key=lambda i: self.meter.order(sequences[i]))]
            began_in = None
            for unit in units:
                fresh = self._measure(sequences, unit)
                before = meter.size
                after = self._measure(sequences, unit, meter).size
                repeated = before + fresh.size - after
                affordable = min(_CHEAP_CUT * max(1, before / target) * before, _DEAREST_CUT * min(before, left))
                left -= after - before
                worth_cutting = (before + after) / 2 > target and repeated <= affordable
                if not packs or after > limit or worth_cutting or alone(unit) or alone(packs[-1].members[:1]):
                    packs.append(Pack([], 0))
                    meter = fresh
                began_in = began_in or len(packs)
                packs[-1].members.extend(unit)
                packs[-1] = Pack(packs[-1].members, meter.size, packs[-1].previewed or began_in != len(packs))
        return packs
