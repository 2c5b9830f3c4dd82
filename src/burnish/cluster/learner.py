"""A rank of the trainer, which does one step each time it is handed a batch."""

import asyncio
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader
from transformers import PrinterCallback, TrainerCallback, TrainerState

from burnish.cluster.hosts import Shared
from burnish.cluster.stage import OfflineStage, OnlineStage, Pace
from burnish.cluster.weights import Parcel, buckets_of
from burnish.experience.buffer import Record
from burnish.rollout.calls import decode_calls, episode_of
from burnish.rollout.episode import Episode
from burnish.signals import Interrupted, Interruption
from burnish.trainers.callbacks.stopping import SaveOnInterruption
from burnish.trainers.online.config import RLOOConfig
from burnish.trainers.online.experience import Experience
from burnish.trainers.online.groups import GroupTrainer
from burnish.trainers.online.grpo import GRPOTrainer
from burnish.trainers.online.rloo import RLOOTrainer
from burnish.trainers.online.tally import Tally

Entry = dict[str, Any]  # a line of `metrics.jsonl`


class Rank(NamedTuple):
    number: int
    ranks: int
    meeting: Path  # a new file, through which the ranks find each other

    def join(self, use_cpu: bool) -> None:
        if self.ranks > 1:
            # Ray shows each rank only its own GPU. Accelerate wants an address, but finds the group made.
            variables = {"RANK": self.number, "WORLD_SIZE": self.ranks, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
            os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_ADDR="127.0.0.1")
            backend = "nccl" if torch.cuda.is_available() and not use_cpu else "gloo"
            store = torch.distributed.FileStore(str(self.meeting), self.ranks)  # type: ignore[attr-defined]
            torch.distributed.init_process_group(backend, store=store, rank=self.number, world_size=self.ranks)


class Lesson(NamedTuple):
    """What one step learns from."""

    records: Shared  # group after group
    is_current: Sequence[bool]  # for each, whether the step's own weights sampled all of it
    metrics: Mapping[str, float]


class Report(NamedTuple):
    entries: list[Entry]  # logged since the last report
    saved: bool = False  # whether the step wrote a checkpoint


class _Stopped(BaseException):
    pass


class _Minutes(TrainerCallback):
    """Notes what is logged and saved."""

    def __init__(self) -> None:
        self._report = Report([])

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        self._report.entries.append({**logs, "step": state.global_step})

    def on_save(self, *_: Any, **__: Any) -> None:
        self._report = self._report._replace(saved=True)

    def take(self) -> Report:
        report, self._report = self._report, Report([])
        return report


class _SaveOnRequest(SaveOnInterruption):
    """For the coordinator's interruption. transformers warns about a second callback of the trainer's own class."""


class OfflineLearner:
    def __init__(self, stage: OfflineStage, rank: Rank) -> None:
        rank.join(stage.use_cpu)
        self._stage, self._minutes, self._interruption = stage, _Minutes(), Interruption()

    async def fit(self, checkpoint: Path | None) -> bool:
        """Returns whether it got to the end."""
        try:
            await asyncio.to_thread(self._stage.fit, [self._minutes, _SaveOnRequest(self._interruption)], checkpoint)
        except Interrupted:
            return False
        return True

    async def interrupt(self) -> None:
        self._interruption.number = signal.SIGTERM

    async def report(self) -> Report:
        return self._minutes.take()

    async def close(self) -> None:
        pass


class _Fed(GroupTrainer):
    """A trainer that plays nothing, and waits for each step's episodes."""

    await_lesson: Callable[[], Lesson]

    def set_up_exploring(self, *_: Any) -> None:
        self.tally = Tally([], [1.0])

    def prepare_eval_dataset(self, dataset: Any, name: str) -> Any:
        return dataset

    def get_train_dataloader(self) -> Any:
        return DataLoader(range(self.args.max_steps * self.tickets_per_batch), collate_fn=lambda _: {})  # type: ignore[arg-type]

    def next_episodes(self, group_size: int) -> list[Episode]:
        lesson = self.await_lesson()
        records: list[Record] = lesson.records.get()
        episodes = [self._episode(record) for record in records]
        self._current = {episode for episode, is_own in zip(episodes, lesson.is_current, strict=True) if is_own}
        self.count_episodes(episodes)
        self.note_metrics(lesson.metrics)
        return episodes

    def _episode(self, record: Record) -> Episode:
        episode = episode_of(decode_calls(record.data))
        episode.rewards = [math.nan if record.reward is None else record.reward]
        if self.args.log_completions:
            decode = partial(self.processing_class.decode, skip_special_tokens=True)
            episode.prompt, episode.completion = decode(episode.prompt_ids), decode(episode.completion_ids)
        return episode

    def experience_of(self, episode: Episode, masked: bool) -> Experience:
        """A stale token's importance ratio is taken against the log-prob with which it was sampled."""
        if episode not in self._current:
            return Experience.of(episode, -1, masked=masked, foreign=False, exact=True)
        exact = self.accelerator.mixed_precision == "no" and self._transformer.dtype.itemsize >= 4
        return Experience.of(episode, self.state.global_step, masked=masked, foreign=self.args.use_vllm, exact=exact)

    def note_step_time(self, seconds: float) -> None:
        pass  # it would include the wait


