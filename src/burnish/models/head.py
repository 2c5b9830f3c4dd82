"""The output head, applied in chunks and only where a token is scored.

The work happens inside the model's own forward pass and leaves through its outputs, because that is
where DDP, FSDP and DeepSpeed gather the head's weights and attach their backward hooks.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from burnish.data.sample import Ints
from burnish.models.patching import hidden_gradients, replaced_forwards
from burnish.ops.softmax import LogitTransform, Summary, summarise
from burnish.ops.transfer import copy_to_device

_CHUNK_ELEMENTS = {"cpu": 2**25}
_DEFAULT_CHUNK_ELEMENTS = 2**28
_DISTILLATION_COPIES = 6  # the size of the student's logits, the teacher's and their fp32 temporaries, over the first


class Lesson(Protocol):
    """Other distributions, to compare the model's with."""

    kinds: Ints  # for each scored token of the pack's samples; those of two kinds never share a result

    def compare(self, logits: Tensor, transform: LogitTransform, tokens: Ints) -> Tensor:
        """The scores of the scored tokens that have these indices."""


@dataclass(frozen=True)
class Needs:
    """What is wanted besides log-probs."""

    statistics: bool = False  # the rest of `Summary`
    experts_per_token: int | None = None  # set to get `Scores.expert_usage`
    temperature: float = 1.0
    hidden_states: bool = False  # in their place: the head's input, or the logits if the head is not known
    # Set if the loss is a constant times the sum of this function's results over all scored tokens.
    token_loss: Callable[[Summary], Tensor] | None = None

    @property
    def model_arguments(self) -> dict[str, bool]:
        return {"use_cache": False} | ({"output_router_logits": True} if self.experts_per_token else {})


@dataclass(frozen=True)
class Targets:
    """What to score in a pack whose inputs are `[rows, width]`."""

    width: int
    nodes: Tensor  # flat indices of the predicting positions
    labels: Tensor
    origins: Ints  # their indices among the scored tokens of the pack's samples
    multiplicities: Ints  # how many of those tokens each stands for
    needs: Needs
    lesson: Lesson | None

    def summarise(self, logits: Tensor, transform: LogitTransform, chunk: slice = slice(None)) -> Tensor:
        transform = transform.at(self.needs.temperature)
        if self.lesson is not None:
            return self.lesson.compare(logits, transform, self.origins[chunk])
        return summarise(logits, self.labels[chunk], transform, self.needs.statistics)

    def select(self, states: Tensor) -> Tensor:
        # Prompt tuning puts virtual tokens in front of the inputs.
        return states[:, -self.width :].flatten(0, 1).index_select(0, self.nodes.to(states.device))


@dataclass(frozen=True)
class Head:
    """A head whose effect on the logits is known."""

    module: nn.Module
    width: int
    transform: LogitTransform


@contextmanager
def summarising(
    model: nn.Module, head: Head | None, targets: Targets, max_logits: float
) -> Iterator[Callable[[Any], Tensor]]:
    """Inside this, `model` outputs its targets' summary and any router logits. Yields what reads the summary.

    A classifier's summary is its logits. With no `head`, the model computes whole logits first. At most
    `max_logits` logits, or one chunk, are kept for the backward pass.
    """
    stages: list[Tensor] = []  # the summary as computed, then as the head's hooks passed it on
    forward, classifies = model.forward, is_classifier(model)

    def with_summary(*args: Any, **kwargs: Any) -> dict[str, Any]:
        outputs = forward(*args, **kwargs)
        if head is None:
            as_they_are = classifies or targets.needs.hidden_states
            stages.append((_select_logits if as_they_are else summarise_logits)(outputs["logits"], targets))
        return {"summary": stages[-1], "router_logits": outputs.get("router_logits")}

    def read(outputs: Any) -> Tensor:
        # FSDP rounds outputs to its own precision. Take the gradient's way through it, but the values from before.
        passed = outputs["summary"].float()
        summary = stages[0].detach().to(passed.device) + (passed - passed.detach())
        stages.clear()
        return summary

    with ExitStack() as stack:
        stack.enter_context(replaced_forwards({model: with_summary}))  # not a hook, which PEFT may pass by
        if head is not None:
            project = head.module.forward
            stand_in_shape = (-1, targets.width if classifies else 1, head.width)

            def summarise_hidden(hidden: Tensor) -> Tensor:
                if targets.needs.hidden_states:
                    stages.append(targets.select(hidden).float())
                elif classifies:
                    stages.append(project(targets.select(hidden)).float())
                else:
                    stages.append(_summarise_in_chunks(project, hidden, head, targets, max_logits))
                return stages[-1]

            def set_aside(_module: nn.Module, inputs: Any, summary: Tensor) -> Tensor:
                stages.append(summary)
                # For the model to scale, cap or pool, to no effect.
                return summary.new_zeros(len(inputs[0]), 1, 1).expand(stand_in_shape).contiguous()

            stack.enter_context(replaced_forwards({head.module: summarise_hidden}))
            stack.enter_context(head.module.register_forward_hook(set_aside))
        yield read


