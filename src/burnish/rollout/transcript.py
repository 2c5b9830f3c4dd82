"""The texts that an episode's calls read and wrote, each with its exact tokens."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from burnish.data.sample import Ints
from burnish.data.tree import shared_length
from burnish.rollout.calls import Call


class _Line(NamedTuple):
    """Calls that each go on from the one before. The last holds them all."""

    text: str
    call: Call
    ends: tuple[tuple[int, int], ...]  # of each call, in characters and in tokens

    def leads_to(self, call: Call) -> bool:
        return shared_length(self.call.ids, call.prompt) == len(self.call.ids)


@dataclass(frozen=True)
class Transcript:
    _lines: tuple[_Line, ...] = ()

    @classmethod
    def of(cls, calls: Iterable[Call], decode: Callable[[list[int]], str]) -> "Transcript":
        """From tokens alone. Where decoding does not give a prompt's text back, no later prompt will match it."""
        transcript = cls()
        for call in calls:
            line = transcript._line_before(call)
            text, start = (line.text, len(line.call.ids)) if line else ("", 0)
            text += decode(call.prompt[start:].tolist()) + decode(call.completion.ids.tolist())
            transcript = transcript.plus(text, call)
        return transcript

    @property
    def last_calls(self) -> list[Call]:
        """The tokens of every other call begin one of these."""
        return [line.call for line in self._lines]

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        return sum(4 * len(line.text) + 3 * line.call.ids.nbytes + 128 * len(line.ends) for line in self._lines)

    def plus(self, text: str, call: Call) -> "Transcript":
        before = self._line_before(call)
        if before and not text.startswith(before.text):
            before = None
        line = _Line(text, call, (*(before.ends if before else ()), (len(text), len(call.ids))))
        return Transcript((*(each for each in self._lines if each is not before), line))

    def known_start(self, text: str) -> tuple[str, Ints]:
        """The longest text of a whole call that `text` begins with, and its tokens."""
        known, ids = "", np.empty(0, dtype=np.int64)
        for line in self._lines:
            for characters, tokens in reversed(line.ends):
                if characters > len(known) and text.startswith(start := line.text[:characters]):
                    known, ids = start, line.call.ids[:tokens]
        return known, ids

    def _line_before(self, call: Call) -> _Line | None:
        lines = (line for line in self._lines if line.leads_to(call))
        return max(lines, key=lambda line: len(line.call.ids), default=None)
