"""Rewards for the form of a completion, whatever it says."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from burnish.declare import check
from burnish.rewards.inputs import Completion, with_reasoning


def think_format_reward(completions: Sequence[Completion], **kwargs: Any) -> list[float]:
    """1 if the answer starts with its only `<think>` block and closes it, else 0."""
    texts = map(with_reasoning, completions)
    return [float(text.rfind("<think>") == 0 and "</think>" in text) for text in texts]


@dataclass
class _RepetitionPenalty:
    __name__ = "repetition_penalty_reward"
    ngram_size: int
    max_penalty: float

    def __call__(self, completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
        return [self._penalty(ids) for ids in completion_ids]

    def _penalty(self, ids: Sequence[int]) -> float:
        ngrams = [tuple(ids[at : at + self.ngram_size]) for at in range(len(ids) - self.ngram_size + 1)]
        distinct = len(set(ngrams))
        return self.max_penalty * (1 - distinct / len(ngrams)) if distinct < len(ngrams) else 0.0


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> _RepetitionPenalty:
    """`max_penalty` times the share of token n-grams that repeat an earlier one."""
    check(ngram_size >= 1, f"`ngram_size` is {ngram_size}, but must be at least 1.")
    check(max_penalty <= 0, f"`max_penalty` is {max_penalty}, but must not be positive.")
    return _RepetitionPenalty(ngram_size, max_penalty)


@dataclass
class _SoftOverlongPunishment:
    __name__ = "soft_overlong_punishment_reward"
    max_completion_len: int
    soft_punish_cache: int

    def __call__(self, completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
        free = self.max_completion_len - self.soft_punish_cache
        return [max(-1.0, min(0, free - len(ids)) / max(self.soft_punish_cache, 1)) for ids in completion_ids]


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> _SoftOverlongPunishment:
    """0 for a short completion, falling to -1 over the last `soft_punish_cache` tokens of `max_completion_len`."""
    check(soft_punish_cache >= 0, f"`soft_punish_cache` is {soft_punish_cache}, but must not be negative.")
    return _SoftOverlongPunishment(max_completion_len, soft_punish_cache)
