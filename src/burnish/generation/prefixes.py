"""Which slot of the key-value store holds which token. There are no tensors here."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from burnish.data.sample import Ints
from burnish.data.tree import shared_length

SCRATCH_SLOT = 0  # for rows that only pad a batch

_NOTHING: Ints = np.empty(0, dtype=np.int64)


@dataclass(eq=False)
class Node:
    """A run of tokens in the radix tree."""

    tokens: Ints
    slots: Ints
    parent: "Node | None"
    holders: int = 0  # running rows whose path goes through it
    children: dict[int, "Node"] = field(default_factory=dict)

    def lineage(self) -> list["Node"]:
        """Itself and its ancestors, up to but without the root."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes

    def path(self) -> Ints:
        return np.concatenate([_NOTHING, *(node.slots for node in reversed(self.lineage()))])


class PrefixCache:
    """Hands out at most `limit` slots. What no row holds stays cached until its slots are wanted."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.size = SCRATCH_SLOT + 1  # every slot in use is below this
        self._allowed = 0
        self._free: list[int] = []
        self._root = Node(_NOTHING, _NOTHING, None)
        self._idle: OrderedDict[Node, None] = OrderedDict()  # oldest first, and children before their parents

    def hold(self, tokens: Ints) -> tuple[Node, int]:
        """The node at which the longest cached prefix of `tokens` ends, and that prefix's length."""
        node, matched = self._root, 0
        while matched < len(tokens) and (child := node.children.get(int(tokens[matched]))):
            shared = shared_length(child.tokens, tokens[matched:])
            node = child if shared == len(child.tokens) else self._split(node, child, shared)
            matched += shared
            if not node.holders:
                self._idle.pop(node, None)
                self.held += len(node.slots)
            node.holders += 1
        return node, matched

    def release(self, node: Node) -> None:
        for each in node.lineage():
            each.holders -= 1
            if not each.holders:
                self._idle[each] = None
                self.held -= len(each.slots)

    def extend(self, node: Node, tokens: Ints, slots: Ints) -> Node:
        """Put allocated slots below a held node, whose holder then holds the result."""
        if len(tokens):
            node.children[int(tokens[0])] = child = Node(tokens, slots, node, holders=1)
            return child
        return node

    def allocate(self, count: int) -> Ints:
        self.held += count
        # Idle prefixes are worth as much memory as the running rows have ever needed, and no more.
        self._allowed = min(self.limit, max(self._allowed, 2 * self.held))
        while len(self._free) + self._allowed - (self.size - 1) < count:
            node, _ = self._idle.popitem(last=False)
            assert node.parent is not None
            del node.parent.children[int(node.tokens[0])]
            self._free += node.slots.tolist()
        first_reused = max(0, len(self._free) - count)
        reused, self._free[first_reused:] = self._free[first_reused:], []
        start, self.size = self.size, self.size + count - len(reused)
        return np.concatenate([np.array(reused, dtype=np.int64), np.arange(start, self.size)])

    def free(self, slots: Ints) -> None:
        self.held -= len(slots)
        self._free += slots.tolist()

    @staticmethod
    def _split(parent: Node, node: Node, at: int) -> Node:
        upper = Node(node.tokens[:at], node.slots[:at], parent, node.holders, {int(node.tokens[at]): node})
        parent.children[int(node.tokens[0])] = upper
        node.tokens, node.slots, node.parent = node.tokens[at:], node.slots[at:], upper
        return upper
