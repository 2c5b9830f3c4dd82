"""Attention as an operator that is opaque to the compiler.

A compiled graph takes only tensors, so the layout and the mask rule enter it as handles: CPU tensors that hold a key
of a registry. One graph then serves every pack, and the operator runs the same kernels as the eager path.
"""

from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_registry: "WeakValueDictionary[int, Any]" = WeakValueDictionary()
_registry_keys = count()


class Rules(NamedTuple):
    """How one layer attends."""

    visibility: Any  # an `attention.Visibility`
    scale: float
    dropout: float
    softcap: float | None
    sinks: Tensor | None


def create_handle(owner: Any) -> Tensor:
    """Return a tensor that identifies `owner` for as long as `owner` is alive."""
    key = next(_registry_keys)
    _registry[key] = owner
    return torch.full((), key, device="cpu")


def _resolve_handles(
    layout: Tensor, visibility: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> tuple[Any, Rules]:
    return _registry[layout.tolist()], Rules(_registry[visibility.tolist()], scale, 0.0, softcap, sinks)  # type: ignore[index]


def _run_forward(query: Tensor, key: Tensor, value: Tensor, *context: Any) -> tuple[Tensor, Tensor]:
    layout, rules = _resolve_handles(*context)
    layout.visibilities.add(rules.visibility)
    output, logsumexp = layout.run_forward(query, key, value, rules)
    return output.contiguous(), logsumexp.contiguous()


def _run_backward(
    grad_output: Tensor, output: Tensor, logsumexp: Tensor, query: Tensor, key: Tensor, value: Tensor, *context: Any
) -> list[Tensor]:
    layout, rules = _resolve_handles(*context)
    return [grad.contiguous() for grad in layout.run_backward(grad_output, output, logsumexp, query, key, value, rules)]


def _infer_forward_shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    token_count, head_count, _dim = query.shape
    output = query.new_empty(token_count, head_count, value.shape[2])
    return output, query.new_empty(head_count, token_count, dtype=torch.float32)


def _infer_backward_shapes(*arguments: Any) -> list[Tensor]:
    inputs = (*arguments[3:6], arguments[-1])
    return [tensor.new_empty(tensor.shape) for tensor in inputs if tensor is not None]


# `torch.library.custom_op` would add several Python wrappers to each call, and exclude autograd inside the operator.
_library = torch.library.Library("burnish", "FRAGMENT")
_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor layout, Tensor mask, float scale, float? cap, Tensor? sinks"
_library.define(f"attention({_INPUTS}) -> (Tensor, Tensor)")
_library.define(f"attention_backward(Tensor grad_output, Tensor output, Tensor logsumexp, {_INPUTS}) -> Tensor[]")
for _name, _kernel, _fake in (
    ("attention", _run_forward, _infer_forward_shapes),
    ("attention_backward", _run_backward, _infer_backward_shapes),
):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"burnish::{_name}", _fake, lib=_library)


class OpaqueAttention(torch.autograd.Function):
    """Takes and returns `[tokens, heads, dim]` tensors. `layout` and `visibility` are handles."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: Tensor,
        visibility: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        output, logsumexp = torch.ops.burnish.attention(query, key, value, layout, visibility, scale, softcap, sinks)
        ctx.save_for_backward(output, logsumexp, query, key, value, layout, visibility, sinks)
        ctx.scale, ctx.softcap = scale, softcap
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, sinks = ctx.saved_tensors
        grads = torch.ops.burnish.attention_backward(grad_output.contiguous(), *tensors, ctx.scale, ctx.softcap, sinks)
        return grads[0], grads[1], grads[2], None, None, None, None, None if sinks is None else grads[3]
