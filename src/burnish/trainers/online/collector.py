"""From rows to episodes with rewards. The ranks share the work, and each ends with all the episodes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
from accelerate import Accelerator
from accelerate.utils import gather_object

from burnish.background import in_background
from burnish.data.formats import Row
from burnish.data.prompts import Prompt
from burnish.data.rows import reward_columns
from burnish.declare import check
from burnish.generation.protocol import Generator
from burnish.rewards.combine import Rewards
from burnish.rollout.driver import drive
from burnish.rollout.episode import Episode
from burnish.rollout.player import Player
from burnish.trainers.online.seeds import episode_seeds

T = TypeVar("T")

RolloutFunc = Callable[[list[Prompt]], Mapping[str, Any]]
_TOKEN_FIELDS = ("prompt_ids", "completion_ids", "logprobs", "env_mask")


def own_part(items: Sequence[T], accelerator: Accelerator) -> list[T]:
    """This rank's share, in one piece so that groups stay together where they can."""
    rank, ranks = accelerator.process_index, accelerator.num_processes
    return list(items[len(items) * rank // ranks : len(items) * (rank + 1) // ranks])


class Collector:
    def __init__(
        self,
        generator: Generator,
        player: Player,
        rewards: Rewards,
        accelerator: Accelerator,
        rollout_func: RolloutFunc | None = None,
    ) -> None:
        self.generator, self.player, self.rewards = generator, player, rewards
        self._accelerator, self._rollout_func = accelerator, rollout_func
        self._random = np.random.default_rng(0)
        self._in_session = False

    def collect(
        self, rows: Sequence[Row], group_size: int, seed: Sequence[int], trainer_state: Any
    ) -> tuple[list[Episode], dict[str, float]]:
        """`group_size` episodes for each row, and the metrics that reward functions logged."""
        repeated = [row for row in rows for _ in range(group_size)]
        seeds = episode_seeds(seed, len(repeated))
        rows, seeds = own_part(repeated, self._accelerator), own_part(seeds, self._accelerator)
        self._random = np.random.default_rng([*seed, self._accelerator.process_index])
        episodes, extras = self._in_a_session(lambda: self._play(rows, seeds) if rows else ([], {}))

        logged = self._reward(episodes, reward_columns(rows) | extras | {"trainer_state": trainer_state})
        parts = gather_object([(episodes, logged)])
        metrics = {
            name: [value for _, each in parts for value in each.get(name, ())] for _, own in parts for name in own
        }
        episodes = [episode for part, _ in parts for episode in part]
        for episode, row in zip(episodes, repeated, strict=True):
            episode.row = row
        return episodes, {name: fmean(each) for name, each in metrics.items()}

    def complete(self, prompts: Sequence[Prompt]) -> list[Episode]:
        """One turn after each prompt, with no tool called and no reward."""

        def generate() -> list[Episode]:
            kind = next(iter(self.player.encoders))
            episodes = [Episode(*self.player.encode({"prompt": prompt}, kind)) for prompt in prompts]
            requests = [self.player.request(episode, int(self._random.integers(2**63))) for episode in episodes]
            for episode, completion in zip(episodes, self.generator.generate(requests), strict=True):
                episode.add_completion(completion)
            return episodes

        return generate() if self._in_session else self._in_a_session(generate)

    def _in_a_session(self, work: Callable[[], T]) -> T:
        with self.generator.session():
            self._in_session = True
            try:
                return work()
            finally:
                self._in_session = False

    def _play(self, rows: Sequence[Row], seeds: Sequence[int]) -> tuple[list[Episode], dict[str, Any]]:
        if self._rollout_func is not None:
            prompts, _, images = map(list, zip(*map(self.player.encode, rows), strict=True))
            check(not any(images), "A `rollout_func` gets no images. Leave it out.")
            return self._read_rollouts(prompts, self._rollout_func(prompts))
        played = drive(self.generator, lambda model: self.player.play_all(model, rows, seeds))
        episodes, environments = map(list, zip(*played, strict=True))
        return episodes, {} if environments[0] is None else {"environments": environments}

    def _read_rollouts(self, prompts: list[Prompt], output: Mapping[str, Any]) -> tuple[list[Episode], dict[str, Any]]:
        for name in _TOKEN_FIELDS[:3]:
            check(name in output, f"`rollout_func` must return `{name}`.")
        fields = [[None] * len(prompts) if output.get(name) is None else output[name] for name in _TOKEN_FIELDS]
        for name, values in zip(_TOKEN_FIELDS, fields, strict=True):
            message = f"`rollout_func` got {len(prompts)} prompts, but returned {len(values)} `{name}`."
            check(len(values) == len(prompts), message)

        episodes = []
        for prompt, prompt_ids, ids, logps, mask in zip(prompts, *fields, strict=True):
            for name, values in (("logprobs", logps), ("env_mask", mask)):
                check(values is None or len(values) == len(ids), f"`rollout_func` must give `{name}` for each token.")
            check(len(prompt_ids) > 0 and len(ids) > 0, "`rollout_func` returned an empty prompt or completion.")
            episode = Episode(prompt, np.array(prompt_ids, dtype=np.int64))
            episode.add_tokens(ids, sampled=True)
            episode.sampled = episode.sampled if mask is None else np.array(mask, dtype=bool)
            episode.logps = np.array([None] * len(ids) if logps is None else logps, dtype=np.float32)[episode.sampled]
            episode.entropies = np.full_like(episode.logps, np.nan)
            episode.truncated = ids[-1] not in self.player.sampling.stop_ids
            episode.completion = self.player.read(prompt, episode.prompt_ids, episode.completion_ids)
            episodes.append(episode)
        extras = {name: values for name, values in output.items() if name not in _TOKEN_FIELDS}
        return episodes, {
            name: each if isinstance(each, list) else [each] * len(prompts) for name, each in extras.items()
        }

    def _reward(self, episodes: Sequence[Episode], arguments: Mapping[str, Any]) -> dict[str, list[float]]:
        logged: defaultdict[str, list[float]] = defaultdict(list)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            check(len(values) == len(episodes), f"`log_extra` needs a value of `{column}` for each completion.")
            for episode, value in zip(episodes, values, strict=True):
                episode.notes[column] = value

        arguments = {
            **arguments,
            "prompts": [episode.prompt for episode in episodes],
            "completions": [episode.completion for episode in episodes],
            "completion_ids": [episode.completion_ids.tolist() for episode in episodes],
            "log_extra": log_extra,
            "log_metric": lambda name, value: logged[name].append(float(value)),
        }
        table = self.rewards(arguments, [episode.ids for episode in episodes], in_background)
        for episode, rewards in zip(episodes, table.tolist(), strict=True):
            episode.rewards = rewards
        return dict(logged)
