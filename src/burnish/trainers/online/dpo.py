"""Online DPO: the pairs are the model's own completions, ranked as they are sampled."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from burnish.background import in_background
from burnish.data.sample import Sample
from burnish.declare import check
from burnish.models.loading import disable_dropout
from burnish.models.scores import Scores
from burnish.ops.preference import PAIR_LOSSES, Pairs, Side
from burnish.rewards.combine import ModelReward, RewardError
from burnish.rewards.inputs import answer_of
from burnish.rollout.episode import Episode
from burnish.trainers import setup
from burnish.trainers.base import Batch
from burnish.trainers.objective import Metrics, Objective
from burnish.trainers.online.base import OnlineTrainer
from burnish.trainers.online.collector import own_part
from burnish.trainers.online.config import OnlineDPOConfig, refuse_batch_functions

_REWARDS_BY_VERDICT: dict[Any, tuple[float | None, ...]] = {0: (1, 0), 1: (0, 1), -1: (None, None), None: (None, None)}


class RankedPairs(Objective):
    """The samples are pair after pair, the better first. A pair that is not `ranked` adds no loss, but counts."""

    tokens = 0  # they were counted when they were sampled

    def __init__(self, samples: list[Sample], reference_logps: Tensor, ranked: Tensor, beta: float, loss: str) -> None:
        self._reference_logps, self._ranked = reference_logps, ranked.to(reference_logps.device)
        self._beta, self._loss = beta, PAIR_LOSSES[loss]
        self.samples = samples
        self.groups = [(index, index + 1) for index in range(0, len(samples), 2)]
        self.counts = {"pairs": len(self.groups)}

    def _pairs(self, scores: Scores) -> Pairs:
        logps = scores.padded().logps.sum(1)
        columns = (logps, self._reference_logps, torch.ones_like(logps))  # unlike DPO's, this ipo is not per token
        chosen, rejected = (Side(*(column[side::2] for column in columns)) for side in (0, 1))
        return Pairs(chosen, rejected, self._beta)

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        return (self._loss.compute(self._pairs(scores)) * self._ranked).sum() / totals["pairs"]

    def metrics(self, scores: Scores) -> Metrics:
        pairs, logps = self._pairs(scores), scores.padded().logps.sum(1)
        (chosen, rejected), divergences = pairs.rewards, logps - self._reference_logps
        by_pair = {
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/accuracies": chosen > rejected,
            "rewards/margins": chosen - rejected,
            "logps/chosen": pairs.chosen.logps,
            "logps/rejected": pairs.rejected.logps,
        }
        values = {name: each[self._ranked] for name, each in by_pair.items()} | {
            "objective/kl": divergences,
            "objective/non_score_reward": -self._beta * divergences,
            "objective/entropy": -logps,
        }
        return {name: (each.sum(), len(each)) for name, each in values.items()}


class JudgedPairs(ModelReward):
    """A reward of 1 for the completion that a judge prefers, and 0 for the other. Ranks may each hold half a pair."""

    __name__ = "judge"

    def __init__(self, judge: Any, accelerator: Accelerator) -> None:
        self._judge, self._accelerator = getattr(judge, "judge", judge), accelerator
        if not callable(self._judge):
            raise TypeError(f"`judge` must be a function, or have a method `judge`. It is {judge!r:.80}.")

    def rate(self, prompts: Sequence[Any], completions: Sequence[Any], token_ids: Sequence[Any]) -> list[Any]:
        said = gather_object(list(zip(prompts, map(answer_of, completions), strict=True)))
        pairs = own_part(list(zip(said[::2], said[1::2], strict=True)), self._accelerator)
        verdicts = self._verdicts([a[0] for a, _ in pairs], [[a[1], b[1]] for a, b in pairs]) if pairs else []
        rewards = [reward for verdict in gather_object(verdicts) for reward in _REWARDS_BY_VERDICT[verdict]]
        return own_part(rewards, self._accelerator)

    def _verdicts(self, prompts: list[Any], completions: list[list[str]]) -> list[Any]:
        verdicts = self._judge(prompts, completions)
        verdicts = in_background(verdicts).result() if inspect.iscoroutine(verdicts) else verdicts
        verdicts = verdicts.tolist() if hasattr(verdicts, "tolist") else verdicts
        is_complete = isinstance(verdicts, list | tuple) and len(verdicts) == len(prompts)
        if not (is_complete and all(each in list(_REWARDS_BY_VERDICT) for each in verdicts)):
            raise RewardError(
                f"The judge returned {verdicts!r:.200} for {len(prompts)} pairs. "
                "For each, it must return the index of the better completion (0 or 1), or None."
            )
        return list(verdicts)


class OnlineDPOTrainer(OnlineTrainer):
    """Samples two completions of each prompt, and trains the model to prefer the better one.

    Takes the arguments of TRL 1.5's `OnlineDPOTrainer`. A reward is a function, a sequence classifier or the name of
    one. `judge(prompts, completions)` gets two texts for each prompt, and returns the index of the better, or None.
    """

    method = "Online-DPO"

    args: OnlineDPOConfig

    def __init__(
        self,
        model: setup.ModelSource,
        ref_model: setup.ModelSource | None = None,
        reward_funcs: Any = None,
        args: OnlineDPOConfig | transformers.TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        peft_config: Any = None,
        compute_metrics: Callable[..., Any] | None = None,
        callbacks: list[transformers.TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: Callable[..., Any] | None = None,
        judge: Any = None,
        quantization_config: Any = None,
    ) -> None:
        refuse_batch_functions(data_collator, compute_metrics, preprocess_logits_for_metrics)
        check(judge is not None or reward_funcs not in (None, []), "Online DPO needs `reward_funcs` or a `judge`.")
        self.args = args = OnlineDPOConfig.coerce(args, setup.default_output_dir(model, self.method))
        self.judge, given_reference = judge, setup.get_reference(ref_model, model, args)
        self.load_policy(model, processing_class, peft_config, quantization_config, [train_dataset, eval_dataset])
        if args.disable_dropout:
            disable_dropout(self.policy_model)
        super().__init__(
            self.policy_model,
            self.make_player(args.max_new_tokens),
            reward_funcs,
            reward_processing_classes,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self.needs = replace(self.needs, statistics=False, temperature=1.0)  # the temperature is only for sampling
        self.set_up_reference(self.policy_model, given_reference)

    def own_rewards(self) -> list[Any]:
        return [] if self.judge is None else [JudgedPairs(self.judge, self.accelerator)]

    @property
    def prompts_per_batch(self) -> int:
        return self.args.per_device_train_batch_size * self.args.world_size * self.tickets_per_batch

    @property
    def tickets_per_batch(self) -> int:
        return self.args.gradient_accumulation_steps

    @property
    def eval_group_size(self) -> int:
        return 2

    @property
    def beta(self) -> float:
        betas = self.args.betas
        return betas[min(int(self.state.epoch or 0), len(betas) - 1)]

    def objectives(self, batches: Sequence[Batch]) -> list[RankedPairs]:
        return [self._ranked(self.next_episodes(2))]

    def evaluate_episodes(self, episodes: Sequence[Episode]) -> None:
        loss = self.evaluation_loss(self.wrapped, [self._ranked(episodes)], over_ranks=True)
        self.note_metrics({"loss": self.accelerator.reduce(loss, "mean").item()})

    def _ranked(self, episodes: Sequence[Episode]) -> RankedPairs:
        """Of all ranks' episodes, this rank's pairs. In a tie, the first is taken for the better."""
        args, stops = self.args, self._player.sampling.stop_ids
        ended = torch.tensor([episode.completion_ids[-1] in stops for episode in episodes])
        scores = (self.tally.totals(episodes) - (args.missing_eos_penalty or 0) * ~ended).view(-1, 2)
        leads = scores - scores.flip(1)
        self._completions.note(episodes, scores.flatten().tolist(), leads.flatten().tolist())
        pairs = [
            episodes[2 * number : 2 * number + 2][:: -1 if lead < 0 else 1]
            for number, lead in enumerate(leads[:, 0].tolist())
        ]
        self.note_metrics(
            {
                "objective/scores": scores.nanmean().item(),
                "objective/scores_margin": leads.abs().nanmean().item(),
                "val/contain_eos_token": ended.double().mean().item(),
                "beta": self.beta,
            }
        )
        if args.max_length:
            self.note_metrics({"prompts/cut_ratio": sum(self._excess(pair) > 0 for pair in pairs) / len(pairs)})
        own = own_part(range(len(pairs)), self.accelerator)
        samples = [_without_start(each.sample(), self._excess(pairs[at])) for at in own for each in pairs[at]]
        reference_logps = self.reference_logps(samples).padded().logps.sum(1)
        return RankedPairs(samples, reference_logps, ~leads[own, 0].isnan(), self.beta, args.loss_type)

    def _excess(self, pair: Sequence[Episode]) -> int:
        """How much of their prompt `max_length` cuts. Both lose the same, or they would answer different questions."""
        longest = max(len(episode.ids) for episode in pair)
        return max(longest - (self.args.max_length or longest), 0)

    def record(self, objectives: Sequence[Objective], scores: Sequence[Scores]) -> None:
        super().record(objectives, scores)
        logged = self._metrics[self.mode]
        if logged["objective/scores"]:
            reward = logged["objective/scores"][-1] + logged["objective/non_score_reward"][-1]
            self.note_metrics({"objective/rlhf_reward": reward})


def _without_start(sample: Sample, tokens: int) -> Sample:
    check(
        not (tokens and sample.images), "`max_length` cannot cut a prompt that has images. Raise it, or leave it out."
    )
    return replace(sample, input_ids=sample.input_ids[tokens:], labels=sample.labels[tokens:]) if tokens else sample
