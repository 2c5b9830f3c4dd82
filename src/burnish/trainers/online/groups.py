"""Trainers whose baseline for a completion is the rest of its group."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from burnish.models.loading import disable_dropout
from burnish.ops.advantages import nanstd
from burnish.rollout.episode import Episode
from burnish.rollout.player import Player
from burnish.trainers.base import Batch
from burnish.trainers.objective import Objective
from burnish.trainers.online.base import OnlineTrainer
from burnish.trainers.online.collector import own_part
from burnish.trainers.online.config import GroupConfig
from burnish.trainers.online.experience import Backlog, Experience, by_experience, samples_of, step_blocks
from burnish.trainers.online.priorities import Priorities
from burnish.trainers.resume_checks import BATCH_SETTINGS, raise_if_changed

_PRIORITIES_NAME = "priorities.safetensors"


class GroupTrainer(OnlineTrainer):
    args: GroupConfig

    def __init__(self, player: Player, reward_funcs: Any, **arguments: Any) -> None:
        if self.args.disable_dropout:
            disable_dropout(self.policy_model)
        super().__init__(self.policy_model, player, reward_funcs, **arguments)
        self._has_own_rollouts = arguments.get("rollout_func") is not None
        self._backlog, self.priorities = Backlog(), self._new_priorities()
        if self.args.beta:
            self.set_up_reference(self.policy_model, None)

    @abstractmethod
    def advantages(self, episodes: Sequence[Episode], own: Mapping[int, Experience], group_size: int) -> Tensor:
        """`[groups, members]`, with NaN for none. `own` has this rank's experiences, by their episodes' indices."""

    @abstractmethod
    def objectives_of(self, batches: Sequence[tuple[list[Experience], float]]) -> Sequence[Objective]:
        """Each micro-batch comes with its even share of its generation batch's tokens."""

    def needs_training(self, experience: Experience) -> bool:
        return bool(experience.advantage or self.needs.experts_per_token)

    @property
    def prompts_per_batch(self) -> int:
        return (self.args.generation_batch_size or 0) // self.args.num_generations

    @property
    def tickets_per_batch(self) -> int:
        return (self.args.steps_per_generation or 0) * self.args.num_iterations

    @property
    def eval_group_size(self) -> int:
        return self.args.num_generations_eval or self.args.num_generations

    def _new_priorities(self) -> Priorities | None:
        return Priorities(self.train_dataset, self.args) if self.args.priority_sampling else None

    def next_episodes(self, group_size: int) -> list[Episode]:
        """Every rank has all the rewards, so their priorities stay equal."""
        if self.priorities is None:
            return super().next_episodes(group_size)
        drawn = self.priorities.draw(self.prompts_per_batch, self._batches_taken)
        self._batches_taken += 1
        episodes = self.play(self.priorities.rows(drawn), group_size)
        for index, rewards in zip(drawn, self.tally.totals(episodes).view(-1, group_size).tolist(), strict=True):
            self.priorities.update(index, rewards)
        return episodes

    def objectives(self, batches: Sequence[Batch]) -> Sequence[Objective]:
        taken = []
        for position in range(len(batches)):
            if not self._backlog:
                self._backlog = self._next_backlog(position, len(batches) - position)
            taken.append((self._backlog.take(), self._backlog.even_tokens))
        return self.objectives_of(taken)

    def _next_backlog(self, position: int, left_in_step: int) -> Backlog:
        args, accelerator = self.args, self.accelerator
        episodes, size = self._informative_episodes(), args.per_device_train_batch_size
        # Chance decides the step of an episode. Within a step, groups stay together and micro-batches go by length.
        order = self.shuffled(len(episodes))
        blocks = step_blocks(
            args.steps_per_generation or 0, args.num_iterations, position, args.gradient_accumulation_steps
        )
        own: list[int] = []
        for start, end in pairwise(accumulate((size * args.world_size * each for each in blocks), initial=0)):
            members = own_part(sorted(order[start:end]), accelerator)
            own += sorted(
                members, key=lambda index: len(episodes[index].completion_ids) * self._is_kept(episodes[index])
            )

        experiences = self._experiences(episodes, own, args.num_generations)
        if self.tickets_per_batch > left_in_step:  # the weights will have moved on
            later = experiences[size * left_in_step :] if args.num_iterations == 1 else experiences
            self.fill_old_logps([each for each in later if self.needs_training(each)])
        batches = [experiences[start : start + size] for start in range(0, len(experiences), size)]
        return Backlog(batches, self._even_tokens(episodes, len(batches)), args.num_iterations)

    def _informative_episodes(self) -> list[Episode]:
        """With dynamic sampling, groups whose rewards are all equal only fill what is left of the batch."""
        args = self.args
        varied: list[Episode] = []
        uniform: list[Episode] = []
        for _ in range(args.dynamic_sampling_max_batches if args.dynamic_sampling else 1):
            episodes = self.next_episodes(args.num_generations)
            if not args.dynamic_sampling:
                return episodes
            spreads = nanstd(self.tally.totals(episodes).view(-1, args.num_generations), 1)
            for index, spread in enumerate(spreads):
                group = episodes[index * args.num_generations : (index + 1) * args.num_generations]
                (varied if spread > 0 else uniform).extend(group)
            if len(varied) >= len(episodes):
                break
        self.note_metrics({"dynamic_sampling/batches": (len(varied) + len(uniform)) / len(episodes)})
        return (varied + uniform)[: len(episodes)]

    def _is_kept(self, episode: Episode) -> bool:
        return not (episode.truncated and self.args.mask_truncated_completions)

    def _even_tokens(self, episodes: Sequence[Episode], batches: int) -> float:
        tokens = sum(episode.length for episode in episodes if self._is_kept(episode))
        return max(tokens, 1) / (batches * self.args.world_size)

    def experience_of(self, episode: Episode, masked: bool) -> Experience:
        foreign, exact = self.args.use_vllm or self._has_own_rollouts, self.generator.matches_training
        return Experience.of(episode, self.state.global_step, masked=masked, foreign=foreign, exact=exact)

    def _experiences(self, episodes: Sequence[Episode], own: Sequence[int], group_size: int) -> list[Experience]:
        experiences = [self.experience_of(episodes[index], not self._is_kept(episodes[index])) for index in own]
        if self._reference is not None:
            scores = self.reference_logps(samples_of(experiences))
            for experience, logps in zip(experiences, by_experience(scores.tokens.logps, experiences), strict=True):
                experience.reference_logps = logps
        by_group = self.advantages(episodes, dict(zip(own, experiences, strict=True)), group_size)
        advantages = by_group.nan_to_num(0.0).flatten().tolist()
        for index, experience in zip(own, experiences, strict=True):
            experience.advantage = advantages[index]
        self._completions.note(episodes, self.tally.totals(episodes).tolist(), advantages)
        return experiences

    def fill_old_logps(self, experiences: Sequence[Experience]) -> None:
        unknown = [each for each in experiences if np.isnan(each.old_logps).any()]
        scores = self.policy_scores(samples_of(unknown))
        for experience, logps in zip(unknown, by_experience(scores.tokens.logps, unknown), strict=True):
            experience.old_logps = logps

    def note_spreads(self, spreads: Tensor) -> None:
        self.note_metrics({"frac_reward_zero_std": (spreads <= 1e-8).double().mean().item()})

    def evaluate_episodes(self, episodes: Sequence[Episode]) -> None:
        batch = self._experiences(episodes, own_part(range(len(episodes)), self.accelerator), self.eval_group_size)
        objectives = self.objectives_of([(batch, self._even_tokens(episodes, 1))])
        loss = self.evaluation_loss(self.wrapped, objectives, over_ranks=True)
        self.note_metrics({"loss": self.accelerator.reduce(loss, "mean").item()})

    def _backlog_path(self, checkpoint: Path, rank: int) -> Path:
        return checkpoint / f"rollouts_{rank}.safetensors"

    def save_extra_state(self, checkpoint: Path) -> None:
        super().save_extra_state(checkpoint)
        path = self._backlog_path(checkpoint, self.args.process_index)
        if self._backlog and not self.args.save_only_model:
            checkpoint.mkdir(parents=True, exist_ok=True)
            self._backlog.save(path, self.args.world_size)
        if self.priorities and self.args.should_save and not self.args.save_only_model:
            self.priorities.save(checkpoint / _PRIORITIES_NAME)

    def load_extra_state(self, checkpoint: Path | None) -> None:
        super().load_extra_state(checkpoint)
        self._backlog, self.priorities = Backlog(), self._new_priorities()
        if checkpoint is None or self.args.ignore_data_skip:
            return
        if self.priorities and (checkpoint / _PRIORITIES_NAME).exists():
            self.priorities.load(checkpoint / _PRIORITIES_NAME)
        paths = (self._backlog_path(checkpoint, rank) for rank in (self.args.process_index, 0))
        if path := next((path for path in paths if path.exists()), None):
            changes = self.setting_changes
            gains_reference = "beta" in changes and not changes["beta"].recorded
            names = (*BATCH_SETTINGS, "temperature", *(["beta"] if gains_reference else []))
            advice = "Its pending rollouts depend on that. Restore the value, or drop them with `ignore_data_skip`."
            raise_if_changed(checkpoint, changes, names, advice)
            self._backlog = Backlog.load(path, self.args.world_size)
