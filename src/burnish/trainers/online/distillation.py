"""Distillation: a student learns its teacher's distribution at each token of its own answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import transformers

from burnish.data.collators import DataCollatorForLanguageModeling
from burnish.data.formats import Row
from burnish.data.lessons import TEACHER_COLUMN, AnsweredEncoder, UnansweredEncoder
from burnish.data.prepare import check_rows
from burnish.data.rows import DataError
from burnish.data.sample import Sample, unpad
from burnish.declare import check
from burnish.models.loading import disable_dropout
from burnish.models.teaching import TaughtSample
from burnish.rollout.episode import Episode
from burnish.rollout.tools import Factory, Tool, Toolbox
from burnish.trainers import setup
from burnish.trainers.base import Batch
from burnish.trainers.online.base import OnlineTrainer
from burnish.trainers.online.collector import own_part
from burnish.trainers.online.config import OnlineConfig, refuse_batch_functions
from burnish.trainers.online.distillation_options import DistillationOptions
from burnish.trainers.online.teachers import Divergence, TaughtTrainer, Teachers


@dataclass
class DistillationConfig(DistillationOptions, OnlineConfig):
    """Options of `DistillationTrainer`."""

    _VALID_DICT_FIELDS = (*OnlineConfig._VALID_DICT_FIELDS, "teacher_model_init_kwargs")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_shares()
        check(
            self.num_generations > 0 and self.batch_size % self.num_generations == 0,
            f"`num_generations` must divide the {self.batch_size} completions of a step.",
        )
        check(self.num_generations == 1 or self.lmbda == 1, "`num_generations` needs an `lmbda` of 1.")

    @property
    def batch_size(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size


class DistillationTrainer(TaughtTrainer, OnlineTrainer):
    """Trains a model to match a teacher on completions that it samples itself.

    Takes the arguments of `trl.DistillationTrainer`. The two models must have the same tokenizer.
    """

    method = "Distillation"
    encoder_class, needs_reward = UnansweredEncoder, False

    args: DistillationConfig

    def __init__(
        self,
        model: setup.ModelSource,
        teacher_model: Teachers = None,
        args: DistillationConfig | transformers.TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[transformers.TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Tool] | None = None,
        environment_factory: Factory | Mapping[str, Factory] | None = None,
        data_collator: None = None,
        compute_metrics: None = None,
        preprocess_logits_for_metrics: None = None,
    ) -> None:
        refuse_batch_functions(data_collator, compute_metrics, preprocess_logits_for_metrics)
        self.args = args = DistillationConfig.coerce(args, setup.default_output_dir(model, self.method))
        self.name_teachers(teacher_model, model, args)
        acts = bool(tools) or environment_factory is not None
        toolbox = Toolbox(tools or (), environment_factory, args.tool_timeout) if acts else None
        self.load_policy(model, processing_class, peft_config, quantization_config, [train_dataset, eval_dataset])
        if args.disable_dropout:
            disable_dropout(self.policy_model)
        limits = setup.input_limits(self._transformer)
        self._answers = AnsweredEncoder.from_options(args, self.processing_class, **limits)
        player = self.make_player(
            args.max_completion_length, toolbox=toolbox, max_tool_turns=args.max_tool_calling_iterations
        )
        player.limit_length(args.max_length)
        super().__init__(
            self.policy_model,
            player,
            None,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self.load_teachers()

    @property
    def prompts_per_batch(self) -> int:
        return self.args.batch_size // self.args.num_generations

    @property
    def tickets_per_batch(self) -> int:
        return self.args.gradient_accumulation_steps

    def prepare_eval_dataset(self, dataset: Any, name: str) -> Any:
        if self.teacher_names:
            check_rows(dataset, name, each_row=self._teacher_of)
        if name == "train_dataset" and self.args.lmbda < 1:
            check_rows(dataset, name, encoder=self._answers)
        return super().prepare_eval_dataset(dataset, name)

    def _teacher_of(self, row: Row) -> int:
        if self.teacher_names and row.get(TEACHER_COLUMN) not in self.teacher_names:
            known = ", ".join(self.teacher_names)
            raise DataError(f"its `{TEACHER_COLUMN}` is {row.get(TEACHER_COLUMN)!r}, but must be one of: {known}")
        return self.teacher_names.index(row[TEACHER_COLUMN]) if self.teacher_names else 0

    def _taught(self, sample: Sample, row: Row) -> Sample:
        return TaughtSample(sample.input_ids, sample.labels, sample.images, self._teacher_of(row))

    def _own_samples(self, episodes: Sequence[Episode]) -> list[Sample]:
        self._completions.note(episodes)
        return [self._taught(each.sample(), each.row) for each in own_part(episodes, self.accelerator)]

    def _given_answers(self, row: Row) -> list[Sample]:
        (encoded,) = self._answers.encode_batch({name: [value] for name, value in row.items()}, [0], "A batch", None)
        return [self._taught(each, row) for each in unpad(DataCollatorForLanguageModeling(0)([encoded.columns]))]

    def objectives(self, batches: Sequence[Batch]) -> list[Divergence]:
        size, on_policy = self.args.per_device_train_batch_size, self.on_policy()
        by_kind: dict[bool, list[Row]] = {True: [], False: []}
        for index, row in enumerate(self.next_rows()):
            by_kind[on_policy[index // size % len(on_policy)]].append(row)
        sampled = self._own_samples(self.play(by_kind[True], self.args.num_generations)) if by_kind[True] else []
        sampled.sort(key=lambda sample: len(sample) - sample.predicting[0])
        given = [self._given_answers(row) for row in own_part(by_kind[False], self.accelerator)]
        return [
            Divergence([sample for row in rows[start : start + size] for sample in row], self.teacher_names, counted)
            for rows, counted in (([[each] for each in sampled], True), (given, False))
            for start in range(0, len(rows), size)
        ]

    def evaluate_episodes(self, episodes: Sequence[Episode]) -> None:
        objective = Divergence(self._own_samples(episodes), self.teacher_names)
        loss = self.evaluation_loss(self.wrapped, [objective], over_ranks=True)
        self.note_metrics({"loss": self.accelerator.reduce(loss, "mean").item()})
