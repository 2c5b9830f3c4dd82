"""The frozen reference: the model as it was before training, or one that the user gives."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedType
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from transformers import TrainerState

from burnish.declare import check
from burnish.models.frozen_weights import widen_linears
from burnish.models.loading import is_peft_model
from burnish.models.patching import evaluating
from burnish.models.sharding import is_partitioned, named_weights, partitioned_copy, read_whole, write_whole
from burnish.trainers.callbacks.saved import SavedCallback
from burnish.trainers.parallel import sharded_with_fsdp


class Reference:
    """Holds as little as it can. `model` is the policy itself where that can stand in.

    It will be `synced` towards the policy, or `used_once` before training starts, or neither. `prepare` is
    `ModelPreparation.prepare_frozen`.
    """

    def __init__(
        self,
        policy: Any,
        given: Any,
        accelerator: Accelerator,
        prepare: Callable[..., nn.Module],
        *,
        synced: bool = False,
        used_once: bool = False,
    ) -> None:
        self._accelerator = accelerator
        # Such a policy runs only once `Trainer` has wrapped it, and shares no weights.
        sharded = accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP)
        can_stand_in = given is None and not synced and not (sharded and used_once)
        self._adapter_off = can_stand_in and _has_only_idle_lora(policy)
        self.lasts = self._adapter_off or given is not None or not used_once or is_peft_model(policy)
        self.is_policy = self._adapter_off or (can_stand_in and not self.lasts)
        if self.is_policy:
            self.model = self.wrapped = policy
        else:
            self.model = _frozen_copy(policy, share_frozen=not sharded) if given is None else given
            self.wrapped = prepare(
                self.model, narrowing="never" if synced else "always" if given is None else "lossless"
            )

    @cached_property
    def _modules(self) -> list[nn.Module]:
        return list(self.wrapped.modules())

    @contextmanager
    def active(self) -> Iterator[None]:
        """Call `wrapped` inside this."""
        with (
            _disable_adapters(self._modules) if self._adapter_off else nullcontext(),
            evaluating(self.wrapped, self._modules),
            self._accelerator.autocast(),
        ):
            yield


@contextmanager
def _disable_adapters(modules: list[nn.Module]) -> Iterator[None]:
    """For passes without gradients. PEFT's `disable_adapter` sets the same flag, but traverses the model many times."""
    layers = [module.__dict__ for module in modules if "_disable_adapters" in module.__dict__]
    enabled_layers = [attributes for attributes in layers if not attributes["_disable_adapters"]]
    for attributes in enabled_layers:
        attributes["_disable_adapters"] = True
    try:
        yield
    finally:
        for attributes in enabled_layers:
            attributes["_disable_adapters"] = False


def place_frozen(model: Any, accelerator: Accelerator) -> nn.Module:
    """On the device, and sharded as the policy is."""
    if accelerator.distributed_type == DistributedType.FSDP:
        return sharded_with_fsdp(model, accelerator)
    if accelerator.distributed_type != DistributedType.DEEPSPEED:
        return model if getattr(model, "hf_device_map", None) else model.to(accelerator.device)

    import deepspeed

    policy_config = accelerator.state.deepspeed_plugin.deepspeed_config
    zero = policy_config.get("zero_optimization", {})
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3, "offload_param": zero.get("offload_param")} if zero.get("stage") == 3 else {},
        **{name: {"enabled": policy_config.get(name, {}).get("enabled") is True} for name in ("bf16", "fp16")},
    }
    return deepspeed.initialize(model=model, config=config)[0]


def _has_only_idle_lora(model: nn.Module) -> bool:
    """Whether all that trains is LoRA layers that add nothing yet, so that turning them off undoes any training."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_B")]
    theirs = {each for layer in layers for factor in (layer.lora_A, layer.lora_B) for each in factor.parameters()}
    return (
        is_peft_model(model)
        and all(each in theirs for each in model.parameters() if each.requires_grad)
        and not any(read_whole(each).any() for layer in layers for each in layer.lora_B.parameters())
    )


def _frozen_copy(model: nn.Module, share_frozen: bool) -> nn.Module:
    """With `share_frozen`, weights that do not train are not copied, so under LoRA the copy is nearly free."""
    known: dict[int, Any] = {}
    for parameter in model.parameters():
        if is_partitioned(parameter):
            known[id(parameter)] = partitioned_copy(parameter)
        elif share_frozen and not parameter.requires_grad:
            known[id(parameter)] = parameter
    return copy.deepcopy(model, memo=known)


def create_reference_model(model: nn.Module, num_shared_layers: int | None = None, pattern: str | None = None) -> Any:
    """A frozen copy. With `num_shared_layers`, all weights before that layer are frozen in `model` too, and shared.

    `pattern` is the part of a weight's name that holds the layer's number, as in `model.layers.{layer}`.
    """
    if num_shared_layers is None:
        return _frozen_copy(model, share_frozen=False).requires_grad_(False).eval()
    layer = (pattern or ".{layer}.").format(layer=num_shared_layers)
    first_own = next((at for at, (name, _) in enumerate(model.named_parameters()) if layer in name), None)
    check(
        first_own is not None, f"No weight is in a layer {num_shared_layers}. Check `num_shared_layers` and `pattern`."
    )
    for parameter in list(model.parameters())[:first_own]:
        parameter.requires_grad_(False)
    return _frozen_copy(model, share_frozen=True).requires_grad_(False).eval()


class ReferenceSync(SavedCallback):
    """Every `interval` steps, moves the reference a share `alpha` of the way to the policy (TR-DPO)."""

    file_name = "reference.safetensors"

    def __init__(self, policy: nn.Module, reference: nn.Module, interval: int, alpha: float) -> None:
        self._policy, self._reference, self._interval, self._alpha = policy, reference, interval, alpha
        shapes = [
            {name: getattr(each, "ds_shape", each.shape) for name, each in model.named_parameters()}
            for model in (policy, reference)
        ]
        if shapes[0] != shapes[1]:
            raise ValueError("`sync_ref_model` needs a `ref_model` with the same parameters as the model.")
        trained_names = {name for name, weight in named_weights(policy).items() if weight.requires_grad}
        widen_linears(module for name, module in reference.named_modules() if f"{name}.weight" in trained_names)

    def _pairs(self) -> Iterator[tuple[str, nn.Parameter, nn.Parameter]]:
        followers = named_weights(self._reference)
        for name, leader in named_weights(self._policy).items():
            if leader is not followers[name]:
                yield name, followers[name], leader

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.global_step % self._interval == 0:
            for _name, follower, leader in self._pairs():
                weight = read_whole(follower)
                write_whole(follower, weight.lerp_(read_whole(leader).to(weight), self._alpha))

    def save(self, checkpoint: Path, writes: bool) -> None:
        whole = ((name, read_whole(follower)) for name, follower, _ in self._pairs())
        weights = {name: weight.cpu() for name, weight in whole if writes}
        if writes:
            save_file(weights, checkpoint / self.file_name)

    def load(self, checkpoint: Path) -> None:
        if not (checkpoint / self.file_name).exists():
            raise ValueError(f"{checkpoint} holds no reference model, so a run with `sync_ref_model` cannot resume.")
        with safe_open(checkpoint / self.file_name, "pt") as weights:
            for name, follower, _ in self._pairs():
                write_whole(follower, weights.get_tensor(name))
