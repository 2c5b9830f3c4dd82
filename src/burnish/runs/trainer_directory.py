"""A trainer's output directory: its checkpoints, its saved model, and what earlier runs left in it."""

import filecmp
import json
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish.declare import check
from burnish.runs import outputs
from burnish.runs.directory import STAGING_NAME, OverwriteError, RunDirectory
from burnish.runs.outputs import get_checkpoint_step, matches_any

logger = logging.getLogger(__name__)

_SAVED_OUTPUTS = (*outputs.MODEL_OUTPUTS, *outputs.TOKENIZER_OUTPUTS)
_WEIGHTS = (*outputs.FULL_WEIGHTS, *outputs.ADAPTER_OUTPUTS)
_COMPLETIONS = "completions"
_ADAPTER_CONFLICT = (
    "{} holds the adapter's base model, which could no longer be loaded if the adapter were saved there."
)


class TrainerDirectory(RunDirectory):
    def __init__(self, path: str | Path) -> None:
        super().__init__(path, "trainer")

    def list_checkpoints(self) -> list[Path]:
        """The owned checkpoints, complete or not, from the earliest."""
        names = {file.partition("/")[0] for file in self.list_owned_files()}
        steps = {name: step for name in names if (step := get_checkpoint_step(name)) is not None}
        return [self.path / name for name in sorted(steps, key=steps.__getitem__)]

    def has_results(self) -> bool:
        return bool(self.list_checkpoints()) or any(matches_any(name, _WEIGHTS) for name in self.list_owned_files())

    def check_training(self, resume_step: int | None = None, model_outputs: Collection[str] = _SAVED_OUTPUTS) -> None:
        """Raise `OverwriteError` if training and saving could overwrite an unowned file. It writes nothing.

        `resume_step` is that of the checkpoint, if the run resumes from one in this directory.
        """
        self.check_outputs((*outputs.TRAINING_OUTPUTS, *model_outputs))
        steps = {name: get_checkpoint_step(name) for name in self.find_conflicts(["checkpoint-*"])}
        first_step = 0 if resume_step is None else resume_step + 1
        self.raise_if_conflicts([name for name, step in steps.items() if step is not None and step >= first_step])

    @contextmanager
    def training(self, kind: str, model_source: str, resume_step: int | None) -> Iterator[None]:
        """Enter this under `lock`, around training. It archives what the run would otherwise overwrite.

        Args:
            kind: The method, in lower case.
            model_source: The name or path that the model was loaded from.
            resume_step: The step from which a run in this directory continues, or None for a new run.
        """
        # A script may save a model or tokenizer here by itself, which must not prevent rerunning it.
        self.check_training(resume_step, () if self.list_owned_files() else outputs.MODEL_OUTPUTS)
        source = Path(model_source).resolve() if model_source else None
        self.discard_staged()
        if resume_step is None:
            self._archive_run(source)
        else:
            self._archive_later_steps(source, resume_step)
        self.set_kind(kind)
        self.reserve(outputs.TRAINER_LOG)
        if not (self.path / _COMPLETIONS).is_file():
            self.open_directory(_COMPLETIONS)
        try:
            yield
        finally:
            self.close_directory(*self.read_manifest().open_directories)

    def _archive_run(self, source: Path | None) -> None:
        owned = self.list_owned_files()
        script_files = self.find_conflicts(_SAVED_OUTPUTS) if owned else []
        if self.has_results() or any(matches_any(name, _WEIGHTS) for name in script_files):
            target = self._archive_except_source({name.partition("/")[0] for name in owned}, script_files, source)
            logger.warning("%s held an earlier run, which is now in %s.", self.path, target.name)

    def _archive_later_steps(self, source: Path | None, step: int) -> None:
        """Otherwise the next resume would continue the abandoned steps, and not this run."""
        later = {path.name for path in self.list_checkpoints() if (get_checkpoint_step(path.name) or 0) > step}
        open_names = later.intersection(self.read_manifest().open_directories)
        interrupted = {name for name in open_names if not (self.path / name / outputs.TRAINER_STATE).exists()}
        self.remove(*interrupted)
        if abandoned := later - interrupted:
            model = {name for name in self.list_owned_files() if matches_any(name, _SAVED_OUTPUTS) and "/" not in name}
            target = self._archive_except_source(abandoned | model, [outputs.TRAINER_LOG], source)
            logger.warning("Resuming from step %d. The later checkpoints are now in %s.", step, target)

    def _archive_except_source(self, move: set[str], copy: Collection[str], source: Path | None) -> Path:
        root = self.path.resolve()
        check(
            source is None or not any(source.is_relative_to(root / name) for name in move),
            f"The model is from {source}, which a run in {self.path} would move or overwrite. "
            "Choose another `output_dir`, or set `resume_from_checkpoint` to continue that run.",
        )
        # A script may have just rewritten the tokenizer for this run, and an adapter names its base model by path.
        retained = (*outputs.TOKENIZER_OUTPUTS, outputs.MODEL_CARD, *(_SAVED_OUTPUTS if source == root else ()))
        copied = {name for name in move if matches_any(name, retained)}
        return self.archive(move - copied, copied.union(copy))

    def begin_checkpoint(self, step: int) -> Path:
        """Empty the checkpoint of owned files, and own what is written there until `close_directory(path.name)`."""
        name = f"checkpoint-{step}"
        self.check_outputs(f"{name}/{pattern}" for pattern in (*_SAVED_OUTPUTS, "*.pt", "*.pth"))
        self.remove(name)
        return self.open_directory(name)

    def rotate_checkpoints(self, limit: int | None, best: str | Path | None = None) -> None:
        """Delete the earliest owned checkpoints beyond `limit`. The latest and `best` are always retained."""
        if limit is not None and limit > 0:
            names = [path.name for path in self.list_checkpoints()]
            deletable = [name for name in names[:-1] if best is None or name != Path(best).name]
            self.remove(*deletable[: max(len(names) - limit, 0)])

    def check_adapter_base(self, base_model: str | None) -> None:
        """Raise `OverwriteError` if an adapter of `base_model`, saved here, would make that model unloadable."""
        if self._is_model_source(base_model):
            raise OverwriteError(f"{_ADAPTER_CONFLICT.format(self.path)} Choose another `output_dir`.")

    def _is_model_source(self, model: str | None) -> bool:
        return bool(model) and Path(str(model)).resolve() == self.path.resolve()

    def take_over(self, names: Collection[str]) -> None:
        """Own files that a script saved for this run, after copying them to a new `_earlier-N`."""
        if names:
            logger.warning("Replacing %s. A copy is in %s.", ", ".join(names), self.archive((), names))
            with self._edit_manifest() as manifest:
                manifest.files.update(names)

    def publish_model(self, script_files: Collection[str] = ()) -> None:
        """Publish a staged model. A user's `README.md` stays, and owned weights that would shadow the new ones go.

        Those of `script_files` that differ from the staged ones are taken over.
        """
        adapter_config = self.path / STAGING_NAME / "adapter_config.json"
        is_adapter = adapter_config.exists()
        if is_adapter and self._is_model_source(json.loads(adapter_config.read_bytes()).get("base_model_name_or_path")):
            raise OverwriteError(f"{_ADAPTER_CONFLICT.format(self.path)} The adapter is in {self.keep_staged()}.")
        self.take_over(filecmp.cmpfiles(self.path / STAGING_NAME, self.path, script_files, shallow=False)[1])
        published = self.publish_staged(optional=[outputs.MODEL_CARD])
        if any(matches_any(name, _WEIGHTS) for name in published):
            stale = {name for name in self.list_owned_files() if matches_any(name, _WEIGHTS)}.difference(published)
            superseded = {name for name in stale if matches_any(name, outputs.ADAPTER_OUTPUTS) == is_adapter}
            self.remove(*superseded)
            if stale - superseded:  # an adapter that was merged, or another run's model
                self.archive(stale - superseded)
