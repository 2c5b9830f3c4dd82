"""Rewards for a right mathematical answer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from burnish.declare import check
from burnish.extras import require
from burnish.rewards.grader import Grader, Verdict
from burnish.rewards.inputs import Completion, answer_of, with_reasoning

Solution = str | float | None
LogExtra = Callable[[str, list[Any]], None]

_grader = Grader()


def _verdict(answer: str | None, solution: Solution) -> Verdict:
    if solution is None:
        return Verdict(None, "[unparseable]", "[skipped]")
    if answer is None:
        return Verdict(0.0, "[incomplete reasoning]", "[incomplete reasoning]")
    # math-verify would read 1e-07 as 1.
    return _grader(f"{Decimal(str(solution)):f}" if isinstance(solution, float) else str(solution), answer)


def _grade(
    answers: Sequence[str | None], solutions: Sequence[Solution], log_extra: LogExtra | None
) -> list[float | None]:
    verdicts = [_verdict(*pair) for pair in zip(answers, solutions, strict=True)]
    if log_extra:
        log_extra("solution", list(solutions))
        log_extra("gold_parsed", [verdict.gold_parsed for verdict in verdicts])
        log_extra("answer_parsed", [verdict.answer_parsed for verdict in verdicts])
    return [verdict.reward for verdict in verdicts]


def accuracy_reward(
    completions: Sequence[Completion], solution: Sequence[Solution], log_extra: LogExtra | None = None, **kwargs: Any
) -> list[float | None]:
    """1 if the answer equals the solution mathematically, else 0. None if the solution cannot be parsed."""
    require("math_verify", extra="math", feature="`accuracy_reward`")
    return _grade([answer_of(completion) for completion in completions], solution, log_extra)


def reasoning_accuracy_reward(
    completions: Sequence[Completion],
    solution: Sequence[Solution],
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: LogExtra | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """`accuracy_reward` of what follows the reasoning, and 0 if the reasoning never ends."""
    require("math_verify", extra="math", feature="`reasoning_accuracy_reward`")
    delimiters = ["</think>"] if reasoning_delimiters is None else reasoning_delimiters
    answers = [
        next((text.rpartition(delimiter)[2] for delimiter in delimiters if delimiter in text), None)
        for text in map(with_reasoning, completions)
    ]
    return _grade(answers, solution, log_extra)


@dataclass
class _CosineScaledReward:
    __name__ = "cosine_scaled_reward"
    max_len: int
    # The reward at no length and at `max_len`.
    wrong: tuple[float, float]
    correct: tuple[float, float]

    def __call__(
        self,
        completions: Sequence[Completion],
        solution: Sequence[Solution],
        completion_ids: Sequence[Sequence[int]],
        **kwargs: Any,
    ) -> list[float | None]:
        graded = zip(accuracy_reward(completions, solution), completion_ids, strict=True)
        return [None if accuracy is None else self._scaled(accuracy, len(ids)) for accuracy, ids in graded]

    def _scaled(self, accuracy: float, length: int) -> float:
        short, long = self.correct if accuracy else self.wrong
        return long + (short - long) * (1 + math.cos(math.pi * min(length / self.max_len, 1))) / 2


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> _CosineScaledReward:
    """Accuracy scaled by length: a right answer earns more if short, and a wrong one loses less if long."""
    require("math_verify", extra="math", feature="`get_cosine_scaled_reward`")
    check(max_len > 0, f"`max_len` is {max_len}, but must be positive.")
    return _CosineScaledReward(max_len, (min_value_wrong, max_value_wrong), (max_value_correct, min_value_correct))