class _Clock(TrainerCallback):
    """Logs how long a step took from getting its batch, and what share that is of the time since the step before."""

    def __init__(self, note: Callable[[Mapping[str, float]], None]) -> None:
        self._note, self.began, self._ended = note, math.nan, math.nan

    def on_step_end(self, *_: Any, **__: Any) -> None:
        now = time.perf_counter()
        self._note({"step_time": now - self.began, "trainer_busy": (now - self.began) / (now - self._ended)})
        self._ended = now


class _FedGRPO(_Fed, GRPOTrainer):
    pass


class _FedRLOO(_Fed, RLOOTrainer):
    pass


class Learner:
    """Training runs on a thread, which carries out other orders while it waits for a batch.

    Every rank must get the same orders in the same sequence.
    """

    def __init__(self, stage: OnlineStage, pace: Pace, rank: Rank) -> None:
        rank.join(stage.use_cpu)
        saving = {"save_strategy": "steps", "save_steps": pace.save_steps} if pace.save_steps else {}
        left_to_others = {
            "eval_strategy": "no",
            "eval_on_start": False,
            "dynamic_sampling": False,
            "priority_sampling": False,
            "disable_tqdm": True,
        }
        config = stage.config(max_steps=pace.steps, resume_from_checkpoint=None, **saving, **left_to_others)
        self._minutes = _Minutes()
        self._trainer = (_FedRLOO if isinstance(config, RLOOConfig) else _FedGRPO)(
            *(stage.model, None, config),
            callbacks=[self._minutes],
            peft_config=stage.peft_config,
            quantization_config=stage.quantization_config,
        )
        self._trainer.remove_callback(PrinterCallback)
        self._trainer.await_lesson = self._await_lesson
        self._bucket_bytes = stage.exploring.weight_bucket_mb * 2**20
        self._orders: SimpleQueue[tuple[Lesson | Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._unanswered: Future[Any] = Future()
        self._clock = _Clock(self._trainer.note_metrics)
        self._trainer.add_callback(self._clock)
        self._thread: threading.Thread | None = None

    async def begin(self, checkpoint: Path | None) -> int:
        """Returns the number of steps that are done already."""
        self._unanswered.set_running_or_notify_cancel()
        self._thread = threading.Thread(target=self._train, args=(checkpoint,), name="burnish-trainer", daemon=True)
        answer = asyncio.wrap_future(self._unanswered)
        self._thread.start()
        await answer
        return self._trainer.state.global_step

    async def step(self, lesson: Lesson) -> Report:
        return await self._order(lesson)

    async def send(self, parcel: Parcel) -> Parcel | None:
        """None if it did not get through, and on all ranks but the first."""
        return await self._order(partial(self._send, parcel))

    async def log(self, metrics: Mapping[str, float]) -> Report:
        def log() -> Report:
            self._trainer.log(dict(metrics))
            return self._minutes.take()

        return await self._order(log)

    async def checkpoint(self) -> None:
        await self._order(lambda: self._trainer._save_checkpoint(self._trainer.wrapped, None))

    async def save(self) -> None:
        def save() -> None:
            self._trainer.save_model()
            self._trainer.save_state()

        await self._order(save)

    async def close(self) -> None:
        def stop() -> None:
            raise _Stopped

        self._orders.put((stop, Future()))
        if self._thread:
            await asyncio.to_thread(self._thread.join)

    def _order(self, order: Lesson | Callable[[], Any]) -> asyncio.Future[Any]:
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()
        self._orders.put((order, answer))
        return asyncio.wrap_future(answer)

    def _send(self, parcel: Parcel) -> Parcel | None:
        buckets = buckets_of(self._trainer.model, self._bucket_bytes)
        try:
            return parcel.send(buckets, self._trainer.args.device) if self._trainer.is_world_process_zero() else None
        except ConnectionError:
            return None
        finally:
            for _ in buckets:  # the other ranks gather all of them
                pass

    def _train(self, checkpoint: Path | None) -> None:
        try:
            self._trainer.train(checkpoint)
            self._await_lesson()
        except _Stopped:
            pass
        except Exception as error:
            self._unanswered.set_exception(error)

    def _await_lesson(self) -> Lesson:
        """Being called again is the sign that the last step, with its logging and saving, is done."""
        result: Any = self._minutes.take()
        while True:
            self._unanswered.set_result(result)
            order, self._unanswered = self._orders.get()
            if isinstance(order, Lesson):
                self._clock.began = time.perf_counter()
                return order
            result = order()
