"""Keep a non-finite loss or gradient away from the weights."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainerState

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_SKIPS = 10


class FiniteGuard(TrainerCallback):
    """Skips such a step, counts it, and ends a run that has nothing else.

    Fused Adam skips the step on the device. The host then reads the flags of several steps at once, and can
    prepare the next step while the device works.
    """

    def __init__(self, scaler_checks_gradients: bool, is_sharded: bool) -> None:
        self._scaler_checks_gradients = scaler_checks_gradients
        self._may_skip_on_device = not (scaler_checks_gradients or is_sharded)
        self._values: list[Tensor] = []  # the losses and the gradient norm of the current step
        self._pending: list[tuple[int, Tensor]] = []  # steps, and whether each was skipped
        self._zero_optimizer: Any = None
        self._consecutive_skips = self._skip_count = 0

    def delegate_to(self, optimizer: Any) -> None:
        """DeepSpeed steps within the backward pass, so its optimizer has to do the checking and skipping."""
        if hasattr(optimizer, "dynamic_loss_scale"):
            optimizer.check_grad_overflow = True  # off by default in bf16
            self._zero_optimizer = optimizer

    def record_loss(self, loss: Tensor) -> None:
        """`loss` must be the same on every rank."""
        self._values.append(loss.detach().float().reshape(()))

    def record_gradient_norm(self, norm: Tensor | float | None) -> None:
        """`norm` is that before clipping."""
        if norm is not None and self._zero_optimizer is None and not self._scaler_checks_gradients:
            norm = norm.full_tensor() if isinstance(norm, DTensor) else torch.as_tensor(norm)
            self._values.append(norm.float().reshape(()))

    def count_skipped_steps(self) -> int:
        self._read_pending()
        return self._skip_count

    def restore_skip_count(self, skip_count: int) -> None:
        self._values, self._pending, self._skip_count = [], [], skip_count

    def on_pre_optimizer_step(
        self, args: Any, state: TrainerState, control: Any, model: nn.Module, optimizer: Any, **_: Any
    ) -> None:
        # A subclass's `training_step` may record no loss.
        values = [value.to(args.device) for value in self._values] or [torch.zeros((), device=args.device)]
        is_skipped = ~torch.stack(values).isfinite().all()
        self._values = []
        if self._zero_optimizer is not None and not self._zero_optimizer.dynamic_loss_scale:
            is_skipped |= bool(self._zero_optimizer.overflow)
        self._pending.append((state.global_step + 1, is_skipped))
        optimizer = getattr(optimizer, "optimizer", optimizer)  # inside accelerate's wrapper
        is_fused_adam = isinstance(optimizer, torch.optim.Adam) and all(
            each["fused"] for each in optimizer.param_groups
        )
        if self._may_skip_on_device and is_fused_adam:
            optimizer.found_inf = is_skipped.float()  # the attribute through which `GradScaler` skips a step
            if len(self._pending) < _MAX_CONSECUTIVE_SKIPS:
                return
        elif is_skipped:
            model.zero_grad(set_to_none=True)  # optimizers leave a parameter without a gradient alone
        self._read_pending()

    def on_optimizer_step(self, args: Any, state: TrainerState, control: Any, optimizer: Any, **_: Any) -> None:
        if self._may_skip_on_device:
            vars(getattr(optimizer, "optimizer", optimizer)).pop("found_inf", None)

    def _read_pending(self) -> None:
        pending, self._pending = self._pending, []
        flags = torch.stack([flag for _, flag in pending]).tolist() if pending else []
        for (step, _), is_skipped in zip(pending, flags, strict=True):
            self._consecutive_skips = self._consecutive_skips + 1 if is_skipped else 0
            if is_skipped:
                self._skip_count += 1
                logger.warning("Step %d has a non-finite loss or gradient, and is skipped.", step)
            if self._consecutive_skips == _MAX_CONSECUTIVE_SKIPS:
                raise FloatingPointError(
                    f"The last {_MAX_CONSECUTIVE_SKIPS} steps all had a non-finite loss or gradient. None was applied. "
                    "Check the data, lower `learning_rate`, or use bf16 in place of fp16."
                )
