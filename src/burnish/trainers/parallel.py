"""What training on several ranks needs besides `Trainer`'s own handling."""

import copy
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.utils import fsdp2_prepare_model
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import StateDictType
from torch.utils.hooks import RemovableHandle
from transformers import TrainerCallback, TrainerState
from transformers.trainer_utils import has_length

from burnish.data.sample import IMAGES
from burnish.models.sharding import is_split, named_weights
from burnish.trainers.config import TrainerConfig


def refuse_unsupported(args: TrainerConfig, accelerator: Accelerator) -> None:
    if args.n_gpu > 1:
        raise ValueError(
            "Several GPUs are visible to one process. Launch with `torchrun` or `accelerate launch`, "
            "or choose one with CUDA_VISIBLE_DEVICES."
        )
    if accelerator.num_processes > 1 and not args.average_tokens_across_devices:
        raise ValueError("`average_tokens_across_devices=False` would make the loss depend on the number of ranks.")
    layout = accelerator.parallelism_config
    if layout is not None and layout.non_data_parallel_size > 1:
        raise ValueError("`parallelism_config`: tensor, context and sequence parallelism are not supported.")
    uses_fsdp = accelerator.distributed_type == DistributedType.FSDP
    if uses_fsdp and not accelerator.is_fsdp2:
        raise ValueError(
            "Only FSDP2 is supported. Set `version: 2` in `fsdp_config`, or `fsdp_version: 2` for accelerate."
        )
    if (args.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true") and not uses_fsdp:
        raise ValueError("FSDP needs several processes on GPUs. Launch with `torchrun` or `accelerate launch`.")


def name_layers_to_shard(plugin: Any, model: Any) -> None:
    """Those named already, if the model has any of them, or else its own. A model may list more than it has."""
    present = {type(module).__name__ for module in model.modules()}
    lists = plugin.transformer_cls_names_to_wrap, getattr(model, "_no_split_modules", None)
    named, own = (sorted(present.intersection(names or ())) for names in lists)
    plugin.transformer_cls_names_to_wrap = named or own


def sharded_with_fsdp(model: Any, accelerator: Accelerator) -> Any:
    """For a model beside the policy. The plugin would keep its layers for the policy's, which may be of other kinds."""
    usual = accelerator.state.fsdp_plugin
    accelerator.state.fsdp_plugin = plugin = copy.copy(usual)
    name_layers_to_shard(plugin, model)
    _untie_replaced_modules(model)
    _override_tie_weights(model)
    try:
        return fsdp2_prepare_model(accelerator, model)
    finally:
        del model.tie_weights
        accelerator.state.fsdp_plugin = usual


def _untie_replaced_modules(model: nn.Module) -> None:
    """Accelerate may put the frozen originals of `modules_to_save` in two FSDP groups, which cannot share a weight."""
    counts: Counter[Any] = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for path, module in model.named_modules():
        weight: Any = module._parameters.get("weight")
        if path.endswith(".original_module") and counts[weight] > 1:
            module.weight = nn.Parameter(weight.data, requires_grad=False)


def _override_tie_weights(model: nn.Module) -> None:
    """Make `model.tie_weights` restore the ties that exist now.

    Under `cpu_ram_efficient_loading`, accelerate replaces each parameter separately, and then calls that method. PPO's
    pair of models has none. That of transformers follows the config, and fails on an adapter's `modules_to_save`.
    """
    owners = defaultdict(list)
    for path, parameter in list(model.named_parameters(remove_duplicate=False)):
        module_path, _, name = path.rpartition(".")
        owners[parameter].append((model.get_submodule(module_path), name))
    vars(model)["tie_weights"] = partial(_tie_parameters, [group for group in owners.values() if len(group) > 1])


def _tie_parameters(groups: list[list[tuple[nn.Module, str]]]) -> None:
    for source, *targets in groups:
        for module, name in targets:
            setattr(module, name, getattr(*source))


class FSDPSetup(TrainerCallback):
    """Prepares the model in training for sharding, and averages the gradients that FSDP does not reduce."""

    def __init__(self, plugin: Any, model: nn.Module) -> None:
        if plugin.transformer_cls_names_to_wrap is None:
            name_layers_to_shard(plugin, model)
        _untie_replaced_modules(model)
        _override_tie_weights(model)
        self._model = model
        self._hooks: list[RemovableHandle] = []

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        vars(self._model).pop("tie_weights", None)
        for hook in self._hooks:  # of an earlier call of `train`
            hook.remove()
        # Each rank would otherwise train its own copy of the plugin's `ignored_modules`.
        replicated = [each for each in named_weights(self._model).values() if each.requires_grad and not is_split(each)]
        self._hooks = [parameter.register_post_accumulate_grad_hook(_average_gradient) for parameter in replicated]


def _average_gradient(parameter: Tensor) -> None:
    """What earlier backward passes accumulated is equal on all ranks, so averaging leaves it unchanged."""
    assert parameter.grad is not None
    distributed.all_reduce(parameter.grad.div_(distributed.get_world_size()))


@contextmanager
def whole_weights(accelerator: Accelerator) -> Iterator[None]:
    """If FSDP is set to keep checkpoints sharded, `Trainer.save_model` would otherwise write no weights at all."""
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if plugin is None:
        yield
        return
    usual, plugin.state_dict_type = plugin.state_dict_type, StateDictType.FULL_STATE_DICT
    try:
        yield
    finally:
        plugin.state_dict_type = usual


class EpochOrder(TrainerCallback):
    """Tells the sampler its epoch. On resuming on several ranks, transformers 5.9 would repeat the first's order."""

    def on_epoch_begin(self, args: Any, state: TrainerState, control: Any, train_dataloader: Any, **_: Any) -> None:
        batches = train_dataloader
        while getattr(batches, "batch_sampler", None) is not None:
            batches = batches.batch_sampler
        if hasattr(sampler := getattr(batches, "sampler", None), "set_epoch"):
            sampler.set_epoch(int(state.epoch or 0))  # type: ignore[union-attr]


def without_repeats(
    batch: Mapping[str, Any], args: TrainerConfig, accelerator: Accelerator, training: bool
) -> Mapping[str, Any]:
    """Accelerate fills up an epoch's last batch with rows from its first. One process would not see those again."""
    state, ranks = accelerator.gradient_state, accelerator.num_processes
    if ranks == 1 or not state.end_of_dataloader or args.dataloader_drop_last or not accelerator.even_batches:
        return batch
    dataset = state.active_dataloader.dataset
    if not has_length(dataset) or (training and args.train_sampling_strategy == "batch_rebalance"):
        return batch
    rows = (args.train_batch_size if training else args.eval_batch_size) // (ranks if accelerator.split_batches else 1)
    remainder = len(dataset) % (rows * ranks) or rows * ranks
    if any(len(value) % rows for value in batch.values() if hasattr(value, "shape")):
        return batch  # a collator has joined the rows
    own = min(max(remainder - accelerator.process_index * rows, 0), rows)
    # A batch of pairs is two blocks of rows.
    kept = {
        name: value.unflatten(0, (-1, rows))[:, :own].flatten(0, 1) if hasattr(value, "shape") else value
        for name, value in batch.items()
    }
    return (
        kept | {IMAGES: [each for at, each in enumerate(batch[IMAGES]) if at % rows < own]} if IMAGES in batch else kept
    )
