"""The attention implementation that Burnish registers with transformers. A layout does the work."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import causal_mask_function

from burnish.models.attention_op import OpaqueAttention, Rules, create_handle

_NAME, _UNCAPPED_NAME = "burnish_tree", "burnish_tree_uncapped"
_POSITION_ARGUMENTS = {"position_ids", "cache_position"}  # reach attention, but were applied before it


class Visibility:
    """Stands in for a layer's mask: the model's own rule, to be asked about true positions."""

    def __init__(
        self,
        mask_function: Callable[..., Tensor] = causal_mask_function,
        local_size: int | None = None,
        use_vmap: bool = False,
        device: torch.device | str = "cpu",
        **_: Any,
    ) -> None:
        if use_vmap or (local_size is None and mask_function is not causal_mask_function):
            raise NotImplementedError("its attention mask is neither causal, sliding nor chunked")
        self._rule, self._local_size, self._device = mask_function, local_size, device
        self._biases: dict[tuple[Any, ...], Tensor] = {}
        self.handle = create_handle(self)

    def is_causal(self, keys: float = math.inf) -> bool:
        return self._local_size is None or keys <= self._local_size

    def _allows(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        first = torch.zeros((), dtype=torch.long, device=self._device)
        return self._rule(first, first, query_positions.to(self._device), key_positions.to(self._device))

    @cached_property
    def window(self) -> int | None:
        """How many keys a query sees, if the rule is a sliding window."""
        size = self._local_size
        if size is None:
            return None
        # Scalar CPU tensors combine with those on any device, and a sliding window then causes no synchronization.
        zero, one, position = torch.tensor([0, 1, size], device="cpu")
        is_visible = [bool(self._rule(zero, zero, position, key_position)) for key_position in (zero, one)]
        return size if is_visible == [False, True] else None

    def first_visible(self, positions: Tensor) -> Tensor:
        """The position of the earliest key that each query sees."""
        if self._local_size is None:
            return torch.zeros_like(positions)
        earlier = positions[:, None] - torch.arange(self._local_size, device=positions.device)
        return positions + 1 - (self._allows(positions[:, None], earlier) & (earlier >= 0)).sum(-1)

    def bias(self, queries: int, keys: int, like: Tensor) -> Tensor:
        """The additive `[queries, keys]` mask of a branch. Layers of a kind share it."""
        entry = (queries, keys, like.dtype, like.device)
        if entry not in self._biases:
            positions = torch.arange(keys)
            allowed = self._allows(positions[-queries:, None], positions[None]).to(like.device)
            self._biases[entry] = like.new_zeros(queries, keys).masked_fill_(~allowed, -torch.inf)
        return self._biases[entry]


class AttentionLayout(ABC):
    """Knows which keys each token of the input reads. It travels down the model as a keyword argument."""

    def __init__(self) -> None:
        self.handle = create_handle(self)
        self.causal_visibility = Visibility()  # for a layer that gets no mask
        self.visibilities: set[Visibility] = set()  # keeps their handles valid for the backward pass
        self.call_index = 0  # of the next attention call, for layouts that keep a cache for each

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        """Takes and gives `[tokens, heads, dim]`."""

    def run_forward(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
        """`attend` for a compiled layer. Also returns `[heads, tokens]` fp32 values that `run_backward` receives."""
        unused = query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)
        return self.attend(query, key, value, rules), unused

    def run_backward(
        self,
        grad_output: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rules: Rules,
    ) -> Sequence[Tensor]:
        """Return the gradients of `query`, `key`, `value` and any sinks."""
        raise NotImplementedError(f"{type(self).__name__} has no backward pass")


def model_inputs(tokens: Tensor, positions: Tensor, layout: AttentionLayout) -> dict[str, Any]:
    """A model's keyword arguments for these `[tokens]` tensors."""
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        # Without a mask, transformers would read each restart of the positions as a new sequence.
        "attention_mask": torch.ones_like(tokens)[None],
        "tree_layout": layout,
    }


@contextmanager
def tree_attention_enabled(config: PreTrainedConfig) -> Iterator[None]:
    settings = [(each, each._attn_implementation) for each in (config, config.get_text_config())]
    # The model's own SDPA attention leaves out the soft cap, and results must equal the model's.
    name = _UNCAPPED_NAME if settings[-1][1] in ("sdpa", _UNCAPPED_NAME) else _NAME
    for each, _ in settings:
        each._attn_implementation = {"": name}  # the empty key leaves sub-configs alone
    try:
        yield
    finally:
        for each, own in settings:
            each._attn_implementation = {"": own}


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | None,
    *,
    tree_layout: AttentionLayout,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From `[1, heads, nodes, dim]` queries, keys and values to `[1, nodes, heads, dim]`."""
    unknown = [name for name, item in others.items() if isinstance(item, Tensor) and name not in _POSITION_ARGUMENTS]
    if unknown or isinstance(attention_mask, Tensor):
        raise NotImplementedError(f"its attention takes {', '.join(unknown) or 'a mask of its own'}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    visibility = attention_mask or tree_layout.causal_visibility
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (each.squeeze(0).transpose(0, 1).to(dtype) for each in (query, key, value))
    if not torch.compiler.is_dynamo_compiling():
        return tree_layout.attend(query, key, value, Rules(visibility, scale, dropout, softcap, s_aux))[None], None
    if dropout:
        raise NotImplementedError("attention dropout cannot be compiled")
    states = query.contiguous(), key.contiguous(), value.contiguous()
    return OpaqueAttention.apply(*states, tree_layout.handle, visibility.handle, scale, softcap, s_aux)[None], None


def _uncapped(*arguments: Any, softcap: float | None = None, **others: Any) -> tuple[Tensor, None]:
    return tree_attention(*arguments, **others)


for _name, _function in ((_NAME, tree_attention), (_UNCAPPED_NAME, _uncapped)):
    AttentionInterface.register(_name, _function)
    AttentionMaskInterface.register(_name, Visibility)
