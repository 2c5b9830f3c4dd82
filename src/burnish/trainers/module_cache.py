"""Traverse a model's module tree once for a run, and not several times in each step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from operator import attrgetter

from torch import nn


class ModuleCache:
    """The modules and parameters of `model`, as of now."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = list(model.modules())

    @cached_property
    def parameters(self) -> list[nn.Parameter]:
        return list(self.model.parameters())

    def set_training_mode(self) -> None:
        if not all(map(attrgetter("training"), self.modules)):
            self.model.train()

    @contextmanager
    def serving_zero_grad(self) -> Iterator[None]:
        """`Trainer` calls `model.zero_grad()` after each step, and has no method to override for it."""
        vars(self.model)["zero_grad"] = partial(_zero_grad, self.model, self.parameters)
        try:
            yield
        finally:
            del vars(self.model)["zero_grad"]


def _zero_grad(model: nn.Module, parameters: Sequence[nn.Parameter], set_to_none: bool = True) -> None:
    if not set_to_none:
        type(model).zero_grad(model, set_to_none=False)
        return
    for parameter in parameters:
        parameter.grad = None
