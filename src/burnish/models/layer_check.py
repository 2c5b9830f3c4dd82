"""Compare a compiled layer's outputs and gradients with those of the eager layer, on the inputs that it really gets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from burnish.models.patching import hidden_gradients

LayerCall = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_FULL_PRECISION_TOLERANCE = 2e-3  # allows for TF32
_HALF_PRECISION_TOLERANCE = 5e-2


class LayerMismatchError(ArithmeticError):
    """A compiled layer's results differ from the eager layer's by more than rounding."""


def check_compiled_layer(
    layer: nn.Module, run_compiled: LayerCall, run_eager: LayerCall, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Raise `LayerMismatchError` unless both calls agree. Gradients and random states are left unchanged."""
    hidden_states = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)).detach()
    is_half = hidden_states.element_size() == 2 or torch.is_autocast_enabled(hidden_states.device.type)
    tolerance = _HALF_PRECISION_TOLERANCE if is_half else _FULL_PRECISION_TOLERANCE
    # The eager call is the last, so that a key-value cache is left with its values.
    actual_outputs, actual_grads = _run_both_passes(layer, run_compiled, args, kwargs, hidden_states.device)
    expected_outputs, expected_grads = _run_both_passes(layer, run_eager, args, kwargs, hidden_states.device)

    for index, (actual, expected) in enumerate(zip(actual_outputs, expected_outputs, strict=True)):
        # The residual stream can be far larger than the layer's contribution, and would hide an error in it.
        contribution = expected - hidden_states if expected.shape == hidden_states.shape else expected
        rounding = torch.finfo(expected.dtype).eps * _compute_norm(expected)
        _compare(f"output {index}", actual, expected, tolerance * _compute_norm(contribution) + rounding)
    norms = {name: _compute_norm(grad) for name, grad in expected_grads.items()}
    # Some gradients, such as that of a key's bias, are zero except for rounding.
    min_norm = 0.01 * max(norms.values(), default=0.0)
    for name, expected in expected_grads.items():
        _compare(f"the gradient of {name}", actual_grads[name], expected, tolerance * max(norms[name], min_norm))


def _run_both_passes(
    layer: nn.Module, run_layer: LayerCall, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
) -> tuple[list[Tensor], dict[str, Tensor]]:
    args, kwargs = tree_map_only(Tensor, _copy_input, (args, kwargs))
    inputs = {f"input {index}": x for index, x in enumerate(tree_leaves((args, kwargs))) if isinstance(x, Tensor)}
    sources = {name: x for name, x in (inputs | dict(layer.named_parameters())).items() if x.requires_grad}
    layout = kwargs["tree_layout"]
    call_index = layout.call_index
    try:
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            # An enclosing activation checkpoint must not count these saved tensors as its own.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
            hidden_gradients(sources.values()),
        ):
            outputs = [leaf for leaf in tree_leaves(run_layer(args, kwargs)) if isinstance(leaf, Tensor)]
            return [output.detach() for output in outputs], _compute_gradients(outputs, sources, device)
    finally:
        layout.call_index = call_index


def _copy_input(tensor: Tensor) -> Tensor:
    """A layer may change its input in place. A clone of an expanded tensor would have other strides."""
    return (tensor.detach().clone() if tensor.is_contiguous() else tensor.detach()).requires_grad_(tensor.requires_grad)


def _compute_gradients(outputs: list[Tensor], sources: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    outputs = [output for output in outputs if output.requires_grad]
    if not (outputs and torch.is_grad_enabled()):
        return {}
    generator = torch.Generator(device).manual_seed(0)
    # Small, so that sums over all tokens do not overflow in fp16.
    grad_outputs = [torch.empty_like(output).normal_(std=2**-6, generator=generator) for output in outputs]
    with torch.autocast(device.type, enabled=False):
        grads = torch.autograd.grad(outputs, list(sources.values()), grad_outputs, materialize_grads=True)
    return dict(zip(sources, grads, strict=True))


def _compute_norm(tensor: Tensor) -> float:
    return tensor.float().nan_to_num(0, 0, 0).norm().item()


def _compare(name: str, actual: Tensor, expected: Tensor, max_error: float) -> None:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        raise LayerMismatchError(
            f"{name} is {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
        )
    # Where the eager result is not finite, the inputs are at fault and the step will be skipped.
    error = (actual.float() - expected.float()).where(expected.isfinite(), 0).norm().item()
    if not error <= max_error:
        raise LayerMismatchError(
            f"{name} differs from the eager layer's by {error:.3g}, expected at most {max_error:.3g}"
        )
