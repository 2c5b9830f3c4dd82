"""Call reward functions as TRL does, and check what they return."""

import inspect
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


class ModelReward(ABC):
    """It may be sharded, so it runs on every rank, even on one that has no completion."""

    __name__: str

    @abstractmethod
    def rate(self, prompts: Sequence[Any], completions: Sequence[Any], token_ids: Sequence[Any]) -> list[float]:
        """`token_ids` has the policy's tokens of each prompt and completion."""


RewardFunc = Callable[..., Any] | ModelReward


class RewardError(ValueError):
    """A reward function returned something that cannot be trained on."""


def name_of(function: Any) -> str:
    while hasattr(function, "func"):  # a partial
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


class Rewards:
    """Reward functions with their names and weights."""

    def __init__(self, functions: Sequence[RewardFunc], weights: Sequence[float]) -> None:
        self.functions, self.weights = list(functions), list(weights)
        self.names: list[str] = []
        seen: Counter[str] = Counter()
        for function in functions:
            if not (callable(function) or isinstance(function, ModelReward)):
                raise TypeError(f"A reward must be a function, a model or a model's name, not {function!r:.80}.")
            seen[name := name_of(function)] += 1
            self.names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")

    def check_arguments(self, columns: Iterable[str]) -> None:
        """Fail now if a function could not be called on rows with these columns."""
        offered = dict.fromkeys([*columns, *_ALWAYS_GIVEN])
        for name, function in zip(self.names, self.functions, strict=True):
            try:
                if callable(function):
                    inspect.signature(function).bind(**offered)
            except TypeError as error:
                raise RewardError(
                    f"The reward function `{name}` cannot be called: {error}. It must take `**kwargs`, "
                    f"and can ask for: {', '.join(offered)}."
                ) from None

    def __call__(
        self,
        arguments: Mapping[str, Any],
        token_ids: Sequence[Any],
        start: Callable[[Coroutine[Any, Any, Any]], Future[Any]],
    ) -> NDArray[np.float64]:
        """`[completions, functions]`, with NaN for None. `start` runs the async functions, side by side."""
        results: list[Any] = []
        try:
            for function in self.functions:
                if isinstance(function, ModelReward):
                    result = function.rate(arguments["prompts"], arguments["completions"], token_ids)
                else:
                    result = function(**arguments) if token_ids else []
                results.append(start(_awaited(result)) if inspect.isawaitable(result) else result)
            values = [each.result() if isinstance(each, Future) else each for each in results]
        finally:
            for each in results:
                if isinstance(each, Future):
                    each.cancel()
        columns = [_checked(name, each, arguments) for name, each in zip(self.names, values, strict=True)]
        return np.array(columns, dtype=np.float64).reshape(len(columns), len(token_ids)).T


async def _awaited(awaitable: Any) -> Any:
    return await awaitable


def _checked(name: str, values: Any, arguments: Mapping[str, Any]) -> list[float]:
    count = len(arguments["completions"])
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple):
        raise RewardError(f"The reward function `{name}` must return a list, but returned {values!r:.80}.")
    if len(values) != count:
        raise RewardError(f"The reward function `{name}` returned {len(values)} rewards for {count} completions.")
    numbers = [each.item() if getattr(each, "shape", None) in ((), (1,)) else each for each in values]
    for index, number in enumerate(numbers):
        if number is not None and not (isinstance(number, Real) and math.isfinite(number)):
            raise RewardError(
                f"The reward function `{name}` returned {number!r:.80} for the completion "
                f"{arguments['completions'][index]!r:.200}. Return a finite number, or None where it does not apply."
            )
    return [math.nan if number is None else float(number) for number in numbers]
