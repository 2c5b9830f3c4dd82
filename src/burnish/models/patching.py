"""Temporary changes to a model. Outside a step, it is an ordinary transformers model again."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

Forwards = Mapping[nn.Module, Callable[..., Any]]


def bind_forward(function: Callable[..., Any], *bound_args: Any) -> Callable[..., Any]:
    """Like `functools.partial`. Dynamo guards a partial `forward` by identity, so layers would share no graph."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*bound_args, *args, **kwargs)

    return forward


@contextmanager
def replaced_forwards(forwards: Forwards) -> Iterator[None]:
    """Replace `forward` on these instances. Their hooks, which shard and gather weights, still run."""
    previous = {module: module.forward for module in forwards if "forward" in module.__dict__}
    for module, forward in forwards.items():
        module.__dict__["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.__dict__["forward"]
        for module, forward in previous.items():
            module.__dict__["forward"] = forward


@contextmanager
def evaluating(model: nn.Module, modules: Iterable[nn.Module] | None = None) -> Iterator[None]:
    """Put `model` in evaluation mode. Pass a cached list of its `modules` to avoid a traversal."""
    training_modules = [module for module in modules or model.modules() if module.training]
    if training_modules:
        model.eval()
    try:
        yield
    finally:
        for module in training_modules:
            module.__dict__["training"] = True


@contextmanager
def hidden_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Unset `.grad`, so that no layer accumulates into it in place during a call of `torch.autograd.grad`."""
    gradients = [
        (parameter, parameter.grad) for parameter in parameters if parameter.is_leaf and parameter.grad is not None
    ]
    for parameter, _ in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
