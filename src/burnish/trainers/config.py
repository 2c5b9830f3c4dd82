"""The trainers' configs: `transformers.TrainingArguments`, the options, and checks on both."""

import difflib
import logging
import os
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeVar

import torch
from transformers import TrainingArguments

from burnish.declare import check, check_choice, help_of
from burnish.extras import require
from burnish.ops.language import TOKEN_LOSSES
from burnish.ops.preference import PAIR_LOSSES
from burnish.trainers.options import (
    REFUSED,
    BCOOptions,
    CPOOptions,
    DPOOptions,
    FeedbackOptions,
    KTOOptions,
    ORPOOptions,
    PRMOptions,
    ReferenceOptions,
    RewardOptions,
    SFTOptions,
    TrainerOptions,
)
from burnish.trainers.ranges import validate_ranges

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound="TrainerConfig")


@dataclass
class TrainerConfig(TrainerOptions, TrainingArguments):
    _VALID_DICT_FIELDS = (*TrainingArguments._VALID_DICT_FIELDS, "model_init_kwargs")
    losses: ClassVar[Collection[str]] = ()  # the table that `loss_type` names a row of, to which a script may add

    def __new__(cls, *args: Any, **options: Any) -> "TrainerConfig":
        known = [each.name for each in fields(cls)]
        # A subclass with a constructor of its own may take more.
        for name in options.keys() - known if "__dataclass_fields__" in vars(cls) else ():
            if name in cls.derived:
                raise TypeError(f"`{name}` cannot be set, as it follows from the batch size and the number of ranks.")
            close = "".join(f" Did you mean `{match}`?" for match in difflib.get_close_matches(name, known, n=1))
            raise TypeError(f"{cls.__name__} has no option `{name}`.{close}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        validate_ranges(self)
        for each in fields(self):
            if "choices" in each.metadata and each.name not in TrainingArguments.__dataclass_fields__:
                added = self.losses if each.name == "loss_type" else ()
                check_choice(each.name, getattr(self, each.name), dict.fromkeys([*each.metadata["choices"], *added]))
            if (text := help_of(each)).startswith(REFUSED):
                value = getattr(self, each.name)
                check(
                    not value or value == each.default, f"`{each.name}` is not supported: {text.removeprefix(REFUSED)}"
                )
        for name in ("max_length", "max_tokens_per_pack"):
            value = getattr(self, name, None)
            check(value is None or (isinstance(value, int) and value > 0), f"`{name}` must be a positive integer.")
        # Accelerate counts CPU processes as ranks only when told that it is on the CPU.
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None:
            wants_fp16 = self.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"
            on_gpu = not self.use_cpu and torch.cuda.is_available()
            self.bf16 = on_gpu and not wants_fp16 and torch.cuda.is_bf16_supported(including_emulation=False)
        launcher_backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()  # from `accelerate launch`
        if self.torch_compile is None and launcher_backend != "no":
            self.torch_compile_backend: str | None = self.torch_compile_backend or launcher_backend
        if self.deepspeed:
            require("deepspeed", extra="deepspeed", feature="`deepspeed`")
        # Newer transformers has a second name for the option, and turns None into False.
        self.checkpoints_when_needed = (
            self.gradient_checkpointing is None and getattr(self, "activation_checkpointing", None) is None
        )
        super().__post_init__()
        if self.use_liger_kernel:
            require("liger_kernel", extra="liger", feature="`use_liger_kernel`")
            # Burnish's own head takes the place of Liger's losses.
            losses = {"fused_linear_cross_entropy": False, "cross_entropy": False}
            self.liger_kernel_config: dict[str, bool] = (self.liger_kernel_config or {}) | losses
        check(
            "lomo" not in self.optim.value and "layerwise" not in self.optim.value,
            f"`optim={self.optim.value!r}` updates weights during the backward pass, of which a step has several. "
            "Choose another optimizer.",
        )

    @property
    def device(self) -> torch.device:
        # CPU ranks are given `cpu:0`, onto which `torch.load` cannot put a checkpoint.
        device = super().device
        return torch.device("cpu") if device.type == "cpu" else device

    @property
    def padding_multiple(self) -> int | None:
        """`pad_to_multiple_of`, whose value `auto` asks for no padding here."""
        return int(str(self.pad_to_multiple_of)) if str(self.pad_to_multiple_of).isdigit() else None

    def __getstate__(self) -> dict[str, Any]:
        # `Trainer` pickles its arguments into the folder that it pushes to the Hub.
        return _without_tokens(dict(vars(self))) | {"hub_token": None}

    def to_dict(self) -> dict[str, Any]:
        return _without_tokens(super().to_dict())

    @classmethod
    def coerce(cls: type[Config], args: TrainingArguments | None, default_output_dir: str) -> Config:
        if args is None:
            return cls(default_output_dir)
        if isinstance(args, cls):
            return args
        given = {each.name: getattr(args, each.name) for each in fields(args) if each.init}
        return cls(**given)


def _without_tokens(options: dict[str, Any]) -> dict[str, Any]:
    """A config is saved, pushed and reported, and `from_pretrained` takes the Hub's token among its arguments."""
    return options | {
        name: {key: each for key, each in value.items() if key != "token"}
        for name, value in options.items()
        if name.endswith("_init_kwargs") and isinstance(value, dict)
    }


@dataclass
class SFTConfig(SFTOptions, TrainerConfig):
    """Options of `SFTTrainer`."""

    _VALID_DICT_FIELDS = (*TrainerConfig._VALID_DICT_FIELDS, "dataset_kwargs")
    losses = TOKEN_LOSSES

    def __post_init__(self) -> None:
        self.packing_strategy = {"bfd-requeue": "bfd_split"}.get(self.packing_strategy, self.packing_strategy)
        super().__post_init__()
        if self.loss_type == "chunked_nll":  # the head is always chunked
            self.loss_type = "nll"
        check(
            self.loss_type == "nll" or not self.label_smoothing_factor,
            "`label_smoothing_factor` applies only to `loss_type='nll'`.",
        )
        for name in self.dataset_kwargs or ():
            check_choice("dataset_kwargs", name, ["skip_prepare_dataset"])


@dataclass
class FeedbackConfig(FeedbackOptions, TrainerConfig):
    def __post_init__(self) -> None:
        check(not self.label_smoothing_factor, "`label_smoothing_factor` applies only to SFT.")
        super().__post_init__()


@dataclass
class ReferenceConfig(ReferenceOptions, FeedbackConfig):
    def __post_init__(self) -> None:
        self.check_reference_sync()
        check(
            not (self.sync_ref_model and self.precompute_ref_log_probs),
            "`sync_ref_model` would make the scores from `precompute_ref_log_probs` stale. Choose one.",
        )
        super().__post_init__()


@dataclass
class DPOConfig(DPOOptions, ReferenceConfig):
    """Options of `DPOTrainer`."""

    def __post_init__(self) -> None:
        self.loss_type = [self.loss_type] if isinstance(self.loss_type, str) else list(self.loss_type)
        check(bool(self.loss_type), "`loss_type` must name at least one loss.")
        for name in self.loss_type:
            check_choice("loss_type", name, [*PAIR_LOSSES, "sft"])
        check(
            self.loss_weights is None or len(self.loss_weights) == len(self.loss_type),
            f"`loss_weights` must have one weight for each of the {len(self.loss_type)} losses in `loss_type`.",
        )
        check(self.ld_alpha is None or 0 <= self.ld_alpha <= 1, "`ld_alpha` must be from 0 to 1.")
        check(not self.label_smoothing_factor, "DPO takes `label_smoothing`, not `label_smoothing_factor`.")
        super().__post_init__()
        self._check_losses()

    def _check_losses(self) -> None:
        losses = {name: PAIR_LOSSES[name] for name in self.loss_type if name != "sft"}
        for name, loss in losses.items():
            check(
                loss.takes_divergence or self.f_divergence_type == "reverse_kl",
                f"The {name} loss is defined only for `f_divergence_type='reverse_kl'`.",
            )
            check(not (loss.sorts_batch and self.use_weighting), f"The {name} loss cannot take `use_weighting`.")
            check(
                not loss.takes_smoothing or 0 <= self.label_smoothing < 0.5,
                f"The {name} loss needs a `label_smoothing` of at least 0 and below 0.5.",
            )
        check(
            "exo_pair" not in losses or self.label_smoothing > 0,
            "The exo_pair loss needs a `label_smoothing` above 0, such as 0.001.",
        )
        if self.label_smoothing and not any(loss.takes_smoothing for loss in losses.values()):
            logger.warning("`label_smoothing` has no effect on the %s loss. Try robust.", " or ".join(self.loss_type))


@dataclass
class KTOConfig(KTOOptions, ReferenceConfig):
    """Options of `KTOTrainer`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check(self.beta > 0, "`beta` must be positive.")
        if self.loss_type == "kto":
            check_choice("train_sampling_strategy", self.train_sampling_strategy, ["sequential"])
            check(
                self.per_device_train_batch_size > 1,
                "The kto loss swaps answers within a micro-batch, so `per_device_train_batch_size` must be at least 2.",
            )


@dataclass
class BCOConfig(BCOOptions, KTOConfig):
    """Options of `BCOTrainer`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check(self.prompt_sample_size > 0, "`prompt_sample_size` must be positive.")
        check(
            0 <= self.min_density_ratio <= self.max_density_ratio,
            "`min_density_ratio` must be from 0 to `max_density_ratio`.",
        )


@dataclass
class ORPOConfig(ORPOOptions, FeedbackConfig):
    """Options of `ORPOTrainer`."""


@dataclass
class CPOConfig(CPOOptions, FeedbackConfig):
    """Options of `CPOTrainer`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss_type == "alphapo":
            self.loss_type, self.cpo_alpha = "simpo", 0.0


@dataclass
class RewardConfig(RewardOptions, FeedbackConfig):
    """Options of `RewardTrainer`."""


@dataclass
class PRMConfig(PRMOptions, FeedbackConfig):
    """Options of `PRMTrainer`."""
