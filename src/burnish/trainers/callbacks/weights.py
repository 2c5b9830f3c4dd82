"""Callbacks that keep weights of their own, which follow the model's."""

import logging
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import extract_model_from_parallel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import TrainerState

from burnish.declare import check
from burnish.models import saved_files
from burnish.models.joint import PolicyAndValue
from burnish.models.sharding import named_weights, read_whole
from burnish.overrides import raise_if_overridden
from burnish.runs import outputs
from burnish.runs.trainer_directory import TrainerDirectory
from burnish.trainers.callbacks.saved import SavedCallback
from burnish.trainers.reference import ReferenceSync

logger = logging.getLogger(__name__)

_BEMA_NAME, _BEMA_DIRECTORY = "bema.safetensors", "bema"


def _policy(model: nn.Module) -> Any:
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    return model.policy if isinstance(model, PolicyAndValue) else model


class SyncRefModelCallback(SavedCallback):
    """Moves `ref_model` towards the model, by the config's `ref_model_sync_steps` and `ref_model_mixup_alpha`.

    `sync_ref_model=True` does the same for the trainer's own reference.
    """

    _sync: ReferenceSync

    def __init__(self, ref_model: nn.Module, accelerator: Accelerator | None = None) -> None:
        raise_if_overridden(self, ["_sync_target_model", "sync_target_model"], "Override `on_step_end`.")
        check(ref_model is not None, "There is no `ref_model` to sync. With an adapter, set `sync_ref_model=True`.")
        self.ref_model, self.accelerator = ref_model, accelerator
        self._checkpoint: Path | None = None

    def load(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, model: nn.Module, **_: Any) -> None:
        check(hasattr(args, "ref_model_sync_steps"), f"{type(args).__name__} has no `ref_model_sync_steps` to sync by.")
        settings = (args.ref_model_sync_steps, args.ref_model_mixup_alpha)
        self._sync = ReferenceSync(_policy(model), _policy(self.ref_model), *settings)
        self._sync.file_name = "synced_model.safetensors"
        if self._checkpoint:
            self._sync.load(self._checkpoint)
        self._checkpoint = None

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._sync.on_step_end(args, state, control)

    def save(self, checkpoint: Path, writes: bool) -> None:
        self._sync.save(checkpoint, writes)


class BEMACallback(SavedCallback):
    """Keeps a bias-corrected moving average of the weights that train, and saves that model in `output_dir/bema`.

    From step `update_after`, every `update_freq` steps, with `t = lag + multiplier * step`:

        average += max(t ** -ema_power, min_ema_multiplier) * (weights - average)
        bema = average + t ** -bias_power * (weights - weights at update_after)
    """

    def __init__(
        self,
        update_freq: int = 400,
        ema_power: float = 0.5,
        bias_power: float = 0.2,
        lag: int = 10,
        update_after: int = 0,
        multiplier: float = 1.0,
        min_ema_multiplier: float = 0.0,
        device: str = "cpu",
    ) -> None:
        trl_methods = ["_bema_alpha", "_ema_beta", "_unwrap_model", "_update_bema_weights"]
        raise_if_overridden(self, trl_methods, "Override `on_step_end`.")
        check(update_freq > 0, "`update_freq` must be positive.")
        check(min(lag, multiplier) >= 0 and lag + multiplier > 0, "`lag + multiplier * step` must be positive.")
        self.update_freq, self.update_after, self.device = update_freq, update_after, device
        self.ema_power, self.bias_power, self.min_ema_multiplier = ema_power, bias_power, min_ema_multiplier
        self.lag, self.multiplier = lag, multiplier
        # By name, the start, the average and the result, stacked. In fp32, as small updates would vanish in bf16.
        self._kept: dict[str, Tensor] = {}
        self._checkpoint: Path | None = None

    def load(self, checkpoint: Path) -> None:
        check((checkpoint / _BEMA_NAME).exists(), f"{checkpoint} holds no average, so `BEMACallback` cannot resume.")
        self._checkpoint = checkpoint

    def save(self, checkpoint: Path, writes: bool) -> None:
        if writes:
            save_file(self._kept, checkpoint / _BEMA_NAME)

    def _read(self, weight: Tensor) -> Tensor:
        return read_whole(weight).to(self.device, torch.float32)

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, model: nn.Module, **_: Any) -> None:
        if args.should_save:
            patterns = (*outputs.MODEL_OUTPUTS, *outputs.TOKENIZER_OUTPUTS, outputs.MODEL_CARD)
            TrainerDirectory(args.output_dir).check_outputs(f"{_BEMA_DIRECTORY}/{pattern}" for pattern in patterns)
        if self._checkpoint:
            self._kept = load_file(self._checkpoint / _BEMA_NAME, str(self.device))
        else:
            trained = ((name, each) for name, each in named_weights(_policy(model)).items() if each.requires_grad)
            self._kept = {name: torch.stack([self._read(each)] * 3) for name, each in trained}
        self._checkpoint = None

    def on_step_end(self, args: Any, state: TrainerState, control: Any, model: nn.Module, **_: Any) -> None:
        since = state.global_step - self.update_after
        if since < 0 or since % self.update_freq:
            return
        time, weights = self.lag + self.multiplier * state.global_step, named_weights(_policy(model))
        for name, kept in self._kept.items():
            (start, average, result), present = kept, self._read(weights[name])
            if since == 0:
                kept[:2] = present
            else:
                average.lerp_(present, max(time**-self.ema_power, self.min_ema_multiplier))
                torch.add(average, present - start, alpha=time**-self.bias_power, out=result)

    def on_train_end(
        self, args: Any, state: TrainerState, control: Any, model: nn.Module, processing_class: Any, **_: Any
    ) -> None:
        if state.global_step < self.update_after + self.update_freq:
            logger.warning("The run ended before BEMA's first update, so no average is saved. Lower `update_freq`.")
            return
        policy = _policy(model)
        whole = (
            (name, self._kept[name][2].to(each.dtype, copy=True) if name in self._kept else read_whole(each))
            for name, each in named_weights(policy).items()
        )
        weights = {name: each.cpu() for name, each in whole if args.should_save}
        buffers = dict(policy.named_buffers())
        weights |= {name: each for name, each in policy.state_dict().items() if name in buffers}
        directory = TrainerDirectory(args.output_dir)
        path = directory.path / _BEMA_DIRECTORY
        if args.should_save:
            directory.remove(_BEMA_DIRECTORY)
            policy.save_pretrained(directory.open_directory(_BEMA_DIRECTORY), state_dict=weights)
            processing_class.save_pretrained(path)
        saved_files.save_companion_files(policy, processing_class, path, args.should_save)
        if args.should_save:
            directory.close_directory(_BEMA_DIRECTORY)
