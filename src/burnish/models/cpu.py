"""Faster fp32 layers for x86 CPUs."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.models.lora import forward_in_one_pass, is_lora, is_plain_lora
from burnish.models.patching import Forwards, bind_forward
from burnish.ops.onednn import HAS_ONEDNN, add_product, product, transposed

SMALLEST_WEIGHT = 2**16  # below this, generating a kernel for each new shape costs more than it saves


def cpu_forwards(model: nn.Module, is_autocast: bool) -> Forwards:
    """Replacements for the `forward` of the layers that gain from one."""
    if not HAS_ONEDNN:
        return {}
    forwards: dict[type, Any] = {nn.Embedding: _embedding}
    if not is_autocast:
        forwards |= {nn.Linear: _linear, Conv1D: _linear}
        forwards |= {type(module): _lora for module in model.modules() if is_lora(module)}
    return {
        module: bind_forward(forwards[type(module)], module)
        for module in model.modules()
        if type(module) in forwards and "forward" not in vars(module)
    }


def _takes_gradient_in_place(weight: Tensor) -> bool:
    """A hook, such as one that freezes some rows, must be given the gradient as usual."""
    return weight.grad is not None and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _embedding(module: nn.Embedding, ids: Tensor) -> Tensor:
    """A sparse gradient is added to the dense one in place, without first filling a vocabulary of zeros."""
    weight = module.weight
    sparse = module.sparse or (_takes_gradient_in_place(weight) and not module.scale_grad_by_freq)
    options = (module.padding_idx, module.max_norm, module.norm_type, module.scale_grad_by_freq, sparse)
    return nn.functional.embedding(ids, weight, *options)


def _is_plain_fp32(weight: Any, inputs: Tensor) -> bool:
    return (
        type(weight) is nn.Parameter
        and inputs.numel() > 0
        and weight.dtype == inputs.dtype == torch.float32
        and inputs.is_cpu
        and not torch.is_autocast_enabled("cpu")
    )


def _linear(module: Any, inputs: Tensor) -> Tensor:
    if _is_plain_fp32(module.weight, inputs) and module.weight.numel() >= SMALLEST_WEIGHT:
        accumulates = not torch.compiler.is_dynamo_compiling()  # a graph returns its gradients
        return _Linear.apply(inputs, module.weight, module.bias, isinstance(module, Conv1D), accumulates)
    return type(module).forward(module, inputs)


def _lora(module: Any, inputs: Tensor, *more: Any, **named: Any) -> Tensor:
    is_usual = (
        not (more or named or torch.compiler.is_dynamo_compiling()) and inputs.dim() > 1 and is_plain_lora(module)
    )
    if is_usual and all(_is_plain_fp32(weight, inputs) and weight.numel() for weight in module.parameters()):
        return forward_in_one_pass(module, inputs)
    return type(module).forward(module, inputs, *more, **named)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, is_conv1d: bool, accumulates: bool
    ) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.is_conv1d, ctx.parameter = is_conv1d, weight if accumulates else None
        return product(inputs, weight.T if is_conv1d else weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        grad = grad.contiguous()
        rows = grad.flatten(0, -2)
        grad_inputs = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_inputs = product(grad, weight if ctx.is_conv1d else weight.T)
        if ctx.needs_input_grad[1]:
            factors = (rows, inputs.flatten(0, -2).contiguous())
            left, right = reversed(factors) if ctx.is_conv1d else factors
            if ctx.parameter is not None and _takes_gradient_in_place(ctx.parameter):
                add_product(ctx.parameter.grad, left, right)
            else:
                grad_weight = product(transposed(left), right.T)
        if ctx.needs_input_grad[2]:
            grad_bias = rows.sum(0)
        return grad_inputs, grad_weight, grad_bias, None, None
