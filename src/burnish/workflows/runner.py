"""Play a task's group of episodes, so that one which fails or hangs harms only itself."""

import asyncio
import logging
import math
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import TrainerState

from burnish.background import in_background, within
from burnish.data.formats import Row
from burnish.data.prompts import Prompt
from burnish.data.rows import reward_columns
from burnish.declare import check
from burnish.ops.advantages import weighted_total
from burnish.rewards.combine import Rewards
from burnish.rollout.model import Model, Policy, Turn
from burnish.rollout.service import GeneratorFailed
from burnish.rollout.worker import Worker
from burnish.terminal import printable
from burnish.workflows.catalogue import Catalogue, Recipe
from burnish.workflows.task import LATER, Auxiliary, Task

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # seconds before a retry
_CLOSING_SECONDS = 30.0


@dataclass(eq=False)
class Played:
    """An episode. One that failed has an `error`, and no turns."""

    id: str
    turns: Sequence[Turn] = ()
    reward: Any = math.nan  # a number, `LATER`, or None until the reward functions have rated it
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    def exchange(self) -> tuple[Prompt, Prompt]:
        """The first prompt, and all that followed it in the last call."""
        first, last = self.turns[0].prompt, self.turns[-1]
        continues = type(last.prompt) is type(first) and last.prompt[: len(first)] == first
        return (first, last.prompt[len(first) :] + last.reply) if continues else (last.prompt, last.reply)  # type: ignore[operator]


class Runner:
    def __init__(self, policy: Policy, catalogue: Catalogue, auxiliary: Mapping[str, Auxiliary], retries: int) -> None:
        self._policy, self._catalogue, self._auxiliary, self._retries = policy, catalogue, auxiliary, retries
        self._idle: defaultdict[Recipe, list[Any]] = defaultdict(list)
        self._reported: set[str] = set()

    async def play(self, row: Row, name: str, seeds: Sequence[int], is_evaluation: bool = False) -> list[Played]:
        """An episode for each seed."""
        recipe, timeout = self._catalogue.recipe_of(row), self._catalogue.timeout_of(row)

        async def episode(seed: int) -> Played:
            async def attempt() -> Played:
                task = Task(
                    self._insert_system_message(row), f"{name}-{secrets.token_hex(6)}", seeds[0] % 2**31, is_evaluation
                )
                return await self._attempt(recipe, task, seed, timeout)

            played = await self._retried(attempt, f"The workflow `{recipe.name}`")
            return Played(f"{name}-{secrets.token_hex(6)}", error=played) if isinstance(played, str) else played

        episodes = await asyncio.gather(*map(episode, seeds))
        if unrated := [each for each in episodes if each.reward is None]:
            rate = partial(self._rate, self._catalogue.rewards_of(row), row, unrated)
            rated = await self._retried(lambda: _within(timeout, Worker().run(rate)), "A reward function")
            for index, each in enumerate(unrated):
                if isinstance(rated, str):
                    each.turns, each.reward, each.error = (), math.nan, rated
                else:
                    each.reward, each.metrics = rated[index][0], each.metrics | rated[index][1]
        return episodes

    def _insert_system_message(self, row: Row) -> Row:
        if "system" not in row or not row.get("prompt"):
            return row
        encoder = self._policy.encoder
        columns = encoder.clean({"prompt": row["prompt"], "system": row["system"]}, None)
        return row | {"prompt": encoder.standardise(columns)["prompt"]}

    async def close(self) -> None:
        await asyncio.gather(*(_let_go(each) for instances in self._idle.values() for each in instances))
        self._idle.clear()

    async def _retried(self, attempt: Callable[[], Awaitable[T]], what: str) -> T | str:
        """The result, or what went wrong the last time."""
        for number in range(self._retries + 1):
            await asyncio.sleep(min(_FIRST_PAUSE * (2**number - 1), _LONGEST_PAUSE))
            try:
                return await attempt()
            except GeneratorFailed:
                raise
            except Exception as error:
                message = printable(f"{what} failed: {error!r:.500}")
                if (kind := what + type(error).__name__) not in self._reported:
                    self._reported.add(kind)
                    logger.warning("%s Such failures are only counted from now on.", message, exc_info=error)
        return message

    async def _attempt(self, recipe: Recipe, task: Task, seed: int, timeout: float) -> Played:
        instance = self._idle[recipe].pop() if self._idle[recipe] else recipe.instance()
        model = Model(self._policy, seed, row=task.row)
        try:
            outcome = await _within(timeout, instance.run(model, task, self._auxiliary))
        except BaseException:
            await _let_go(instance)
            raise
        self._idle[recipe].append(instance)

        metrics = dict(outcome) if isinstance(outcome, Mapping) else {"reward": outcome}
        reward = metrics.pop("reward", None)
        is_number = isinstance(reward, Real | np.bool_) and not math.isinf(reward)
        check(
            is_number or reward is None or reward is LATER, f"Its reward must be a finite number, not {reward!r:.80}."
        )
        check(bool(model.turns), "It never called the model.")
        check(
            reward is not None or bool(self._catalogue.rewards_of(task.row).functions),
            "It returned no reward, and there are no `reward_funcs` to give one.",
        )
        numbers = {str(name): float(value) for name, value in metrics.items()}
        return Played(task.id, list(model.turns), float(reward) if is_number else reward, numbers)

    def _rate(self, rewards: Rewards, row: Row, episodes: Sequence[Played]) -> list[tuple[float, dict[str, float]]]:
        """Each one's total and metrics. The functions get the group at once, as in `GRPOTrainer`."""
        logged: dict[str, float] = {}
        prompts, completions = map(list, zip(*(each.exchange() for each in episodes), strict=True))
        arguments = reward_columns([row] * len(episodes)) | {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [
                [token for turn in each.turns for token in turn.call.completion.ids.tolist()] for each in episodes
            ],
            "trainer_state": TrainerState(global_step=self._policy.service.version),
            "log_extra": lambda column, values: None,
            "log_metric": lambda name, value: logged.update({name: float(value)}),
        }
        table = torch.from_numpy(rewards(arguments, [each.turns[-1].call.ids for each in episodes], in_background))
        totals = weighted_total(table, table.new_tensor(rewards.weights)).tolist()
        names = [f"rewards/{name}/mean" for name in rewards.names]
        return [
            (total, dict(zip(names, own, strict=True)) | logged)
            for total, own in zip(totals, table.tolist(), strict=True)
        ]


async def _within(seconds: float, work: Awaitable[T]) -> T:
    async def contained() -> T:
        try:
            return await work
        except SystemExit as error:  # it would end the event loop
            raise RuntimeError(f"It exited with status {error.code}.") from error

    late = TimeoutError(f"It took more than {seconds:g} seconds. See `task_timeout`.")
    return await within(seconds, contained(), late=late, trusts=False)


async def _let_go(instance: Any) -> None:
    if hasattr(instance, "close"):
        try:
            await _within(_CLOSING_SECONDS, Worker().run(instance.close))
        except Exception as error:
            logger.warning("A workflow could not be closed: %s", printable(repr(error)))
