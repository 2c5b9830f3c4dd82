"""The parts of `Trainer`'s loop around the backward pass: clipping, the finite check, and the optimizer's update."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from burnish.trainers.guard import FiniteGuard
from burnish.trainers.master_weights import add_master_weights
from burnish.trainers.module_cache import ModuleCache


class TrainingLoop(Trainer):
    """Avoids `Trainer`'s traversals of the model in each step, and applies no update that is non-finite or rounded."""

    def __init__(self, **trainer_arguments: Any) -> None:
        super().__init__(**trainer_arguments)
        self.is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        self._guard = FiniteGuard(self.accelerator.scaler is not None, self.is_sharded)
        self.add_callback(self._guard)
        self._module_caches: dict[nn.Module, ModuleCache] = {}
        self._model_patches = ExitStack()
        self._flops_per_token: int | None = None

    def get_module_cache(self, model: nn.Module) -> ModuleCache:
        if model not in self._module_caches:
            self._module_caches[model] = ModuleCache(model)
        return self._module_caches[model]

    @contextmanager
    def caching_modules(self) -> Iterator[None]:
        """Enter this around `Trainer.train`. Before and after, the user may change the model's modules."""
        self._module_caches.clear()
        with self._model_patches:
            self._model_patches.callback(self._module_caches.clear)
            yield

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        model, train_dataloader = super()._prepare_for_training(*args, **kwargs)
        if not self.is_sharded:  # sharding replaces parameters
            self._model_patches.enter_context(self.get_module_cache(model).serving_zero_grad())
        self._add_master_weights()
        return model, train_dataloader

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._add_master_weights()
        super()._load_optimizer_and_scheduler(checkpoint)

    def _add_master_weights(self) -> None:
        """Not part of `create_optimizer`, which scripts override."""
        if not self.is_sharded:  # DeepSpeed and FSDP keep fp32 weights of their own
            optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)  # inside accelerate's wrapper
            add_master_weights(optimizer)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if self.is_sharded:
            return super()._clip_grad_norm(model)
        self.accelerator.unscale_gradients()
        return nn.utils.clip_grad_norm_(self.get_module_cache(model).parameters, self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        self._guard.record_gradient_norm(grad_norm)
        return grad_norm

    def floating_point_ops(self, inputs: Mapping[str, Any]) -> int:
        if "input_ids" not in inputs:
            return 0
        if self._flops_per_token is None:
            self._flops_per_token = super().floating_point_ops({"input_ids": torch.zeros(1)})
        return self._flops_per_token * inputs["input_ids"].numel()
