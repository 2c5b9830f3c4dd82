"""Prepare a trainer's models, and the scorers that run them."""

from typing import Any, ClassVar

from torch import nn
from transformers.integrations.liger import apply_liger_kernel

from burnish.data.images import has_images
from burnish.data.packer import Budget
from burnish.data.prompts import example_with_image
from burnish.data.sample import Sample
from burnish.generation.protocol import MIXED_DTYPES
from burnish.models import saved_files
from burnish.models.frozen_weights import narrow_frozen_linears
from burnish.models.head import Needs
from burnish.models.loading import Narrowing, transformer_of
from burnish.models.memory import choose_budget
from burnish.models.scorer import Scorer
from burnish.models.scores import Scores
from burnish.trainers import compilation, setup
from burnish.trainers.config import TrainerConfig
from burnish.trainers.fingerprints import get_adapter_configs, hash_weights
from burnish.trainers.loop import TrainingLoop
from burnish.trainers.objective import NoLoss
from burnish.trainers.parallel import (
    FSDPSetup,
    refuse_unsupported,
)
from burnish.trainers.reference import Reference, ReferenceSync, place_frozen
from burnish.trainers.step import Step


class ModelPreparation(TrainingLoop):
    """Owns the policy's compilation and sharding options, the frozen models, and one scorer for each model."""

    passes_per_step: ClassVar[int] = 1  # for deciding whether to compile

    args: TrainerConfig
    _transformer: Any  # the language model, without any adapter around it
    pictured: Sample | None = None  # a sample with an image, if the datasets have any
    policy_model: Any  # `_transformer` with any adapter
    model_source = ""  # the name or path that it was loaded from

    def __init__(self, model: nn.Module, args: TrainerConfig, **trainer_arguments: Any) -> None:
        super().__init__(model=model, args=args, **trainer_arguments)
        refuse_unsupported(args, self.accelerator)
        compilation.disable_model_compilation(self.accelerator)
        self.compile_options = compilation.select_compile_options(args, model, self.train_dataset, self.passes_per_step)
        for transformer in self.trained_transformers:
            setup.widen_where_needed(transformer)
            if self.compile_options is not None:
                compilation.gather_whole_layers(transformer, self.accelerator)
        trains_half = any(each.requires_grad and each.element_size() == 2 for each in model.parameters())
        if trains_half and self.is_fsdp_enabled and self.accelerator.mixed_precision == "no":
            model.float()  # sharded weights get no master copy; with mixed precision, accelerate converts them
        if self.is_fsdp_enabled:
            self.add_callback(FSDPSetup(self.accelerator.state.fsdp_plugin, model))
        self._budget: Budget | None = None
        self._scorers: dict[nn.Module, Scorer] = {}
        self._reference: Reference | None = None
        # A checkpoint has neither an adapter's base weights nor the reference, so a resumed run must get the same.
        has_adapter = bool(get_adapter_configs(self.policy_model))
        self.base_hash = hash_weights(self.policy_model, frozen_only=True) if has_adapter else None
        self.reference_hash: str | None = None
        self.reference_source: str | None = None

    def load_processing_class(self, given: Any, source: setup.ModelSource, loaded: Any, datasets: Any) -> None:
        """A tokenizer, or a processor if one of the `datasets` has images for the model."""
        self._transformer = transformer_of(loaded)
        limits = setup.input_limits(self._transformer)
        for_images = limits["image_token_id"] is not None and any(map(has_images, datasets))
        self.processing_class = setup.get_processing_class(given, source, loaded, self.args, for_images)
        self.model_source = setup.name_of(source)
        saved_files.read_processor_files(self._transformer, self.processing_class)
        self.pictured = example_with_image(self.processing_class, limits) if for_images else None

    def set_up_reference(self, policy: nn.Module, given: nn.Module | None, used_once: bool = False) -> None:
        args, synced = self.args, getattr(self.args, "sync_ref_model", False)
        if not synced:  # otherwise checkpoints store it
            self.reference_hash = hash_weights(policy if given is None else given)
            self.reference_source = self.model_source if given is None else setup.name_of(given)
        self._reference = Reference(
            policy, given, self.accelerator, self.prepare_frozen, synced=synced, used_once=used_once
        )
        if args.use_liger_kernel:  # `Trainer` does it for the policy, and both must round alike
            apply_liger_kernel(self._reference.model, args.liger_kernel_config)
        if synced:
            settings = (args.ref_model_sync_steps, args.ref_model_mixup_alpha)
            self.add_callback(ReferenceSync(policy, self._reference.model, *settings))

    def prepare_frozen(self, model: nn.Module, narrowing: Narrowing = "lossless") -> nn.Module:
        """Freeze a model beside the policy, and return it on the device, sharded as the policy is."""
        model.requires_grad_(False).eval()
        if (narrowing := setup.select_narrowing(self.args, narrowing)) != "never":
            narrow_frozen_linears(model, narrowing == "lossless", exclude=set(self.model.parameters()))
        if self.compile_options is not None:
            compilation.gather_whole_layers(transformer_of(model), self.accelerator)
        wrapped = place_frozen(model, self.accelerator)
        if not self.is_sharded:
            setup.widen_where_needed(transformer_of(model))
        return wrapped

    @property
    def ref_model(self) -> nn.Module | None:
        """The reference, if it is a model of its own."""
        return self._reference.model if self._reference and not self._reference.is_policy else None

    @property
    def trained_transformers(self) -> list[Any]:
        return [self._transformer]

    def scorer(self, wrapped: nn.Module, model: nn.Module | None = None) -> Scorer:
        """The scorer that calls `wrapped`, which is or wraps `model` (by default, the one in training)."""
        device, mixed_precision = self.accelerator.device, self.accelerator.mixed_precision != "no"
        if self._budget is None:
            self._budget = choose_budget(
                self.trained_transformers,
                device,
                mixed_precision=mixed_precision,
                checkpointing=None if self.args.checkpoints_when_needed else bool(self.args.gradient_checkpointing),
                max_tokens=self.args.max_tokens_per_pack,
                has_master_weights=not self.is_sharded,
            )
        if wrapped not in self._scorers:
            transformers = self.trained_transformers if model is None else [transformer_of(model)]
            exact = (
                not mixed_precision and device.type == "cpu" and all(each.dtype.itemsize >= 4 for each in transformers)
            )
            pictured = self.pictured if setup.input_limits(transformers[0])["image_token_id"] is not None else None
            options = {"budget": self._budget, "device": device, "exact": exact, "pictured": pictured}
            options |= {"compile_options": self.compile_options}
            options |= {"autocast_dtype": MIXED_DTYPES.get(self.accelerator.mixed_precision)}
            self._scorers[wrapped] = self.build_scorer(wrapped, model, **options)
        return self._scorers[wrapped]

    def build_scorer(self, wrapped: nn.Module, model: nn.Module | None, **options: Any) -> Scorer:
        return Scorer(self._transformer if model is None else transformer_of(model), wrapped=wrapped, **options)

    def score(self, samples: list[Sample], scorer: Scorer, needs: Needs) -> Scores:
        """Without gradients. Every rank must make the call."""
        return Step([NoLoss(samples)], scorer, needs, self.accelerator).score()[0]
