"""The keys and values of cached tokens, and attention that fills them in."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from burnish.data.tree import Branch
from burnish.models.attention import AttentionLayout
from burnish.models.attention_op import Rules
from burnish.models.tree_attention import TreeLayout


class Store:
    """For each attention call of a forward pass, `[slots, key heads, key dim + value dim]`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: list[Tensor] = []

    @property
    def bytes_per_slot(self) -> int:
        return sum(layer[0].nbytes for layer in self._layers)

    def grow(self, capacity: int) -> None:
        for index, layer in enumerate(self._layers):
            self._layers[index] = layer.new_empty(capacity, *layer.shape[1:])
            self._layers[index][: self.capacity] = layer
        self.capacity = capacity

    def write(self, call: int, slots: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Returns all that is stored for this call."""
        states = torch.cat([key, value], dim=-1)
        if call == len(self._layers):
            self._layers.append(states.new_empty(self.capacity, *states.shape[1:]))
        return self._layers[call].index_copy_(0, slots.to(states.device), states)


class PrefillLayout(AttentionLayout):
    """Tree attention for new branches, whose paths are slots and may begin with cached ones."""

    def __init__(self, store: Store, branches: Sequence[Branch], device: torch.device) -> None:
        super().__init__()
        self._store = store
        used = np.unique(np.concatenate([branch.path for branch in branches]))
        written = np.concatenate([branch.path[-branch.length :] for branch in branches])
        self._used, self._written = (torch.from_numpy(slots).to(device) for slots in (used, written))
        self._tree = TreeLayout([Branch(np.searchsorted(used, branch.path), branch.length) for branch in branches])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        stored = self._store.write(self.call_index, self._written, key, value)
        self.call_index += 1
        states = stored.index_select(0, self._used.to(stored.device))
        return self._tree.attend(query, states[..., : key.shape[-1]], states[..., key.shape[-1] :], rules)
