"""What the online trainers share: prompts in, episodes with rewards out, and a reference to stay near."""

import json
import math
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from datasets import Dataset, IterableDataset
from torch import Tensor, nn
from torch.utils.data import DataLoader

from burnish.data.chat import tokenizer_of
from burnish.data.formats import Row, column_names
from burnish.data.prepare import check_rows
from burnish.data.prompts import Prompt, PromptEncoder, PromptStream, too_few_rows
from burnish.data.rows import DataError, decoded_row, reward_columns
from burnish.data.sample import Sample
from burnish.declare import check
from burnish.models import vocabulary
from burnish.models.head import Needs, is_classifier
from burnish.models.loading import load_classifier, load_tokenizer, transformer_of
from burnish.models.patching import evaluating
from burnish.models.scores import Scores
from burnish.rewards.combine import Rewards
from burnish.rollout.episode import Episode
from burnish.rollout.player import Player
from burnish.trainers import checkpoints, overrides, setup
from burnish.trainers.base import BaseTrainer, Batch
from burnish.trainers.compilation import GENERATING_PASSES_PER_STEP
from burnish.trainers.fingerprints import hash_dataset
from burnish.trainers.generating import generator_for
from burnish.trainers.metrics import BatchValue
from burnish.trainers.online.collector import Collector
from burnish.trainers.online.completions import CompletionLog
from burnish.trainers.online.config import OnlineConfig
from burnish.trainers.online.reward_models import RewardModel
from burnish.trainers.online.seeds import EVALUATION, SHUFFLING, TRAINING
from burnish.trainers.online.tally import EpisodeSummary, Tally

_STATE_NAME = "online_state.json"
_EVALUATED_TOGETHER = 128  # episodes on a rank; the generator is slow on the few of one evaluation batch


