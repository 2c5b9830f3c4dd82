"""Start a run, or resume it so that it equals the unbroken run apart from the changes that were requested."""

import base64
import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import broadcast_object_list
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from burnish import disk
from burnish.declare import check
from burnish.models.loading import copy_weights
from burnish.runs.settings import find_changes
from burnish.trainers import checkpoints, fingerprints, resume_checks
from burnish.trainers.callbacks.saved import SavedCallback
from burnish.trainers.optimizer_settings import preserve_optimizer_settings
from burnish.trainers.saving import SavingTrainer

SOURCES_NAME = "_sources.json"  # `push_to_hub` skips it, as it may hold private paths


class EpochStart(NamedTuple):
    epoch: int
    step: int  # the number of steps before it
    random_state: str | None = None  # of torch's CPU generator, in base64; some samplers draw the order from it


class ResumableTrainer(SavingTrainer):
    """Records a run's inputs and data position in its checkpoints, and checks and restores them on resume."""

    state: Any
    dataset_name: Any = None  # what the command line calls the training data
    dataset_hash: str | None = None  # of `train_dataset` as it was passed

    def __init__(self, **trainer_arguments: Any) -> None:
        super().__init__(**trainer_arguments)
        self.setting_changes: resume_checks.Changes = {}  # since the checkpoint that is being resumed
        self._resuming_from: Path | None = None
        self._epoch_start = EpochStart(0, 0)
        self._run_record: dict[str, Any] = {}

    def save_extra_state(self, checkpoint: Path) -> None:
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, SavedCallback) and not self.args.save_only_model:
                callback.save(checkpoint, writes=self.args.should_save)

    def load_extra_state(self, checkpoint: Path | None) -> None:
        """Undo `save_extra_state` as a run begins. A new run has no `checkpoint`."""
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, SavedCallback) and checkpoint:
                callback.load(checkpoint)

    def get_checkpoint_state(self) -> dict[str, Any]:
        state = {
            "run": self._run_record,
            "position": self._epoch_start._asdict(),
            "classes": self._get_optimizer_classes(),
        }
        return super().get_checkpoint_state() | state

    def _get_optimizer_classes(self) -> dict[str, str]:
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # inside accelerate's wrapper
        return {"optimizer": type(optimizer).__name__, "lr_scheduler": type(self.lr_scheduler).__name__}

    def describe_run(self) -> dict[str, Any]:
        """Return the inputs that the config does not describe. Every rank must make the call."""
        run = {
            "method": self.method,
            "world_size": self.args.world_size,
            "sharding": "deepspeed" if self.is_deepspeed_enabled else "fsdp" if self.is_fsdp_enabled else "none",
            "model": self.model_source,
            "reference": self.reference_source,
            "base_weights": self.base_hash,
            "reference_weights": self.reference_hash,
            "trainable_parameters": fingerprints.hash_trainable_shapes(self.model),
            "dataset_name": self.dataset_name,
            "train_dataset": self.dataset_hash,
            "train_row_count": len(self.train_dataset) if has_length(self.train_dataset) else None,
        }
        return broadcast_object_list([run])[0]  # other ranks may not have loaded their weights yet

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        with ExitStack() as self._run_stack:
            if self.is_world_process_zero():
                self._run_stack.enter_context(self._run_directory.lock())
            self.accelerator.wait_for_everyone()
            checkpoint = checkpoints.find_checkpoint(resume_from_checkpoint, self.args.output_dir)
            self._run_record, self.setting_changes = self.describe_run(), {}
            if checkpoint:
                self._check_resume(checkpoint)
            self._resume_step, self._owns_directory = self._get_resume_step(checkpoint), False
            self.check_output_directory(self._resume_step)
            self.load_extra_state(checkpoint)
            self._resuming_from = checkpoint
            return super().train(checkpoint and str(checkpoint), *args, **kwargs)

    def _check_resume(self, checkpoint: Path) -> None:
        is_stream = isinstance(self.train_dataset, torch.utils.data.IterableDataset)
        self.setting_changes = resume_checks.check_config(checkpoint, self.args, self.args.world_size, is_stream)
        resume_checks.check_adapter(checkpoint, fingerprints.get_adapter_configs(self.policy_model))
        resume_checks.check_run(checkpoint, self._run_record, self.args.ignore_data_skip)

    def _get_resume_step(self, checkpoint: Path | None) -> int | None:
        """Return the last step whose checkpoint in `output_dir` is of this run. None if the run is new to it."""
        if checkpoint is None:
            return 0 if self.state.global_step else None  # a second call of `train` counts steps from 0 again
        if self._run_directory.path.resolve() not in (checkpoint.resolve(), checkpoint.resolve().parent):
            return None
        step = checkpoints.read_json(checkpoint, TRAINER_STATE_NAME)["global_step"]
        return step if checkpoints.step_of(checkpoint) is not None else step - 1

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        """The directory changes only now that the checkpoint has loaded, so a refused run leaves it as it was."""
        prepared = super()._prepare_for_training(*args, **kwargs)
        self._resuming_from = None
        if self.args.should_save and not self._owns_directory:  # `auto_find_batch_size` repeats this method
            self._owns_directory, directory = True, self._run_directory
            is_inside = Path(self.model_source).resolve().is_relative_to(directory.path.resolve())
            source = self.model_source if is_inside else self._transformer.name_or_path  # an adapter, or its base
            self._run_stack.enter_context(directory.training(self.method.lower(), source, self._resume_step))
            directory.reserve(SOURCES_NAME)
            names = ("model", "dataset_name", "train_dataset", "train_row_count")
            disk.replace_text(
                directory.path / SOURCES_NAME, json.dumps({name: self._run_record[name] for name in names})
            )
        return prepared

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Many models save their weights under older names, which `Trainer` skips on loading a checkpoint."""
        if load_result.unexpected_keys and self.model is self._transformer:
            copy_weights(self.model, str(self._resuming_from or self.state.best_model_checkpoint))
        else:
            super()._issue_warnings_after_load(load_result)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        recorded = checkpoints.read_state(Path(checkpoint)).get("classes", {})
        changes = {change.name: change for change in find_changes(recorded, self._get_optimizer_classes())}
        advice = "Restore `optim`, `lr_scheduler_type` or `optimizers`, as the stored state is of the previous class."
        resume_checks.raise_if_changed(Path(checkpoint), changes, changes, advice)
        with preserve_optimizer_settings(
            self.optimizer, self.lr_scheduler, Path(checkpoint), self.setting_changes, self.is_deepspeed_enabled
        ):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epoch_count: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """Return the epoch in which to start, and the number of its micro-batches to skip."""
        super()._init_training_state(max_steps, steps_per_epoch, epoch_count, checkpoint, trial)
        self._epoch_start = EpochStart(0, 0)
        if checkpoint is None:
            return 0, 0
        step = self.state.global_step
        check(
            step <= max_steps,
            f"Cannot resume from {checkpoint}: it is at step {step}, but "
            f"`{'max_steps' if self.args.max_steps > 0 else 'num_train_epochs'}` ends the run at step {max_steps}. "
            "Raise it, or resume from an earlier checkpoint.",
        )
        self.state.compute_steps(self.args, max_steps)  # `Trainer` would keep the checkpoint's intervals
        self._restore_callback_states()
        start = self._epoch_start = self._find_epoch_start(Path(checkpoint), steps_per_epoch)
        if step == max_steps:  # `Trainer` tests for the end only after a step
            return epoch_count, 0
        return start.epoch, (step - start.step) * self.args.gradient_accumulation_steps

    def _find_epoch_start(self, checkpoint: Path, steps_per_epoch: int) -> EpochStart:
        """`Trainer` divides the step by `steps_per_epoch`, which is wrong for a stream that has ended before."""
        step = self.state.global_step
        if self.args.ignore_data_skip:
            return EpochStart(step // steps_per_epoch, step)
        position = checkpoints.read_state(checkpoint).get("position")
        start = EpochStart(**position) if position else self._infer_epoch_start(checkpoint, steps_per_epoch)
        return EpochStart(start.epoch + 1, step) if step - start.step >= steps_per_epoch else start

    def _infer_epoch_start(self, checkpoint: Path, steps_per_epoch: int) -> EpochStart:
        """For format 1 and TRL, whose only record of the data is the fractional epoch."""
        recorded = checkpoints.read_json(checkpoint, TRAINER_STATE_NAME)
        step, epoch = recorded["global_step"], max(math.ceil(recorded["epoch"]) - 1, 0)
        if not has_length(self.train_dataset):  # a stream's epoch counts as `max_steps` steps
            return EpochStart(epoch, step - math.ceil(round((recorded["epoch"] - epoch) * recorded["max_steps"], 6)))
        epoch, epoch_step = divmod(step, steps_per_epoch)
        # With accumulation, an epoch's last step may be short, and the other steps are then a larger share of it.
        is_even = (
            self.args.gradient_accumulation_steps == 1 and "gradient_accumulation_steps" not in self.setting_changes
        )
        lowest = step / steps_per_epoch
        highest = lowest if is_even else epoch + epoch_step / max(steps_per_epoch - 1, 1)
        check(
            lowest - 1e-9 <= recorded["epoch"] <= highest + 1e-9,
            f"Cannot resume from {checkpoint}: its step {step} was at epoch {recorded['epoch']:.4g} and is now at "
            f"{lowest:.4g}, so the size of `train_dataset` or of a batch has changed. {resume_checks.ORDER_ADVICE}",
        )
        return EpochStart(epoch, step - epoch_step)

    def _restore_callback_states(self) -> None:
        """Restore counters, such as that of `EarlyStoppingCallback`, and keep each callback's new arguments."""
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                stored = self.state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())
                if isinstance(stored, dict):  # several callbacks of one class are stored as a list
                    vars(callback).update(stored.get("attributes", {}))

    def _run_epoch(self, *, epoch: int, resume_from_checkpoint: str | None, **arguments: Any) -> None:
        start, step = self._epoch_start, self.state.global_step
        if epoch == start.epoch and step > start.step:  # it resumes within the epoch
            if start.random_state:
                torch.set_rng_state(torch.tensor(list(base64.b64decode(start.random_state)), dtype=torch.uint8))
        else:
            if epoch == start.epoch:
                self._load_rng_state(resume_from_checkpoint)
            self._epoch_start = EpochStart(epoch, step, base64.b64encode(torch.get_rng_state().numpy()).decode())
        super()._run_epoch(epoch=epoch, resume_from_checkpoint=resume_from_checkpoint, **arguments)
