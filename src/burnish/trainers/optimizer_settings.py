"""Apply a resumed run's optimizer settings, which loading the checkpoint's state would otherwise overwrite."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from burnish.declare import check
from burnish.trainers.resume_checks import RESTORE_ADVICE, Changes, raise_if_changed

_GROUP_KEYS = ("initial_lr", "weight_decay", "betas", "eps", "momentum")
_SETTINGS = (
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
)
_STATEFUL_SCHEDULES = ("reduce_lr_on_plateau", "greedy")


def _read_groups(optimizer: Any) -> list[dict[str, Any]]:
    return [{key: group[key] for key in _GROUP_KEYS if key in group} for group in optimizer.param_groups]


@contextmanager
def preserve_optimizer_settings(
    optimizer: Any, scheduler: Any, checkpoint: Path, changes: Changes, is_deepspeed: bool
) -> Iterator[None]:
    """Enter this around loading a checkpoint. Moments and step counts are loaded, and hyperparameters stay as built.

    Only a `LambdaLR`, as all of transformers' step-based schedules are, is a function of the step alone. With any
    other scheduler, and under DeepSpeed, which has loaded its optimizer by now, a changed setting is an error.
    """
    is_stateless = isinstance(scheduler, LambdaLR)
    was_stateful = "lr_scheduler_type" in changes and changes["lr_scheduler_type"].recorded in _STATEFUL_SCHEDULES
    if is_deepspeed or was_stateful or not is_stateless:
        cause = "DeepSpeed's optimizer" if is_deepspeed else "The scheduler"
        raise_if_changed(checkpoint, changes, _SETTINGS, f"{cause} has state that depends on it. {RESTORE_ADVICE}")
    requested_groups = _read_groups(optimizer)
    yield
    requested_rates, loaded_rates = (
        [group.get("initial_lr") for group in groups] for groups in (requested_groups, _read_groups(optimizer))
    )
    if not is_stateless:
        check(
            requested_rates == loaded_rates,
            f"Cannot resume from {checkpoint}: the learning rates of `optimizers` were {loaded_rates} and are now "
            f"{requested_rates}, but the scheduler has state that depends on them. {RESTORE_ADVICE}",
        )
        return
    if "learning_rate" in changes and loaded_rates == requested_rates != [changes["learning_rate"].requested] * len(
        loaded_rates
    ):
        advice = "The optimizer was built before, or passed in `optimizers`, so set its own learning rate."
        raise_if_changed(checkpoint, changes, ["learning_rate"], advice)
    if not is_deepspeed:
        scheduler.base_lrs = requested_rates
        for group, requested in zip(optimizer.param_groups, requested_groups, strict=True):
            group.update(requested)
    # The stored rate is from the previous schedule, which also depends on `max_steps`.
    rates = [
        base * factor(scheduler.last_epoch)
        for base, factor in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    ]
    scheduler._last_lr = rates
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
