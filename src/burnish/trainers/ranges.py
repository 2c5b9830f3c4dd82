"""The valid ranges of the numeric options that the trainers' configs share."""

import math
from collections.abc import Callable
from typing import Any

from burnish.declare import check

_POSITIVE = (
    "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps eval_accumulation_steps "
    "precompute_ref_batch_size dataset_num_proc discopop_tau max_completion_length"
)
_NON_NEGATIVE = (
    "learning_rate weight_decay adam_epsilon num_train_epochs warmup_steps logging_steps eval_steps eval_delay "
    "save_steps dataloader_num_workers neftune_noise_alpha router_aux_loss_coef beta epsilon epsilon_high "
    "desirable_weight undesirable_weight cliprange cliprange_value vf_coef kl_coef"
)
_RANGES: tuple[tuple[str, str, Callable[[float], bool]], ...] = (
    (_POSITIVE, "> 0", lambda value: 0 < value < math.inf),
    (_NON_NEGATIVE, ">= 0", lambda value: 0 <= value < math.inf),
    ("max_grad_norm", ">= 0", lambda value: value >= 0),
    ("adam_beta1 adam_beta2", "in [0, 1)", lambda value: 0 <= value < 1),
    ("label_smoothing_factor label_smoothing gamma lam", "in [0, 1]", lambda value: 0 <= value <= 1),
    ("seed data_seed", "in [0, 2**32)", lambda value: 0 <= value < 2**32),
)


def validate_ranges(config: Any) -> None:
    """Raise ValueError for the first option of `config` that is out of range. NaN is in no range."""
    for names, description, is_valid in _RANGES:
        for name in names.split():
            if isinstance(value := getattr(config, name, None), int | float):
                check(is_valid(value), f"`{name}` must be {description}, got {value}.")
    has_steps = config.max_steps > 0 or config.num_train_epochs > 0
    check(has_steps, f"`num_train_epochs` must be > 0 unless `max_steps` is, got {config.num_train_epochs}.")