def is_classifier(model: Any) -> bool:
    """Whether it gives a few numbers for a sequence or token, as reward and value models do."""
    return not model.can_generate() and model.get_output_embeddings() is None


def classifies_tokens(model: Any) -> bool:
    return type(model).__name__.endswith("ForTokenClassification")


def summarise_logits(logits: Tensor, targets: Targets) -> Tensor:
    return targets.summarise(targets.select(logits), LogitTransform())


def _select_logits(logits: Tensor, targets: Targets) -> Tensor:
    """A model that pools gives one output for a row, which then has one scored token."""
    return (targets.select(logits) if logits.dim() == 3 else logits[targets.nodes // targets.width]).float()


def _summarise_in_chunks(
    project: Callable[[Tensor], Tensor], hidden: Tensor, head: Head, targets: Targets, max_logits: float
) -> Tensor:
    def score(states: Tensor, chunk: slice) -> Tensor:
        return targets.summarise(project(states), head.transform, chunk)

    states = targets.select(hidden)
    logits_fit = len(states) * head.width * (1 if targets.lesson is None else _DISTILLATION_COPIES) <= max_logits
    if logits_fit and not states.is_cpu:  # each further chunk would add a pass over the weight's gradient
        return score(states, slice(None))
    rows = max(1, _CHUNK_ELEMENTS.get(hidden.device.type, _DEFAULT_CHUNK_ELEMENTS) // head.width)
    full, remainder = divmod(len(states), rows)
    sizes = [remainder] * (remainder > 0 or full == 0) + [rows] * full
    chunks = list(starmap(slice, pairwise(accumulate(sizes, initial=0))))
    if logits_fit or len(chunks) == 1 or not torch.is_grad_enabled():
        return torch.cat(list(map(score, states.split(sizes), chunks)))
    parameters = [parameter for parameter in head.module.parameters() if parameter.requires_grad]
    # A hook must see a gradient once, with its final scale. Several gradients would arrive in another order than on
    # a rank whose logits fit, which DeepSpeed cannot take.
    is_plain = len(parameters) <= 1 and not any(parameter._backward_hooks for parameter in parameters)
    if targets.needs.token_loss is not None and is_plain:
        return _SummaryWithGradient.apply(score, chunks, targets, states, *parameters)
    *earlier, last = zip(states.split(sizes), chunks, strict=True)
    # Only the last chunk's logits wait for the backward pass. The others are computed again there.
    return torch.cat([*(checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier), score(*last)])


class _SummaryWithGradient(torch.autograd.Function):
    """Takes each chunk's gradient of `Needs.token_loss` in the forward pass, so logits are not kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        score: Callable[[Tensor, slice], Tensor],
        chunks: list[slice],
        targets: Targets,
        states: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        assert targets.needs.token_loss is not None
        multiplicities = copy_to_device(targets.multiplicities, states.device)
        grad_states = torch.empty_like(states)
        grad_parameters = [torch.zeros_like(parameter) for parameter in parameters]
        summaries, grad_summaries = [], []
        for chunk in chunks:
            chunk_states = states[chunk].detach().requires_grad_()
            with torch.enable_grad(), hidden_gradients(parameters):
                summary = score(chunk_states, chunk)
                loss = (targets.needs.token_loss(Summary(*summary.unbind(1))) * multiplicities[chunk]).sum()
                with torch.autocast(states.device.type, enabled=False):
                    sources = (summary, chunk_states, *parameters)
                    grad_summary, grad_states[chunk], *grads = torch.autograd.grad(
                        loss, sources, materialize_grads=True
                    )
            for total, grad in zip(grad_parameters, grads, strict=True):
                total.add_(grad)
            summaries.append(summary.detach())
            grad_summaries.append(grad_summary)
        ctx.save_for_backward(torch.cat(grad_summaries), grad_states, *grad_parameters)
        return torch.cat(summaries)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_summary, *grads = ctx.saved_tensors
        # `grad_output` is a multiple of `grad_summary`: by the loss's divisor, and by any loss scale.
        scale = (grad_output * grad_summary).sum() / grad_summary.square().sum().clamp(min=1e-30)
        return None, None, None, *(grad * scale for grad in grads)