class OnlineTrainer(BaseTrainer):
    """`Trainer`'s micro-batches are empty tickets here. They set the pace, and the prompts come from a stream."""

    batch_columns = ()
    unused_methods = (*BaseTrainer.unused_methods, *overrides.PADDED_BATCH_METHODS, *overrides.SAMPLER_METHODS)
    passes_per_step = GENERATING_PASSES_PER_STEP
    saved_attributes: ClassVar[tuple[str, ...]] = ()  # numbers that a checkpoint keeps
    encoder_class: ClassVar[type[PromptEncoder]] = PromptEncoder
    needs_reward: ClassVar[bool] = True

    args: OnlineConfig
    train_dataset: Any

    # What a method defines

    @property
    @abstractmethod
    def prompts_per_batch(self) -> int: ...

    @property
    @abstractmethod
    def tickets_per_batch(self) -> int:
        """For how many of `Trainer`'s micro-batches a batch of prompts lasts."""

    @property
    def eval_group_size(self) -> int:
        return 1

    @abstractmethod
    def evaluate_episodes(self, episodes: Sequence[Episode]) -> None:
        """Log the metrics of one evaluation batch."""

    # Construction

    def load_policy(
        self, model: setup.ModelSource, processing_class: Any, peft_config: Any, quantization: Any, datasets: Any = ()
    ) -> None:
        """It is set up for images if one of the `datasets` has any."""
        loaded = setup.get_model(model, self.args, quantization, peft_config)
        self.load_processing_class(processing_class, model, loaded, datasets)
        vocabulary.set_special_tokens(tokenizer_of(self.processing_class), pad_token=self.args.pad_token)
        vocabulary.stop_at_end_of_turn(self._transformer, self.processing_class)
        self.policy_model = setup.with_adapter(loaded, peft_config, self.args)

    def make_player(self, max_tokens: int | None, stop_ids: tuple[int, ...] | None = None, **tools: Any) -> Player:
        args = self.args
        encoder = self.encoder_class.from_options(args, self.processing_class, **setup.input_limits(self._transformer))
        if stop_ids is None:
            stop_ids = vocabulary.stop_ids(self._transformer, tokenizer_of(self.processing_class))
        sampling = args.sampling(stop_ids)
        if encoder.image_reader and encoder.image_token_id is not None:  # it would ask for an image that is not there
            sampling = replace(sampling, banned_ids=(*sampling.banned_ids, encoder.image_token_id))
        return Player(encoder, sampling, args.max_tokens(max_tokens), **tools)

    def __init__(
        self,
        model: nn.Module,
        player: Player,
        reward_funcs: Any,
        reward_processing_classes: Any = None,
        rollout_func: Callable[..., Mapping[str, Any]] | None = None,
        *,
        train_dataset: Any,
        eval_dataset: Any,
        **trainer_arguments: Any,
    ) -> None:
        """Call `load_policy` first."""
        args, self._player = self.args, player
        train_dataset = self.prepare_eval_dataset(train_dataset, "train_dataset")
        if isinstance(train_dataset, Dataset) and len(train_dataset) < self.prompts_per_batch:
            raise DataError(too_few_rows(self.prompts_per_batch))
        super().__init__(
            model,
            args,
            train_dataset=train_dataset,
            eval_dataset=self.map_eval_datasets(self.prepare_eval_dataset, eval_dataset),
            processing_class=self.processing_class,
            **trainer_arguments,
        )
        self.needs = replace(self.needs, temperature=player.sampling.scoring_temperature)
        self.dataset_hash = hash_dataset(train_dataset)
        self._stream: PromptStream | None = None
        self._batches_taken = 0
        self._evaluated: list[EpisodeSummary] = []
        self._episode_count = 1  # of the batch whose metrics are being logged, in evaluation
        self.set_up_exploring(reward_funcs, reward_processing_classes, rollout_func)
        self._completions = CompletionLog(self.tally.names)
        self.add_callback(self._completions)

    def set_up_exploring(self, reward_funcs: Any, reward_processing_classes: Any, rollout_func: Any) -> None:
        args, player, accelerator = self.args, self._player, self.accelerator
        rewards = self._rewards(reward_funcs, reward_processing_classes)
        if rollout_func is None:  # it may return more columns
            environments = ["environments"] if player.toolbox and player.toolbox.has_environments else []
            rewards.check_arguments([*reward_columns([next(iter(self.train_dataset))]), *environments])
        requests = max(_EVALUATED_TOGETHER, self.tickets_per_batch * args.per_device_train_batch_size)
        tokenizer = tokenizer_of(self.processing_class)
        self.generator = generator_for(
            self.policy_model,
            tokenizer,
            accelerator,
            args,
            player.sampling,
            requests,
            self.pictured,
            self.compile_options,
        )
        player.limit_length(self.generator.max_length)
        own_rollouts = rollout_func and (lambda prompts: rollout_func(prompts, self))
        self._collector = Collector(self.generator, player, rewards, accelerator, own_rollouts)
        self.tally = Tally(rewards.names, rewards.weights, any(each.tools for each in player.encoders.values()))

    def _rewards(self, given: Any, processing_classes: Any) -> Rewards:
        functions = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
        if not isinstance(processing_classes, list | tuple):
            processing_classes = [None] * len(functions) if processing_classes is None else [processing_classes]
        weights = self.args.reward_weights or [1.0] * len(functions)
        for name, values in (("reward_processing_classes", processing_classes), ("reward_weights", weights)):
            check(len(values) == len(functions), f"`{name}` must have one entry for each of {len(functions)} rewards.")
        functions = [
            self.reward_model_from(each, tokenizer) if isinstance(each, setup.MODEL_TYPES) else each
            for each, tokenizer in zip(functions, processing_classes, strict=True)
        ]
        own = self.own_rewards()
        check(
            bool(functions + own) or not self.needs_reward,
            "There is no reward. Pass `reward_funcs`, or an environment that has `get_reward`.",
        )
        return Rewards(functions + own, [*weights, *[1.0] * len(own)])

    def own_rewards(self) -> list[Any]:
        """Those besides `reward_funcs`, each of weight 1."""
        return self._player.toolbox.reward_funcs if self._player.toolbox else []

    def reward_model_from(self, source: Any, tokenizer: Any, kind: type[RewardModel] = RewardModel) -> RewardModel:
        options: dict[str, Any] = setup.companion_kwargs(self.args) | {"narrowing": setup.select_narrowing(self.args)}
        model = source if isinstance(source, nn.Module) else load_classifier(setup.name_of(source), **options)
        transformer = transformer_of(model)
        check(is_classifier(transformer), f"A reward model must be a classifier, not {type(transformer).__name__}.")
        tokenizer = tokenizer or load_tokenizer(setup.name_of(source), trust_remote_code=self.args.trust_remote_code)
        wrapped = self.prepare_frozen(model)

        def score(samples: list[Sample]) -> Scores:
            with self.accelerator.autocast():
                return self.score(samples, self.scorer(wrapped, model), Needs())

        assert not isinstance(self.args.chat_template_kwargs, str)
        return kind(transformer.config, tokenizer, score, self.args.chat_template_kwargs)

    # Prompts

    def prepare_eval_dataset(self, dataset: Any, name: str) -> Any:
        """Only checks it. Prompts are encoded as they are played, since an environment may add to them."""
        toolbox = self._player.toolbox
        if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
            dataset = dataset.with_format(None)
        if toolbox and toolbox.has_environments:
            check_rows(dataset, name, each_row=toolbox.kind_of)
        else:
            check_rows(dataset, name, encoder=self._player.encoders[None])
        if self.args.remove_unused_columns:
            read = [
                *self._player.encoders[next(iter(self._player.encoders))].reads(column_names(dataset)),
                "environment",
            ]
            dataset = dataset.select_columns([column for column in column_names(dataset) if column in read])
        return dataset

    def get_train_dataloader(self) -> Any:
        if isinstance(self.train_dataset, IterableDataset):
            tickets = self.args.max_steps * self.args.gradient_accumulation_steps
        else:
            tickets = len(self.train_dataset) // self.prompts_per_batch * self.tickets_per_batch
        return DataLoader(range(tickets), collate_fn=lambda _: {})  # type: ignore[arg-type]

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader.dataset, range):
            return len(dataloader.dataset) // self.tickets_per_batch * self.prompts_per_batch
        return super().num_examples(dataloader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Every rank gets the same rows, several evaluation batches at a time."""
        dataset = self._prepared(eval_dataset, "eval_dataset")
        dataset = (
            self.eval_dataset[dataset]
            if isinstance(dataset, str)
            else self.eval_dataset
            if dataset is None
            else dataset
        )
        check(dataset is not None, "There is no `eval_dataset` to evaluate on.")
        size, numbers = self._eval_prompts * math.ceil(_EVALUATED_TOGETHER / self.args.eval_batch_size), count()

        def numbered(rows: list[Row]) -> Batch:
            return {"rows": [decoded_row(row, dataset.features) for row in rows], "number": next(numbers)}

        return DataLoader(dataset, size, collate_fn=numbered)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self.get_eval_dataloader(test_dataset)

    @property
    def _eval_prompts(self) -> int:
        return max(1, self.args.eval_batch_size * self.args.world_size // self.eval_group_size)

    # Episodes

    @property
    def mode(self) -> str:
        return "train" if self.model.training else "eval"

    def next_episodes(self, group_size: int) -> list[Episode]:
        return self.play(self.next_rows(), group_size)

    def next_rows(self) -> list[Row]:
        if self._stream is None:
            order = self.args.order_seed
            self._stream = PromptStream(self.train_dataset, self.prompts_per_batch, order, self._batches_taken)
        self._batches_taken += 1
        return self._stream.take()

    def play(self, rows: Sequence[Row], group_size: int) -> list[Episode]:
        """To train on. The rows are from the latest batch."""
        episodes = self._collect(rows, group_size, (self.args.seed, TRAINING, self._batches_taken))
        self.count_episodes(episodes)
        return episodes

    def count_episodes(self, episodes: Sequence[Episode]) -> None:
        self._log.tokens += sum(len(episode.prompt_ids) + episode.length for episode in episodes)
        self.state.num_input_tokens_seen = self._log.tokens
        self.note_metrics(self.tally.metrics(episodes))

    def _collect(self, rows: Sequence[Row], group_size: int, seed: Sequence[int]) -> list[Episode]:
        episodes, logged = self._collector.collect(rows, group_size, seed, self.state)
        self._episode_count = len(episodes)
        self.note_metrics(logged)
        return episodes

    def shuffled(self, count: int, repeat: int = 0) -> list[int]:
        """An order in which to train on the latest batch. It is the same on all ranks."""
        return (
            np.random.default_rng([self.args.seed, SHUFFLING, self._batches_taken, repeat]).permutation(count).tolist()
        )

    def generate(self, prompts: Sequence[Prompt]) -> list[dict[str, Any]]:
        """Sample a completion of each prompt with the current weights, as a `rollout_func` may want to."""
        tokenizer = tokenizer_of(self.processing_class)
        return [
            {
                "prompt_ids": episode.prompt_ids.tolist(),
                "completion_ids": episode.completion_ids.tolist(),
                "logprobs": episode.logps.tolist(),
                "text": tokenizer.decode(episode.completion_ids, skip_special_tokens=True),
            }
            for episode in self._collector.complete(prompts)
        ]

    def note_metrics(self, metrics: Mapping[str, float]) -> None:
        """These are the same on all ranks."""
        for name, value in metrics.items():
            if not math.isnan(value):
                self._metrics[self.mode][name].append(BatchValue(value, self._episode_count))

    def policy_scores(self, samples: list[Sample]) -> Scores:
        with evaluating(self.wrapped, self.get_module_cache(self.wrapped).modules):
            return self.score(samples, self.scorer(self.wrapped), replace(self.needs, experts_per_token=None))

    def reference_logps(self, samples: list[Sample]) -> Scores:
        reference = self._reference
        assert reference is not None
        with reference.active():
            needs = Needs(temperature=self.needs.temperature)
            wrapped = self.wrapped if reference.is_policy else reference.wrapped
            return self.score(samples, self.scorer(wrapped, reference.model), needs)

    # Steps

    def needs_whole_batch(self, batch: Batch) -> bool:
        return False

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        start = time.perf_counter()
        loss = super().training_step(model, inputs)
        if self.accelerator.sync_gradients:
            self.note_step_time(time.perf_counter() - start)
        return loss

    def note_step_time(self, seconds: float) -> None:
        self.note_metrics({"step_time": seconds})

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[None, None, None]:
        self.wrapped = model
        # The seed is the same in each evaluation, so that they differ only by the weights.
        episodes = self._collect(inputs["rows"], self.eval_group_size, (self.args.seed, EVALUATION, inputs["number"]))
        size = self._eval_prompts * self.eval_group_size
        self._evaluated += map(EpisodeSummary.from_episode, episodes)
        for start in range(0, len(episodes), size):
            batch = episodes[start : start + size]
            self._episode_count = len(batch)
            self.evaluate_episodes(batch)
        return None, None, None

    def take_evaluation_metrics(self) -> dict[str, float]:
        episodes, self._evaluated = self._evaluated, []
        self.note_metrics(self.tally.metrics(episodes) if episodes else {})
        return super().take_evaluation_metrics()

    def train(self, *arguments: Any, **options: Any) -> Any:
        with closing(self.generator) if hasattr(self, "generator") else nullcontext():
            return super().train(*arguments, **options)

    # Checkpoints

    def save_extra_state(self, checkpoint: Path) -> None:
        super().save_extra_state(checkpoint)
        if self.args.should_save:
            state = {"batches_taken": self._batches_taken} | {
                name: getattr(self, name) for name in self.saved_attributes
            }
            (checkpoint / _STATE_NAME).write_text(json.dumps(state), encoding="utf-8")

    def load_extra_state(self, checkpoint: Path | None) -> None:
        super().load_extra_state(checkpoint)
        self._stream, self._batches_taken = None, 0
        if checkpoint is None:
            return
        if (checkpoint / _STATE_NAME).exists():
            state = json.loads((checkpoint / _STATE_NAME).read_bytes())
        else:
            is_from_trl = not checkpoints.read_state(checkpoint)
            check(is_from_trl, f"Cannot resume from {checkpoint}: {_STATE_NAME} is missing.")
            step = json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]
            state = {"batches_taken": step * self.args.gradient_accumulation_steps // self.tickets_per_batch}
        self._batches_taken = 0 if self.args.ignore_data_skip else state["batches_taken"]
        for name in (state.keys() & self.saved_attributes) - self.setting_changes.keys():  # a changed option wins
            setattr(self, name, state[name])
