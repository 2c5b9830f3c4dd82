"""Everything that training reads from a row of logits, in one pass and with no temporary of their size."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.ops.triton_support import can_run_triton

_BLOCK_ELEMENTS = {"cpu": 2**19}  # small enough for the passes over a block to stay in cache
_DEFAULT_BLOCK_ELEMENTS = 2**25


class LogitTransform(NamedTuple):
    """What a model does to its head's output: `cap * tanh(scale * x / cap)`, or `scale * x` with no cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return (logits * (self.scale / self.cap)).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits * self.scale

    def through_cap(self, gradient: Tensor, transformed: Tensor) -> Tensor:
        """Take a gradient back through the cap, in place. That leaves `scale` to apply."""
        return gradient if self.cap is None else gradient.mul_(1 - (transformed / self.cap).square_())

    def at(self, temperature: float) -> "LogitTransform":
        """This, and then division by `temperature`."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)


class Summary(NamedTuple):
    """One value per scored token. Gradients flow through `logps`, `mean_logp` and `entropy`."""

    logps: Tensor
    mean_logp: Tensor  # over the vocabulary, for label smoothing
    mean_logit: Tensor
    entropy: Tensor
    log_collision: Tensor  # log of the sum of squared probabilities
    is_top1: Tensor


def summarise(logits: Tensor, targets: Tensor, transform: LogitTransform, statistics: bool = True) -> Tensor:
    """From `[tokens, vocabulary]` logits and `[tokens]` targets to fp32 `[tokens, len(Summary._fields)]`.

    Without `statistics`, only the log-probs are meaningful. The backward pass overwrites `logits`.
    """
    return _Summarise.apply(logits.contiguous(), targets.to(logits.device), transform, statistics)


class _Summarise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, transform: LogitTransform, statistics: bool) -> Tensor:
        if can_run_triton(logits.device):
            from burnish.ops import softmax_triton

            summary, ctx.normaliser = softmax_triton.summarise(logits, targets, *transform)
        else:
            with torch.autocast(logits.device.type, enabled=False):
                summary = torch.cat(
                    [_summarise_block(raw, ids, transform, statistics) for raw, ids in blocks(logits, targets)]
                )
        ctx.save_for_backward(logits, targets)
        ctx.transform, ctx.entropy = transform, Summary(*summary.unbind(1)).entropy.clone()
        return summary

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        logits, targets = ctx.saved_tensors
        logits, of = logits.detach(), Summary(*grad.unbind(1))
        # The gradient is `(a + b * log p) * p + c`, plus `d` at the target.
        of_mass = -(of.logps + of.mean_logp + of.entropy * ctx.entropy)
        terms = torch.stack([of_mass, -of.entropy, of.mean_logp / logits.shape[1], of.logps], dim=1)
        terms *= ctx.transform.scale
        if can_run_triton(logits.device):
            from burnish.ops import softmax_triton

            softmax_triton.overwrite_with_gradient(logits, targets, ctx.normaliser, terms, *ctx.transform)
        else:
            of_entropy = bool(of.entropy.any())
            for block, block_targets, block_terms in blocks(logits, targets, terms):
                block.copy_(_block_gradient(block, block_targets, block_terms, ctx.transform, of_entropy))
        return logits, None, None, None


def blocks(logits: Tensor, *others: Tensor) -> "zip[tuple[Tensor, ...]]":
    rows = max(2, _BLOCK_ELEMENTS.get(logits.device.type, _DEFAULT_BLOCK_ELEMENTS) // logits.shape[1])
    if logits.is_cpu:
        rows = max(rows, torch.get_num_threads())  # softmax gives each thread whole rows
    return zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True)


def _summarise_block(raw: Tensor, targets: Tensor, transform: LogitTransform, statistics: bool) -> Tensor:
    logits = transform(raw.float())
    logps = logits.log_softmax(-1)
    target_logps = logps.gather(1, targets[:, None])[:, 0]
    if not statistics:
        return target_logps[:, None].expand(-1, len(Summary._fields))
    probabilities = logits.softmax(-1)
    mean_logp = logps.mean(-1)
    is_top1 = target_logps == logps.amax(-1)
    if raw.element_size() < 4:  # half precision has ties, and only the first of them counts
        is_top1 = logits.argmax(-1) == targets
    summary = Summary(
        logps=target_logps,
        mean_logp=mean_logp,
        mean_logit=mean_logp + logits.gather(1, targets[:, None])[:, 0] - target_logps,
        entropy=-logps.mul_(probabilities).nansum(-1),
        log_collision=2 * torch.linalg.vector_norm(probabilities, dim=-1).log(),
        is_top1=is_top1.float(),
    )
    return torch.stack(summary, dim=1)


def _block_gradient(raw: Tensor, targets: Tensor, terms: Tensor, transform: LogitTransform, of_entropy: bool) -> Tensor:
    logits = transform(raw.float())
    factor, of_log, constant, at_target = terms.split(1, dim=1)
    if of_entropy:
        factor = logits.log_softmax(-1).nan_to_num_(neginf=0.0).mul_(of_log).add_(factor)
    gradient = logits.softmax(-1).mul_(factor).add_(constant).scatter_add_(1, targets[:, None], at_target)
    return transform.through_cap(gradient, logits)
