"""A worker that plays tasks with its own copy of the model."""

import asyncio
import math
from collections.abc import Callable, Sequence
from functools import partial
from threading import Lock
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, PartialState

from burnish.cluster.stage import OnlineStage
from burnish.cluster.weights import Source, write_weights
from burnish.data.formats import Row
from burnish.data.prompts import PromptEncoder
from burnish.data.sample import Sample
from burnish.declare import check
from burnish.experience.buffer import Record
from burnish.models import vocabulary
from burnish.models.head import Needs
from burnish.models.loading import load_classifier, load_tokenizer, transformer_of
from burnish.models.memory import choose_budget
from burnish.models.scorer import Scorer
from burnish.models.scores import Scores
from burnish.rewards.named import as_mapping
from burnish.rollout.calls import encode_calls
from burnish.rollout.model import Policy
from burnish.rollout.service import GeneratorService
from burnish.trainers import setup
from burnish.trainers.compilation import GENERATING_PASSES_PER_STEP, select_compile_options
from burnish.trainers.generating import generator_for
from burnish.trainers.online.reward_models import RewardModel
from burnish.workflows.auxiliary import AuxiliaryOptions
from burnish.workflows.catalogue import Catalogue
from burnish.workflows.runner import Played, Runner
from burnish.workflows.task import LATER


class Job(NamedTuple):
    """A task, to be played once for each seed."""

    name: str
    row: Row
    seeds: Sequence[int]
    is_evaluation: bool = False


def catalogue_of(stage: OnlineStage, load_reward_model: Callable[[str], Any] = lambda _: lambda **__: []) -> Catalogue:
    """By default no reward model is loaded, which is enough to check rows."""
    options = SimpleNamespace(**vars(stage.exploring), **vars(stage.rewards))
    models = {name: load_reward_model(name) for name in [stage.rewards.reward_model_name_or_path] if name}
    return Catalogue(options, stage.trainer_options["reward_weights"], models)


class Explorer:
    def __init__(self, stage: OnlineStage) -> None:
        # A config would otherwise reset accelerate's state, which a trainer in this process may be using.
        PartialState(cpu=stage.use_cpu or not torch.accelerator.is_available())
        self.config = args = stage.single_config(accelerator_config={"use_configured_state": True})
        exploring = stage.exploring
        loaded = setup.get_model(stage.model, args, stage.quantization_config, stage.peft_config)
        tokenizer, transformer = setup.get_processing_class(None, stage.model, loaded, args), transformer_of(loaded)
        vocabulary.stop_at_end_of_turn(transformer, tokenizer)
        self._model = setup.with_adapter(loaded, stage.peft_config, args)

        sampling = args.sampling(vocabulary.stop_ids(transformer, tokenizer))
        accelerator = Accelerator(mixed_precision=args.mixed_precision, cpu=args.use_cpu)
        compile_options = select_compile_options(args, self._model, None, GENERATING_PASSES_PER_STEP)
        generator = generator_for(
            self._model,
            tokenizer,
            accelerator,
            args,
            sampling,
            exploring.max_concurrent_episodes,
            None,
            compile_options,
        )
        encoder = PromptEncoder.from_options(args, tokenizer, **setup.input_limits(transformer))
        self.policy = Policy(
            GeneratorService(generator), encoder, sampling, args.max_tokens(args.max_completion_length)
        )
        auxiliary = {
            name: AuxiliaryOptions.read(name, entry).load(args.device)
            for name, entry in as_mapping(exploring.auxiliary_models).items()
        }
        self._runner = Runner(self.policy, catalogue_of(stage, self._reward_model), auxiliary, exploring.task_retries)
        self._needs_logps, self._latest_load = exploring.staleness != 0, -1

    def _reward_model(self, name: str) -> RewardModel:
        args, lock = self.config, Lock()
        model: Any = load_classifier(name, **setup.companion_kwargs(args)).eval().requires_grad_(False)
        scorer = Scorer(model, choose_budget([model], model.device), exact=model.device.type == "cpu")

        def score(samples: list[Sample]) -> Scores:
            with lock:  # groups are rated on threads of their own
                return scorer.score(
                    samples, scorer.plan(samples, [[at] for at in range(len(samples))], Needs()), Needs()
                )

        tokenizer = load_tokenizer(name, trust_remote_code=args.trust_remote_code)
        return RewardModel(model.config, tokenizer, score, args.chat_template_kwargs)

    async def play(self, job: Job) -> list[Record]:
        return [self._record(each) for each in await self._runner.play(job.row, job.name, job.seeds, job.is_evaluation)]

    def _record(self, played: Played) -> Record:
        calls = [turn.call for turn in played.turns]
        check(
            not self._needs_logps or all(call.completion.logps is not None for call in calls),
            "Under these sampling options vLLM cannot tell the log-probs that correct for stale weights. "
            "Sample at temperature 1 or without filters, or set `max_staleness` to 0.",
        )
        metrics = {name: value for name, value in played.metrics.items() if math.isfinite(value)}
        info: dict[str, Any] = {"error": played.error} if played.error else {"metrics": metrics}
        if played.reward is LATER:
            info["prompt"], info["completion"] = played.exchange()
        version = min((call.version for call in calls), default=self.policy.service.version)
        return Record(played.id, encode_calls(calls), version, None if played.reward is LATER else played.reward, info)

    async def load(self, source: Source, number: int) -> int:
        """Of loads that overlap, the one with the highest `number` stands. Returns the version that is in use."""
        buckets = await asyncio.to_thread(source.fetch, self.config.device)
        if number > self._latest_load:
            self._latest_load = number
            await self.policy.service.update(partial(write_weights, self._model, buckets), source.version)
        return self.policy.service.version

    async def close(self) -> None:
        await asyncio.gather(self._runner.close(), self.policy.service.close())
