"""A stack of linear layers, quick at the sizes that control uses."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from threadpoolctl import threadpool_info
from torch import Tensor, nn

from burnish.control.networks.layer import Layer, Pullback
from burnish.control.spaces import Array
from burnish.ops import onednn

_WIDE_KERNELS = {"SkylakeX", "Cooperlake", "SapphireRapids"}  # those of OpenBLAS that use AVX-512
_FEW, _ZERO = 2048, np.float32(0)  # numbers, for which calling torch costs more than it saves

_Trace: TypeAlias = list[tuple[Array, Array]]  # each layer's inputs and weights


class Dense(Layer):
    """Linear layers with an activation between each two.

    The stack is one parameter. On a CPU it is computed by NumPy and differentiated by hand, with or without autograd
    around it.
    """

    def __init__(self, sizes: Sequence[int], activation: str = "relu", gain: float = 1.0) -> None:
        super().__init__()
        self.activation = activation
        shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(sizes)]
        ends = [0, *accumulate(rows * columns for rows, columns in shapes)]
        self._blocks = [(slice(*span), shape) for span, shape in zip(pairwise(ends), shapes, strict=True)]
        self.packed = nn.Parameter(torch.zeros(ends[-1]))
        self._views: tuple[int, list[tuple[Array, Array]]] = (0, [])
        *hidden, last = self.layers(self.packed.detach())
        for layer in hidden:
            nn.init.orthogonal_(layer[:-1], 2**0.5)
        nn.init.orthogonal_(last[:-1], gain)

    def layers(self, packed: Any) -> list[Any]:
        """Views of a tensor or an array, each `[inputs + 1, outputs]`. The last row is the bias."""
        return [packed[span].reshape(shape) for span, shape in self._blocks]

    @property
    def last_layer(self) -> Tensor:
        return self.layers(self.packed.detach())[-1]

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.is_cpu or torch.compiler.is_compiling():
            return self.by_torch(inputs)
        if torch.is_grad_enabled():
            return _Node.apply(inputs, self.packed, self)
        return self._by_numpy(inputs)[0]

    def traced(self, inputs: Tensor) -> tuple[Tensor, Pullback]:
        """For inputs on a CPU that need no gradient."""
        outputs, trace = self._by_numpy(inputs)
        return outputs, lambda slopes: {self.packed: self._backward(trace, slopes, to_inputs=False)[1]}

    def by_torch(self, inputs: Tensor) -> Tensor:
        for depth, layer in enumerate(self.layers(self.packed)):
            inputs = (getattr(inputs, self.activation)() if depth else inputs) @ layer[:-1] + layer[-1]
        return inputs

    def _arrays(self) -> list[tuple[Array, Array]]:
        """Views of each layer's weights and bias, kept until the parameter moves."""
        packed: Any = self._parameters["packed"]
        if self._views[0] != packed.data_ptr():
            self._views = packed.data_ptr(), [(each[:-1], each[-1]) for each in self.layers(packed.detach().numpy())]
        return self._views[1]

    def _by_numpy(self, inputs: Tensor) -> tuple[Tensor, _Trace]:
        given = inputs.numpy()
        rows, trace = self.on_rows(given.reshape(-1, given.shape[-1]))
        return torch.from_numpy(rows.reshape(*given.shape[:-1], -1)), trace

    def on_rows(self, rows: Array) -> tuple[Array, _Trace]:
        trace: _Trace = []
        for weight, bias in self._arrays():
            if trace and self.activation == "tanh":
                np.tanh(rows, out=rows)
            elif trace and rows.size < _FEW:
                np.maximum(rows, _ZERO, out=rows)
            elif trace:
                torch.from_numpy(rows).relu_()  # each library is several times faster than the other at its one
            trace.append((rows, weight))
            rows = _product(rows, weight)
            rows += bias
        return rows, trace

    def _backward(self, trace: _Trace, of_outputs: Tensor, to_inputs: bool) -> tuple[Tensor | None, Tensor]:
        given, of_packed = of_outputs.numpy(), np.empty(self._blocks[-1][0].stop, np.float32)
        slopes = given.reshape(-1, given.shape[-1])
        ones, of_layers = np.ones(len(slopes), np.float32), self.layers(of_packed)
        for depth in reversed(range(len(trace))):
            rows, weight = trace[depth]
            _product(rows.T, slopes, of_layers[depth][:-1])
            ones.dot(slopes, of_layers[depth][-1])
            if depth or to_inputs:
                slopes = _product(slopes, weight.T)
            if depth:
                slopes *= 1 - rows * rows if self.activation == "tanh" else rows > 0
        of_inputs = torch.from_numpy(slopes.reshape(*given.shape[:-1], -1)) if to_inputs else None
        return of_inputs, torch.from_numpy(of_packed)


@cache
def _large_product() -> float:
    """The multiplications from which oneDNN repays the cost of calling it, by its threads or by its wider kernels."""
    if not onednn.HAS_ONEDNN:
        return math.inf
    return 2**24 if any(each.get("architecture") in _WIDE_KERNELS for each in threadpool_info()) else 2**21


def _product(left: Array, right: Array, out: Array | None = None) -> Array:
    if left.size * right.shape[1] < _large_product():
        return left.dot(right, out)
    product = onednn.product(torch.from_numpy(left), torch.from_numpy(right.T)).numpy()
    if out is not None:
        out[:] = product
    return product


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed: Tensor, dense: Dense) -> Tensor:
        ctx.dense = dense
        outputs, ctx.trace = dense._by_numpy(inputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.dense._backward(ctx.trace, of_outputs, ctx.needs_input_grad[0]), None
