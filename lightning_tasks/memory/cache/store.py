"""The keys and values of KV heads that hold equally many tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from lightning_tasks.components.attention import flash_mask, fused_attention

FILLER = -1  # the index, and the position, of a slot that only fills a row up to the length of the batch's longest
# The fused kernels skip no work under a mask, so many queries at once would pay for all of their own square.
_QUERIES_UNDER_A_MASK = 256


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


@dataclass(frozen=True)
class Store:
    """Oldest token first. It is never changed in place, so copies of a cache share it.

    Args:
        keys: (rows, heads, tokens, size).
        values: The same shape.
        positions: (rows, heads, tokens), each token's place in the text.
        scores: The same shape, if the policy scores a token as it comes.
        has_fillers: Whether some rows have fewer tokens than others.
    """

    keys: Tensor
    values: Tensor
    positions: Tensor
    scores: Tensor | None = None
    has_fillers: bool = False

    @classmethod
    def of(cls, keys: Tensor, values: Tensor, first: int, scores: Tensor | None = None) -> Self:
        """Of consecutive tokens, from the position ``first`` on."""
        positions = torch.arange(first, first + keys.shape[2], device=keys.device, dtype=torch.int32)
        return cls(keys, values, positions.expand(keys.shape[:3]), scores)

    def __len__(self) -> int:
        return self.keys.shape[2]

    @property
    def heads(self) -> int:
        return self.keys.shape[1]

    @property
    def nbytes(self) -> int:
        """Of the memory behind its keys and values."""
        return sum(part.untyped_storage().nbytes() for part in (self.keys, self.values))

    def indexed(self, *index: slice | Tensor) -> Self:
        """By rows, then heads, then tokens."""
        return self._mapped(lambda part: part[index])

    def copied(self) -> Self:
        """A view of a model's tensor would keep all of that alive."""
        return self._mapped(lambda part: part.clone(memory_format=torch.contiguous_format))

    def followed_by(self, new: "Store") -> "Store":
        return _concatenated([self, new], 2)

    def flat_index(self, slots: Tensor) -> Tensor:
        """Where these (rows, heads, kept) slots lie once rows, heads and tokens are flattened."""
        rows, heads, length = self.positions.shape
        firsts = torch.arange(0, rows * heads * length, length, device=slots.device).view(rows, heads, 1)
        return (firsts + slots.clamp(min=0)).flatten()

    def keeping(self, slots: Tensor, has_fillers: bool) -> Self:
        flat = self.flat_index(slots)
        kept = self._mapped(lambda part: part.flatten(0, 2).index_select(0, flat).unflatten(0, slots.shape))
        return replace(kept, positions=kept.positions.where(slots >= 0, FILLER), has_fillers=has_fillers)

    def attend(self, query: Tensor, seen: int, scale: float, window: int | None) -> Tensor:
        """With the fused kernels. The queries are those of its newest tokens, which end the first ``seen``."""
        queries, tokens = query.shape[2], len(self)
        is_plain = 1 < queries < tokens and self._shows_all(seen, window)
        if is_plain and (causal := flash_mask(query, self.keys, self.values)) is not None:
            return fused_attention(query, self.keys, self.values, causal, scale=scale, enable_gqa=True)
        if _QUERIES_UNDER_A_MASK < queries < tokens:
            outputs, later = [], queries
            for part in query.split(_QUERIES_UNDER_A_MASK, 2):
                later -= part.shape[2]
                so_far = self.indexed(slice(None), slice(None), slice(tokens - later))
                outputs.append(so_far.attend(part, seen - later, scale, window))
            return torch.cat(outputs, 2)
        if (visible := self.visible(queries, seen, window)) is not None:
            visible = visible.repeat_interleave(query.shape[1] // self.heads, 1)
        elif 1 < queries < tokens:
            visible = query.new_ones(queries, tokens, dtype=torch.bool).tril_(tokens - queries)
        is_causal = visible is None and queries > 1
        return fused_attention(
            query, self.keys, self.values, visible, is_causal=is_causal, scale=scale, enable_gqa=True
        )

    def attention(self, query: Tensor, seen: int, scale: float, window: int | None) -> Tensor:
        """The weights themselves, as (rows, KV heads, query heads of each, queries, tokens) in float32."""
        rows, _, queries, size = query.shape
        logits = ((query * scale).reshape(rows, self.heads, -1, size) @ self.keys.mT).unflatten(2, (-1, queries))
        if (visible := self.visible(queries, seen, window)) is not None:
            logits.masked_fill_(~visible[:, :, None], -torch.inf)
        elif queries > 1:
            logits[..., -queries:] += logits.new_full((queries, queries), -torch.inf).triu_(1)
        return logits.softmax(-1, dtype=torch.float32)

    def visible(self, queries: int, seen: int, window: int | None) -> Tensor | None:
        """(rows, heads, queries, tokens), or None where causality is all there is to it."""
        if self._shows_all(seen, window):
            return None
        positions = self.positions[:, :, None]
        own = torch.arange(seen - queries, seen, device=positions.device)[:, None]
        return (positions <= own) & (positions >= (0 if window is None else (own - window + 1).clamp(min=0)))

    def _shows_all(self, seen: int, window: int | None) -> bool:
        return not self.has_fillers and (window is None or seen <= window)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        parts: dict[str, Any] = {name: change(part) for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, **parts)


def joined(stores: Sequence[Store]) -> Store:
    """All heads side by side, with fillers before the tokens of those that hold fewer."""
    if len(stores) == 1:
        return stores[0]
    widest = max(map(len, stores))
    has_fillers = any(store.has_fillers or len(store) < widest for store in stores)
    padded = [store._mapped(lambda part: filled_up(part, widest)) for store in stores]
    return replace(_concatenated(padded, 1), has_fillers=has_fillers)


def filled_up(part: Tensor, length: int) -> Tensor:
    """A (rows, heads, tokens, ...) tensor, with fillers in front until it has so many tokens."""
    padding = (0, 0) * (part.dim() - 3) + (length - part.shape[2], 0)
    return functional.pad(part, padding, value=0 if part.is_floating_point() else FILLER)


def _concatenated(stores: Sequence[Store], axis: int) -> Store:
    names = [name for name, part in vars(stores[0]).items() if isinstance(part, Tensor)]
    parts: dict[str, Any] = {name: torch.cat([getattr(store, name) for store in stores], axis) for name in names}
    return replace(stores[0], **parts)
