"""Read and write a parameter as a whole, however it is sharded. Every rank must make each call."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

_WRAPPERS = re.compile(r"(_checkpoint_wrapped_module|_orig_mod)\.")


def is_partitioned(parameter: Tensor) -> bool:
    """By DeepSpeed's ZeRO-3, which leaves an empty tensor in its place."""
    return hasattr(parameter, "ds_id")


def is_split(parameter: Tensor) -> bool:
    return is_partitioned(parameter) or isinstance(parameter, DTensor)


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_split, model.parameters()))


def count_parameters(model: nn.Module) -> int:
    """The number of elements in all parameters, however they are sharded."""
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in model.parameters())


@contextmanager
def _gathered(parameter: Tensor, to_write: bool = False) -> Iterator[None]:
    if is_partitioned(parameter):
        import deepspeed

        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0 if to_write else None):
            yield
    else:
        yield


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Under the names that they had before wrapping. Ask each time, because sharding replaces parameters."""
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()  # FSDP leaves some weights gathered after a forward pass
    return {_WRAPPERS.sub("", name): weight for name, weight in model.named_parameters()}


@torch.no_grad()
def read_whole(parameter: Tensor) -> Tensor:
    if isinstance(parameter, DTensor):
        return parameter.full_tensor()
    with _gathered(parameter):
        return parameter.detach().clone(memory_format=torch.contiguous_format)


@torch.no_grad()
def write_whole(parameter: Tensor, value: Tensor) -> None:
    if isinstance(parameter, DTensor):
        value = distribute_tensor(value.to(parameter.device), parameter.device_mesh, parameter.placements)
    with _gathered(parameter, to_write=True):
        parameter.copy_(value)


def partitioned_copy(parameter: nn.Parameter) -> nn.Parameter:
    """Copy a ZeRO-3 parameter, holding no more than this one whole."""
    copy = nn.Parameter(read_whole(parameter), requires_grad=False)
    parameter.convert_to_zero_parameters(param_list=[copy])  # type: ignore[attr-defined]
    return copy
