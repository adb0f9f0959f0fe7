"""What one layer of a language model hands to its cache in a forward pass."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from torch import Tensor


@dataclass(frozen=True)
class NewTokens:
    """The newest tokens in one layer.

    Args:
        query: (rows, query heads, tokens, size), rotated.
        key: (rows, KV heads, tokens, size), rotated.
        value: The same shape.
        inputs: (rows, tokens, width), the hidden states that the three were made from.
        scale: Multiplies the attention's logits.
        window: How many tokens a query sees, itself included, if the layer slides.
        frequencies: Of its rotary embedding, in radians a token, if it has one.
        projection: The linear module that takes the heads' outputs back to the hidden state.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    inputs: Tensor
    scale: float
    window: int | None
    frequencies: Tensor | None
    projection: Any

    def __len__(self) -> int:
        return self.key.shape[2]

    def part(self, columns: slice | list[int], rows: slice | list[int] = slice(None)) -> Self:
        query, key, value = (tensor[rows][:, :, columns] for tensor in (self.query, self.key, self.value))
        return replace(self, query=query, key=key, value=value, inputs=self.inputs[rows][:, columns])


class Attention(Protocol):
    """What a model that uses our attention is given as ``batch_cache``."""

    def attend(self, layer: int, tokens: NewTokens) -> Tensor:
        """The output, shaped as the query."""
