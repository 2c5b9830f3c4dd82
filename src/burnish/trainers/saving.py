"""Write checkpoints and models through `TrainerDirectory`, so that no user's file is deleted or overwritten."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError
from torch import nn
from torch.utils.serialization import config as serialization_config
from transformers import TrainerCallback, TrainerState
from transformers.trainer import TRAINING_ARGS_NAME

from burnish.data.chat import tokenizer_of
from burnish.models import saved_files
from burnish.runs import outputs
from burnish.runs.directory import STAGING_NAME
from burnish.runs.trainer_directory import TrainerDirectory
from burnish.trainers import card, checkpoints
from burnish.trainers.fingerprints import get_adapter_configs
from burnish.trainers.parallel import whole_weights
from burnish.trainers.preparation import ModelPreparation


class CloseCheckpoint(TrainerCallback):
    """Add it last: what other callbacks write in a checkpoint is rotated with it, and later files are the user's."""

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if args.should_save:
            TrainerDirectory(args.output_dir).close_directory(f"checkpoint-{state.global_step}")


class SavingTrainer(ModelPreparation):
    method: ClassVar[str]

    _checkpoint_in_progress: Path | None = None

    @property
    def _run_directory(self) -> TrainerDirectory:
        return TrainerDirectory(self.args.output_dir)

    def check_output_directory(self, resume_step: int | None) -> None:
        """Raise `OverwriteError` before training if its results could not be saved."""
        if self.args.should_save:
            directory = self._run_directory
            if get_adapter_configs(self.policy_model):
                directory.check_adapter_base(self._transformer.name_or_path)
            if not directory.list_owned_files():  # otherwise an earlier run of the script may have saved these itself
                has_tokenizer = self._list_tokenizer_files(directory)
                directory.check_training(
                    resume_step, (*outputs.MODEL_OUTPUTS, *(() if has_tokenizer else outputs.TOKENIZER_OUTPUTS))
                )

    def _list_tokenizer_files(self, directory: TrainerDirectory) -> list[str]:
        """Return the unowned files of this trainer's own tokenizer, which a script may save before training."""
        names = directory.find_conflicts(outputs.TOKENIZER_OUTPUTS)
        is_same = names and saved_files.is_same_tokenizer(directory.path, tokenizer_of(self.processing_class))
        return names if is_same else []

    # Checkpoints

    def get_checkpoint_state(self) -> dict[str, Any]:
        """Return the content of `burnish_state.json`."""
        return {"ranks": 1 if self.args.save_on_each_node else self.args.world_size}

    def save_extra_state(self, checkpoint: Path) -> None:
        """Store what else a resumed run needs. Runs on every rank."""

    @contextmanager
    def _override_args(self, **values: Any) -> Iterator[None]:
        previous = {name: getattr(self.args, name) for name in values}
        for name, value in values.items():
            setattr(self.args, name, value)
        try:
            yield
        finally:
            for name, value in previous.items():
                setattr(self.args, name, value)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        args, directory = self.args, TrainerDirectory(self._get_output_dir(trial))
        checkpoint = directory.path / f"checkpoint-{self.state.global_step}"
        state = self.get_checkpoint_state()
        with self._write_checkpoint(directory, checkpoint):
            if args.should_save:
                directory.begin_checkpoint(self.state.global_step).mkdir(exist_ok=True)
                checkpoints.write_state(checkpoint, state)
                (checkpoint / checkpoints.ARGS_NAME).write_text(args.to_json_string(), encoding="utf-8")
            self.accelerator.wait_for_everyone()
            self.save_extra_state(checkpoint)
            # `Trainer` would rotate by name pattern, and push the checkpoint before its list of files is written.
            with self._override_args(save_total_limit=None, push_to_hub=False):
                super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()
            if args.should_save:
                owned = (directory.path / name for name in directory.list_owned_files())
                checkpoints.write_state(checkpoint, state, [path for path in owned if path.is_relative_to(checkpoint)])
        if args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))
        if args.should_save:
            directory.rotate_checkpoints(args.save_total_limit, self.state.best_model_checkpoint)

    @contextmanager
    def _write_checkpoint(self, directory: TrainerDirectory, checkpoint: Path) -> Iterator[None]:
        """A checkpoint that could not be written is removed, which frees its disk space."""
        self._checkpoint_in_progress = checkpoint
        try:
            # `torch.load` never reads the checksums, which take most of the time to write an optimizer's state.
            with serialization_config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
                yield
        except (OSError, SafetensorError, RuntimeError) as error:  # the last is what `torch.save` raises
            if checkpoints.is_whole(checkpoint):
                raise
            with suppress(OSError):  # the manifest may not be writable either
                directory.remove(checkpoint.name)
            latest = checkpoints.latest_checkpoint(directory.path)
            advice = f" The run can resume from {latest.name}." if latest else ""
            raise OSError(
                f"{checkpoint} could not be saved. Is the disk full? The cause was: {error}.{advice}"
            ) from error
        finally:
            self._checkpoint_in_progress = None

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """`Trainer` copies the checkpoint's model to `output_dir`, and uploads that directory."""
        if self.is_world_process_zero() and self.args.hub_strategy != "end":
            directory, patterns = self._run_directory, (*outputs.MODEL_OUTPUTS, *outputs.TOKENIZER_OUTPUTS)
            names = [
                path.name for path in Path(checkpoint_folder).iterdir() if outputs.matches_any(path.name, patterns)
            ]
            directory.take_over(self._list_tokenizer_files(directory))
            directory.reserve(TRAINING_ARGS_NAME, *names)
        super()._push_from_checkpoint(checkpoint_folder)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """With `save_total_limit=1`, only the best checkpoint remains. `Trainer` would delete by name pattern."""
        best, directory = self.state.best_model_checkpoint, self._run_directory
        if self.args.save_total_limit != 1 or best is None:
            return super()._finalize_training(*args, **kwargs)
        with self._override_args(save_total_limit=None):
            output = super()._finalize_training(*args, **kwargs)
        owned = directory.list_checkpoints() if self.args.should_save else []
        if any(path.resolve() == Path(best).resolve() for path in owned):
            directory.remove(*(path.name for path in owned if path.name != Path(best).name))
        return output

    # Models

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model or adapter, with its tokenizer or processor, config and model card.

        Args:
            output_dir: The directory to save in. By default, the config's.

        Raises:
            ValueError: A file that Burnish did not write is in the way. It is unchanged, and the message names the
                subdirectory in which the model was saved instead.
        """
        path, should_save = Path(output_dir or self.args.output_dir), self.args.should_save
        if path == self._checkpoint_in_progress:
            self._write_model(path)
            return
        directory, staging = TrainerDirectory(path), path / STAGING_NAME
        if should_save:
            directory.begin_staging()
            (staging / checkpoints.ARGS_NAME).write_text(self.args.to_json_string(), encoding="utf-8")
        try:
            with self._synchronize_shards(), whole_weights(self.accelerator):
                self._write_model(staging)
        except BaseException:
            if should_save:
                directory.discard_staged()
            raise
        if should_save:
            if not card.is_replaceable(path):
                (staging / outputs.MODEL_CARD).unlink(missing_ok=True)
            directory.publish_model(self._list_tokenizer_files(directory))
            directory.remove(TRAINING_ARGS_NAME)  # `_push_from_checkpoint` leaves one
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    @contextmanager
    def _synchronize_shards(self) -> Iterator[None]:
        """DeepSpeed's ranks may each write a shard. Otherwise a script may save on one rank, so none waits."""
        if self.is_deepspeed_enabled:
            self.accelerator.wait_for_everyone()
        yield
        if self.is_deepspeed_enabled:
            self.accelerator.wait_for_everyone()

    def _write_model(self, path: Path) -> None:
        if self.args.should_save:
            card.write_model_card(self, self._transformer, path)
        super().save_model(str(path), _internal_call=True)
        if self.args.should_save:
            (path / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # a pickle
        saved_files.save_companion_files(self.policy_model, self.processing_class, path, self.args.should_save)

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: str | Sequence[str] | None = None,
    ) -> None:
        """Write `README.md` in `output_dir`, unless the user has written or taken over that file."""
        directory = self._run_directory
        if (
            self.args.should_save
            and card.is_replaceable(directory.path)
            and not directory.find_conflicts([outputs.MODEL_CARD])
        ):
            directory.reserve(outputs.MODEL_CARD)
            card.write_model_card(self, self._transformer, directory.path, model_name, dataset_name, tags)

    def save_state(self) -> None:
        if self.is_world_process_zero():
            self._run_directory.reserve(outputs.TRAINER_STATE)
        super().save_state()

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        if self.is_world_process_zero():
            self._run_directory.reserve(f"{split}_results.json", *(["all_results.json"] if combined else []))
        super().save_metrics(split, metrics, combined)
