"""Attention over the second last axis: the rows of a table, or the members of a team."""

from torch import Tensor, nn

from burnish.control.networks.dense import Dense
from burnish.control.networks.layer import Layer


class Block(Layer):
    """Attention and then a feed-forward layer, each as a residual on normalised inputs."""

    def __init__(self, width: int, heads: int, causal: bool = False) -> None:
        super().__init__()
        self._heads, self._causal = heads, causal
        self.query, self.key_value = Dense([width, width]), Dense([width, 2 * width])
        self.output, self.feed_forward = Dense([width, width], gain=0.1), Dense([width, width, width], gain=0.1)

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        """`tokens` attend to `context`, or to each other."""
        asking = normalised(tokens)
        key, value = self.key_value(asking if context is None else normalised(context)).chunk(2, -1)
        query, key, value = (
            each.flatten(0, -3).unflatten(-1, (self._heads, -1)).transpose(1, 2)
            for each in (self.query(asking), key, value)
        )
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=self._causal)
        tokens = tokens + self.output(attended.transpose(1, 2).reshape(tokens.shape))
        return tokens + self.feed_forward(normalised(tokens))


def normalised(tokens: Tensor) -> Tensor:
    """With no gain or bias, since a linear layer always follows."""
    return nn.functional.layer_norm(tokens, tokens.shape[-1:])
