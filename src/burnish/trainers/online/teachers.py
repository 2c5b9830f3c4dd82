"""What the trainers that have a teacher share."""

import json
import random
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.data.chat import tokenizer_of
from burnish.data.sample import Sample
from burnish.declare import check, check_choice
from burnish.models.loading import has_tokenizer, hub_options, load_model, load_tokenizer, transformer_of
from burnish.models.scorer import Scorer
from burnish.models.scores import Scores
from burnish.models.teaching import TaughtScorer, teacher_of
from burnish.trainers import setup
from burnish.trainers.base import BaseTrainer
from burnish.trainers.objective import Metrics, Objective

Teachers = setup.ModelSource | Mapping[str, setup.ModelSource] | None


class Divergence(Objective):
    """The mean divergence of the scored tokens. `names` are the teachers', if there is a choice."""

    def __init__(self, samples: list[Sample], names: Sequence[str] = (), counted: bool = False) -> None:
        self.samples, self._names, self._counted = samples, names, counted
        self.groups = [[index] for index in range(len(samples))]
        self.counts = {"tokens": sum(len(sample.predicting) for sample in samples)}

    @property
    def tokens(self) -> int:
        return 0 if self._counted else super().tokens

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        return scores.values[:, 0].sum() / totals["tokens"]

    def metrics(self, scores: Scores) -> Metrics:
        divergences, entropies = scores.values.unbind(1)
        metrics: Metrics = {"entropy": (entropies.sum(), len(entropies))}
        teachers = np.repeat(list(map(teacher_of, self.samples)), np.diff(scores.offsets))
        for number, name in enumerate(self._names):
            own = torch.from_numpy(teachers == number).to(divergences.device)
            metrics[f"teacher/{name}/jsd"] = (divergences[own].sum(), own.sum())
            metrics[f"teacher/{name}/token_frac"] = (own.sum(), len(own))
        return metrics


class TaughtTrainer(BaseTrainer):
    args: Any

    def name_teachers(self, given: Any, student: setup.ModelSource, args: Any) -> None:
        given = args.teacher_model_name_or_path if given is None else given
        given = json.loads(given) if isinstance(given, str) and given.startswith("{") else given
        check(
            given not in (None, {}), "There is no teacher. Pass `teacher_model`, or set `teacher_model_name_or_path`."
        )
        options = args.teacher_model_init_kwargs or {}
        self.teacher_names = list(given) if isinstance(given, Mapping) else []
        for name in options if self.teacher_names else ():
            check_choice("teacher_model_init_kwargs", name, self.teacher_names)
        named = [(given[name], options.get(name, {})) for name in self.teacher_names]
        self._teacher_sources = named or [(given, options)]
        for source, own in self._teacher_sources:
            if isinstance(source, nn.Module):
                check(source is not student, "`teacher_model` cannot be the model in training. Pass a copy.")
                check(not own, "`teacher_model_init_kwargs` applies on loading. Pass the teacher by name.")

    def load_teachers(self) -> None:
        """Call `name_teachers` before the trainer is built, and this after it."""
        self.teacher_models: list[Any] = []
        self._wrapped_teachers: dict[nn.Module, nn.Module] = {}
        for entry in self._teacher_sources:
            first = self._teacher_sources.index(entry)
            is_new = first == len(self.teacher_models)
            self.teacher_models.append(self._load_teacher(*entry) if is_new else self.teacher_models[first])
        self._draws, self._steps_drawn = random.Random(self.args.seed), 0

    def _load_teacher(self, source: Any, options: Mapping[str, Any]) -> Any:
        if not isinstance(source, nn.Module):
            name, placement = setup.name_of(source), setup.placement_kwargs(self.args)
            options = {"revision": self.args.teacher_model_revision, **placement, **options}
            if has_tokenizer(name, **hub_options(options)):
                ids = load_tokenizer(name, **hub_options(options)).get_vocab()
                agree = all(
                    ids.get(token, at) == at for token, at in tokenizer_of(self.processing_class).get_vocab().items()
                )
                check(agree, f"The teacher {name} numbers its tokens differently. Choose one with the same tokenizer.")
            source = load_model(name, narrowing=setup.select_narrowing(self.args), **options)
        theirs, ours = (each.config.get_text_config().vocab_size for each in (source, self._transformer))
        check(theirs == ours, f"The teacher's vocabulary has {theirs:,} tokens, but the student's has {ours:,}.")
        sees = self.pictured is None or setup.input_limits(source)["image_token_id"] is not None
        check(sees, "The dataset has images, but the teacher takes none.")
        self.prepare_teacher(source)
        return source

    def prepare_teacher(self, teacher: Any) -> None:
        self._wrapped_teachers[teacher] = self.prepare_frozen(teacher)

    @property
    def teacher_model(self) -> Any:
        return self.teacher_models[0]

    def build_scorer(self, wrapped: nn.Module, model: nn.Module | None, **options: Any) -> Scorer:
        if model is not None:
            return Scorer(transformer_of(model), wrapped=wrapped, **options)
        teachers = [self.scorer(self._wrapped_teachers[each], each) for each in self.teacher_models]
        return TaughtScorer(
            self._transformer,
            wrapped=wrapped,
            teachers=teachers,
            beta=self.args.beta,
            autocast=self.accelerator.autocast,
            **options,
        )

    def on_policy(self) -> list[bool]:
        """Which of this step's micro-batches the student answers. It depends only on the seed and the step."""
        step, size = self.state.global_step, self.args.gradient_accumulation_steps
        if step < self._steps_drawn:
            self._draws, self._steps_drawn = random.Random(self.args.seed), 0
        skipped, self._steps_drawn = (step - self._steps_drawn) * size, step + 1
        return [draw < self.args.lmbda for draw in islice(iter(self._draws.random, None), skipped, skipped + size)]
