"""The divergence of a student's distribution from a teacher's, with no temporary of the logits' size."""

from typing import Any

import torch
from torch import Tensor

from burnish.ops.softmax import LogitTransform, blocks

_LOG_OF_ZERO = -1e30  # finite, so that a token which neither allows adds 0


def divergences(logits: Tensor, transform: LogitTransform, teacher_logits: Tensor, beta: float) -> Tensor:
    """From two `[tokens, vocabulary]` to fp32 `[tokens, 2]`: the divergence, and the student's entropy.

    `beta` is 0 for KL(teacher | student), 1 for the reverse, and between for the generalised Jensen-Shannon
    divergence. `transform` applies to the student's `logits`, which are overwritten.
    """
    return _Divergences.apply(logits.contiguous(), transform, teacher_logits.to(logits.device), beta)


class _Divergences(torch.autograd.Function):
    """The gradient is made at once and takes the logits' place, so the teacher's need not be kept."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, transform: LogitTransform, teacher_logits: Tensor, beta: float) -> Tensor:
        results = []
        with torch.autocast(logits.device.type, enabled=False):
            for raw, taught in blocks(logits.detach(), teacher_logits):
                own = transform(raw.float())
                result, gradient = _compare(_log_softmax(own), _log_softmax(taught.float()), beta)
                results.append(result)
                if ctx.needs_input_grad[0]:
                    raw.copy_(transform.through_cap(gradient, own))
        ctx.save_for_backward(logits)
        ctx.scale = transform.scale
        return torch.cat(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        return gradient.detach().mul_(grad[:, :1] * ctx.scale), None, None, None


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).clamp_(min=_LOG_OF_ZERO)


def _compare(own: Tensor, taught: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """From log-probs, which it overwrites, to the two results and the divergence's gradient for the logits."""
    probabilities = own.exp()
    entropy = -torch.linalg.vecdot(probabilities, own)
    if beta == 0:
        wanted = taught.exp()
        return torch.stack([torch.linalg.vecdot(wanted, taught.sub_(own)), entropy], 1), probabilities.sub_(wanted)
    goal, weight, of_teacher = taught, 1.0, torch.zeros_like(entropy)
    if beta < 1:
        wanted, weight = taught.exp(), 1 - beta
        goal = torch.lerp(probabilities, wanted, beta).clamp_(min=torch.finfo(own.dtype).tiny).log_()
        of_teacher = beta * torch.linalg.vecdot(wanted, taught.sub_(goal))
    terms = own.sub_(goal).mul_(probabilities)
    of_student = terms.sum(-1)
    gradient = terms.addcmul_(probabilities, of_student[:, None], value=-1).mul_(weight)
    return torch.stack([of_teacher + weight * of_student, entropy], 1), gradient
