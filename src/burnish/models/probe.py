"""Find out from a model's behaviour which shortcuts leave its results unchanged."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from burnish.data.sample import Ints, Sample
from burnish.data.tree import PrefixTree
from burnish.models.attention import tree_attention_enabled
from burnish.models.head import Head, is_classifier
from burnish.models.layout import Layout
from burnish.models.patching import evaluating
from burnish.models.tree_attention import tree_inputs
from burnish.models.vision import read_per_token
from burnish.ops.softmax import LogitTransform

_SMALL, _HUGE = 2.0**-10, 2.0**20


@dataclass(frozen=True)
class Traits:
    head: Head | None  # None if only the model can compute its logits
    obstacle: str | None = None  # why it cannot run on a tree
    ignores_padding: bool = True


def probe(
    call: Callable[..., Any], model: PreTrainedModel, device: torch.device, exact: bool, pictured: Sample | None = None
) -> Traits:
    """Run a few tiny forward passes through `call`, which wraps `model`.

    `exact` says that it computes in fp32. `pictured` is a sample with an image, if the model will get any.
    """
    # Three rows with one prefix and 29 nodes in all: a length that nothing else in a model has.
    vocabulary = model.config.get_text_config().vocab_size
    prefix, *tails = np.split(np.arange(3, 32) % vocabulary, [4, 13, 21])
    rows = [np.concatenate([prefix, tail]) for tail in tails]
    tree = PrefixTree.build(rows)
    _, middle, last = sorted(range(3), key=lambda row: tree.paths[row][-1])
    tolerance = 1e-4 if exact else 5e-2

    with torch.no_grad(), evaluating(model):
        alone = Layout.rows([rows[last]], device).inputs
        module = _classifier_head(call, model, alone) if is_classifier(model) else model.get_output_embeddings()
        head, hidden = (None, None) if module is None else _observe_plain_row(call, module, alone)
        if is_classifier(model) and module is not None:
            head = Head(module, model.config.num_labels, LogitTransform())
        try:
            if module is None or hidden is None:
                raise NotImplementedError("it has no separate output head")
            poisoned = tree.paths[middle][len(prefix) :]
            on_tree = _observe_tree(call, model, module, tree, poisoned, device)
            if not on_tree[0, tree.paths[last]].isfinite().all():
                raise NotImplementedError("it mixes tokens outside attention")
            if not _agree(on_tree[0, tree.paths[last]], hidden[0], tolerance):
                raise NotImplementedError("its outputs differ on a tree")
            if pictured is not None:
                _try_images_on_tree(call, model, module, pictured, device, tolerance)
            return Traits(head)
        except torch.OutOfMemoryError:
            raise
        except NotImplementedError as error:
            obstacle = str(error)
        except Exception as error:  # a model may fail on foreign inputs in any way at all
            obstacle = f"it does not take a custom attention function ({type(error).__name__})"

        padded = Layout.rows([rows[last], tree.tokens], device).inputs
        expected, found = (torch.atleast_2d(call(**inputs, use_cache=False)["logits"][0]) for inputs in (alone, padded))
    return Traits(head, obstacle, ignores_padding=_agree(found[: len(expected)], expected, tolerance))


def _classifier_head(call: Callable[..., Any], model: nn.Module, inputs: dict[str, Any]) -> nn.Module | None:
    """The module whose output is the logits of each token, of which the model may keep the last."""
    outputs: list[tuple[nn.Module, Any]] = []
    with ExitStack() as stack:
        for module in model.children():
            stack.enter_context(module.register_forward_hook(lambda each, _, output: outputs.append((each, output))))
        logits = call(**inputs, use_cache=False)["logits"]
    module, output = outputs[-1]
    if not (isinstance(output, Tensor) and output.shape[:-1] == inputs["input_ids"].shape):
        return None
    return module if torch.equal((output if logits.dim() == 3 else output[:, -1]).to(logits), logits) else None


def _observe_plain_row(
    call: Callable[..., Any], module: nn.Module, inputs: dict[str, Any]
) -> tuple[Head | None, Tensor | None]:
    """Feed known values out of the head to see what the model does to them. Also returns the head's input."""
    seen: list[tuple[Tensor, Tensor]] = []

    def plant(_module: nn.Module, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        planted = output.float().clone()
        ramp = torch.linspace(-1, 1, output.shape[-1], device=output.device)
        planted[..., -3:, :] = torch.stack([40 * ramp, _HUGE * ramp.sign(), _SMALL * ramp])
        seen.append((arguments[0], planted.clone()))
        return planted

    with module.register_forward_hook(plant):
        logits = call(**inputs, use_cache=False)["logits"]
    if len(seen) != 1:
        return None, None
    hidden, planted = seen[0]
    if logits.shape != planted.shape or hidden.dim() != 3:
        return None, hidden

    scale, saturated = logits[0, -1, -1].item() / _SMALL, logits[0, -2, -1].item()
    transform = LogitTransform(scale, cap=saturated if 0 < saturated < 0.5 * scale * _HUGE else None)
    fits = torch.allclose(transform(planted), logits.to(planted), rtol=1e-4, atol=1e-6)
    return Head(module, logits.shape[-1], transform) if fits else None, hidden


def _observe_tree(
    call: Callable[..., Any],
    model: PreTrainedModel,
    head: nn.Module,
    tree: PrefixTree,
    poisoned: Ints,
    device: torch.device,
) -> Tensor:
    """The head's input on a tree in which one branch is NaN, so that any leak shows at any precision."""
    seen: list[tuple[Tensor, bool]] = []
    inputs, watch = tree_inputs(tree, device, isolates_nan=True), _CountingWatch(len(tree))

    def poison(_module: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, torch.from_numpy(poisoned).to(embeddings.device), torch.nan)

    with (
        tree_attention_enabled(model.config),
        model.get_input_embeddings().register_forward_hook(poison),
        head.register_forward_pre_hook(lambda _, inputs: seen.append((inputs[0], watch.counted))),
        watch,
    ):
        call(**inputs, use_cache=False)
    hidden, counted = seen[0]
    if counted or hidden.shape[:2] != (1, len(tree)):
        raise NotImplementedError("it numbers tokens itself, and not by their position ids")
    return hidden


def _try_images_on_tree(
    call: Callable[..., Any],
    model: PreTrainedModel,
    head: nn.Module,
    row: Sample,
    device: torch.device,
    tolerance: float,
) -> None:
    assert row.images is not None
    if names := read_per_token(model, row.images):
        raise NotImplementedError(f"it treats the tokens of images apart, by their {names[0]}")
    seen: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, row.images.end :])):
        call(**Layout.rows([row.input_ids], device, [row.images]).inputs, use_cache=False)
        with tree_attention_enabled(model.config):
            call(**Layout.tree([row.input_ids], device, [row.images]).inputs, use_cache=False)
    if not _agree(seen[1], seen[0], tolerance):
        raise NotImplementedError("its outputs after an image differ on a tree")


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Compares `[tokens, features]` by the median, because rounding can send a single token to another expert."""
    if found.shape != expected.shape:
        return False
    return bool(((found - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)).median() <= tolerance)


class _CountingWatch(TorchFunctionMode):
    """Notices a model counting along the input, which may matter only in packs far longer than the probe."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length, self.counted = length, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.counted |= func is torch.arange and len(result) == self.length
        return result
