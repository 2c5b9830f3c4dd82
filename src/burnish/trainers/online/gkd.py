"""Generalised knowledge distillation: fine-tuning towards a teacher, on a mix of given and sampled answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import transformers
from torch import nn

from burnish.data.chat import tokenizer_of
from burnish.data.lessons import AnsweredEncoder
from burnish.data.sample import Sample, unpad
from burnish.declare import check
from burnish.generation.protocol import Generator, Request, Sampling
from burnish.models import vocabulary
from burnish.models.scores import Scores
from burnish.rollout.episode import Episode
from burnish.trainers import overrides, setup
from burnish.trainers.base import Batch
from burnish.trainers.config import SFTConfig
from burnish.trainers.generating import built_in_generator
from burnish.trainers.online.distillation_options import GKDOptions
from burnish.trainers.online.teachers import Divergence, TaughtTrainer
from burnish.trainers.sft import SFTTrainer


@dataclass
class GKDConfig(GKDOptions, SFTConfig):
    """Options of `GKDTrainer`."""

    _VALID_DICT_FIELDS = (*SFTConfig._VALID_DICT_FIELDS, "teacher_model_init_kwargs")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_shares()
        check(self.max_new_tokens > 0 and self.temperature >= 0, "`max_new_tokens` and `temperature` must be positive.")
        for name in ("packing", "eval_packing", "label_smoothing_factor", "neftune_noise_alpha"):
            check(not getattr(self, name), f"`{name}` does not apply to distillation.")
        check(self.loss_type == "nll", "`loss_type` does not apply to distillation. `beta` picks the divergence.")
        check(self.completion_only_loss is not False, "Distillation needs prompts, so leave `completion_only_loss` on.")


class GKDTrainer(TaughtTrainer, SFTTrainer):
    """Trains a model to match a teacher on each row's answer, or on one that either of them samples.

    Takes the arguments of TRL's `GKDTrainer`. The two models must have the same tokenizer.
    """

    method = "GKD"
    config_class, encoder_class = GKDConfig, AnsweredEncoder
    unused_methods = (*SFTTrainer.unused_methods, *overrides.PADDED_BATCH_METHODS)

    args: GKDConfig

    def __init__(
        self,
        model: setup.ModelSource,
        teacher_model: setup.ModelSource | None = None,
        args: GKDConfig | transformers.TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[transformers.TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: Callable[..., Any] | None = None,
        peft_config: Any = None,
        formatting_func: None = None,
        quantization_config: Any = None,
    ) -> None:
        args = GKDConfig.coerce(args, setup.default_output_dir(model, self.method))
        self.name_teachers(teacher_model, model, args)
        check(not self.teacher_names, "GKD has one teacher. For several, use `DistillationTrainer`.")
        check(formatting_func is None, "`formatting_func` gives one text, in which distillation finds no prompt.")
        super().__init__(
            *(model, args, data_collator, train_dataset, eval_dataset, processing_class),
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            peft_config=peft_config,
            quantization_config=quantization_config,
        )
        # By whether a micro-batch is on policy.
        self._generators = {True: self._generator(self.model)} if args.lmbda else {}
        self.load_teachers()
        limits = setup.input_limits(self._transformer)
        self._context_length = limits["context_length"]
        self._sampling = Sampling(
            args.temperature,
            stop_ids=vocabulary.stop_ids(self._transformer, tokenizer_of(self.processing_class)),
            banned_ids=(limits["image_token_id"],) if self.pictured else (),
        )

    def _generator(self, model: nn.Module) -> Generator:
        return built_in_generator(
            model,
            tokenizer_of(self.processing_class),
            self.accelerator,
            pictured=self.pictured,
            compile_options=self.compile_options,
        )

    def prepare_teacher(self, teacher: Any) -> None:
        if self.args.seq_kd:
            self._generators[False] = self._generator(teacher)
        super().prepare_teacher(teacher)

    def needs_whole_batch(self, batch: Batch) -> bool:
        reason = self.whole_batch_reason(batch)
        check(reason is None, f"Distillation never has a whole batch's logits, but {reason}.")
        return False

    def score_whole_batch(self, model: nn.Module, batch: Batch) -> tuple[Scores, Any]:
        """For `compute_metrics`."""
        outputs = super().score_whole_batch(model, batch)[1]
        return self.score(unpad(batch), self.scorer(model), self.needs), outputs

    def objectives(self, batches: Sequence[Batch]) -> list[Divergence]:  # type: ignore[override]
        samples = [[each for each in unpad(batch) if len(each.predicting)] for batch in batches]
        if self.model.training:
            on_policy = self.on_policy()[: len(batches)]
            for kind, generator in self._generators.items():
                if chosen := [index for index, each in enumerate(on_policy) if each == kind]:
                    answered = iter(self._answer(generator, [each for index in chosen for each in samples[index]]))
                    for index in chosen:
                        samples[index] = list(islice(answered, len(samples[index])))
        return list(map(Divergence, samples))

    def _answer(self, generator: Generator, samples: Sequence[Sample]) -> list[Sample]:
        """The same prompts, with new answers."""
        args = self.args
        random = np.random.default_rng([args.seed, self.state.global_step, args.process_index])
        episodes = [Episode("", each.input_ids[: each.predicting[0] + 1], each.images) for each in samples]
        requests = [
            Request(
                episode.prompt_ids,
                int(min(args.max_new_tokens, (self._context_length or np.inf) - len(episode.prompt_ids))),
                self._sampling,
                int(random.integers(2**63)),
                images=episode.images,
            )
            for episode in episodes
        ]
        with generator.session():
            for episode, completion in zip(episodes, generator.generate(requests), strict=True):
                episode.add_completion(completion)
        return [episode.sample() for episode in episodes]
