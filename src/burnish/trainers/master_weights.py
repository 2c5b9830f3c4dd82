"""Update half-precision weights in fp32, so that rounding loses no update.

A parameter keeps its dtype. The bits that rounding drops are kept as a residual in the optimizer's state.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from burnish.ops.master_values import compute_master, store_master
from burnish.ops.triton_support import can_run_triton

logger = logging.getLogger(__name__)

_STATE_KEY = "weight_residuals"
_CHUNK_ELEMENTS = 2**27  # bounds the fp32 weights and gradients that exist at one time
# Their optimizers update each parameter independently, so a step may be split into several calls.
_SPLITTABLE_MODULES = ("torch.optim.", "transformers.optimization", "bitsandbytes.")


def add_master_weights(optimizer: Optimizer) -> None:
    """Make `optimizer` see its half-precision parameters in fp32. Its `state_dict` then includes their residuals."""
    if any(map(_is_half_precision, _list_parameters(optimizer))) and not hasattr(optimizer, "master_weights"):
        if hasattr(optimizer, "check_overrides"):  # bitsandbytes identifies its 32-bit parameters by identity
            optimizer.check_overrides()
        optimizer.master_weights = MasterWeights(optimizer)  # type: ignore[attr-defined]


def _list_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def _substitute_parameters(optimizer: Optimizer, substitutes: dict[Tensor, Tensor]) -> Iterator[None]:
    """Only the optimizer sees the substitutes. Changing a parameter's own dtype would detach DDP's gradient hooks."""

    def replace(mapping: dict[Tensor, Tensor]) -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [mapping.get(parameter, parameter) for parameter in group["params"]]
        for previous, new in mapping.items():
            if previous in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(previous)

    replace(substitutes)
    try:
        yield
    finally:
        replace({substitute: parameter for parameter, substitute in substitutes.items()})


def _is_half_precision(parameter: Tensor) -> bool:
    return parameter.dtype in (torch.bfloat16, torch.float16)


class MasterWeights:
    """Wraps the methods of one optimizer that read or write its parameters."""

    def __init__(self, optimizer: Any) -> None:
        self._residuals: dict[Tensor, Tensor] = {}
        self._is_splittable = type(optimizer).__module__.startswith(_SPLITTABLE_MODULES)
        optimizer.register_state_dict_post_hook(self._save_residuals)
        # Schedule-free optimizers also move the weights when their mode changes.
        wrappers: dict[str, Callable[..., Any]] = {
            "step": self._step,
            "load_state_dict": self._load,
            "train": self._call,
            "eval": self._call,
        }
        for name, wrapper in wrappers.items():
            if hasattr(optimizer, name):
                _wrap_method(optimizer, name, wrapper)

    def _get_residual(self, parameter: Tensor) -> Tensor:
        if parameter not in self._residuals:
            self._residuals[parameter] = torch.zeros_like(parameter, dtype=torch.int16)
        return self._residuals[parameter]

    @contextmanager
    def _upcast(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> Iterator[None]:
        masters: dict[Tensor, Tensor] = {}
        for weight in filter(_is_half_precision, parameters):
            masters[weight] = nn.Parameter(compute_master(weight.detach(), self._get_residual(weight)))
            masters[weight].grad = None if weight.grad is None else weight.grad.float()
        with _substitute_parameters(optimizer, masters):
            yield
        for weight, master in masters.items():
            store_master(master.detach(), weight.detach(), self._residuals[weight])

    def _call(self, optimizer: Optimizer, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._upcast(optimizer, _list_parameters(optimizer)):
            return method(*args, **kwargs)

    def _step(self, optimizer: Optimizer, step: Callable[..., Any], closure: Any = None) -> Any:
        loss = None
        if closure is not None:  # its gradients must exist before they are converted
            with torch.enable_grad():
                loss = closure()
        if not self._is_splittable:
            self._call(optimizer, step)
            return loss
        grads = {each: each.grad for each in _list_parameters(optimizer) if each.grad is not None}
        updated = self._run_fused_adamw(optimizer)
        for parameter in grads:
            parameter.grad = None  # an optimizer skips such a parameter
        for chunk in _split_into_chunks([parameter for parameter in grads if parameter not in updated]):
            for parameter in chunk:
                parameter.grad = grads[parameter]
            with self._upcast(optimizer, chunk):
                step()
            for parameter in chunk:
                parameter.grad = None
        for parameter, grad in grads.items():
            parameter.grad = grad
        return loss

    def _run_fused_adamw(self, optimizer: Any) -> set[Tensor]:
        """Update the parameters that the Triton kernel supports, which needs no fp32 copies. Returns them."""
        if type(optimizer) is not torch.optim.AdamW or getattr(optimizer, "grad_scale", None) is not None:
            return set()
        updated: set[Tensor] = set()
        for group in optimizer.param_groups:
            if group["fused"] and not (group["amsgrad"] or group["maximize"]):
                # The optimizer creates a parameter's state itself, in its first step.
                weights = [each for each in group["params"] if optimizer.state.get(each) and _can_fuse(each)]
                for device in {weight.device for weight in weights}:
                    self._update_weights(optimizer, group, [weight for weight in weights if weight.device == device])
                updated.update(weights)
        return updated

    def _update_weights(self, optimizer: Any, group: dict[str, Any], weights: list[Tensor]) -> None:
        from burnish.ops.adamw_triton import update_weight

        found_inf = getattr(optimizer, "found_inf", None)
        found_inf = torch.zeros((), device=weights[0].device) if found_inf is None else found_inf.to(weights[0].device)
        torch._foreach_add_([optimizer.state[weight]["step"] for weight in weights], [1 - found_inf] * len(weights))
        for weight in weights:
            update_weight(weight, self._get_residual(weight), optimizer.state[weight], group, found_inf)

    def _save_residuals(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        parameters = enumerate(_list_parameters(optimizer))
        state_dict[_STATE_KEY] = {index: self._residuals[each] for index, each in parameters if each in self._residuals}

    def _load(self, optimizer: Optimizer, load: Callable[..., None], state_dict: dict[str, Any], **kwargs: Any) -> None:
        parameters = _list_parameters(optimizer)
        # `load_state_dict` converts each state tensor to the dtype of its parameter, whose values it does not read.
        placeholders: dict[Tensor, Tensor] = {
            weight: nn.Parameter(weight.new_zeros((), dtype=torch.float32).expand(weight.shape))
            for weight in filter(_is_half_precision, parameters)
        }
        with _substitute_parameters(optimizer, placeholders):
            load(state_dict, **kwargs)
        residuals = {parameters[index]: residual for index, residual in state_dict.get(_STATE_KEY, {}).items()}
        self._residuals = {
            each: residual.to(each.device) for each, residual in residuals.items() if each in placeholders
        }


def _can_fuse(weight: Tensor) -> bool:
    if weight.grad is None or not (_is_half_precision(weight) and can_run_triton(weight.device)):
        return False
    return weight.is_contiguous() and weight.grad.is_contiguous() and _check_kernel(weight.device, weight.dtype)


@cache
def _check_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the Triton kernel repeats a step of `torch.optim.AdamW` on this device."""
    from burnish.ops.adamw_triton import update_weight

    expected = torch.linspace(0.5, 1.5, 5000, device=device)
    expected.grad = (100 * expected).sin().to(dtype).float()
    optimizer = torch.optim.AdamW([expected], lr=1e-2, weight_decay=0.1, fused=True)
    optimizer.step()
    weight, residual = torch.empty_like(expected, dtype=dtype), torch.empty_like(expected, dtype=torch.int16)
    store_master(expected, weight, residual)
    weight.grad = expected.grad.to(dtype)
    state = {name: tensor.clone() for name, tensor in optimizer.state[expected].items()}
    state["step"] += 1
    optimizer.step()
    try:
        update_weight(weight, residual, state, optimizer.param_groups[0], found_inf=expected.new_zeros(()))
        torch.testing.assert_close(compute_master(weight, residual), expected, rtol=0, atol=1e-5)
    except Exception as error:  # building a kernel may fail in any way
        logger.warning("AdamW runs without its Triton kernel, which is slower: %s", error)
        return False
    return True


def _wrap_method(optimizer: Optimizer, name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(optimizer, name)

    def call_wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, method, *args, **kwargs)

    vars(call_wrapper).update(getattr(method, "__dict__", {}))  # a scheduler marks the `step` that it has wrapped
    setattr(optimizer, name, MethodType(call_wrapper, optimizer))  # and requires a bound method


def _split_into_chunks(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    chunks: list[list[Tensor]] = [[]]
    element_count = 0
    for parameter in parameters:
        if chunks[-1] and element_count + parameter.numel() > _CHUNK_ELEMENTS:
            chunks.append([])
            element_count = 0
        chunks[-1].append(parameter)
        element_count += parameter.numel()
    return chunks
