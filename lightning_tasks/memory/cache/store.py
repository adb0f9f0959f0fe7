"""The new tokens that a layer hands to its cache, and the store that holds their keys and values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from lightning_tasks.components.attention import flash_mask, fused_attention

PADDING = -1  # the index, and the position, of a slot that only fills a row up to the length of the batch's longest
# The fused kernels skip no work under a mask, so many queries at once would pay for all of their own square.
_QUERIES_UNDER_A_MASK = 256


@dataclass(frozen=True)
class NewTokens:
    """The newest tokens in one layer."""

    query: Tensor  # (rows, query heads, tokens, size), rotated
    key: Tensor  # (rows, KV heads, tokens, size), rotated
    value: Tensor
    inputs: Tensor  # (rows, tokens, width): the hidden states that the three were made from
    scale: float  # the factor on the attention's logits
    window: int | None  # for a sliding layer, the number of tokens that a query sees, itself included
    frequencies: Tensor | None  # of the layer's rotary embedding in radians per token, if it has one
    projection: Any  # the linear module that takes the heads' outputs back to the hidden state

    def __len__(self) -> int:
        return self.key.shape[2]

    def part(self, columns: slice | list[int], rows: slice | list[int] = slice(None)) -> Self:
        query, key, value = (tensor[rows][:, :, columns] for tensor in (self.query, self.key, self.value))
        return replace(self, query=query, key=key, value=value, inputs=self.inputs[rows][:, columns])


class Attention(Protocol):
    """The interface of the ``batch_cache`` that a model with our attention takes."""

    def attend(self, layer: int, tokens: NewTokens) -> Tensor:
        """Return the attention's output in the shape of the query."""


@dataclass(frozen=True)
class Store:
    """The keys and values of KV heads with equally many tokens, oldest first. Caches share it, so it is immutable."""

    keys: Tensor  # (rows, heads, tokens, size)
    values: Tensor
    positions: Tensor  # (rows, heads, tokens), in the text
    scores: Tensor | None = None  # shaped like the positions, if the policy scores each token as it arrives
    has_padding: bool = False  # whether some rows have fewer tokens than others

    @classmethod
    def of(cls, keys: Tensor, values: Tensor, first: int, scores: Tensor | None = None) -> Self:
        """Return a store of consecutive tokens that begin at the position ``first``."""
        positions = torch.arange(first, first + keys.shape[2], device=keys.device, dtype=torch.int32)
        return cls(keys, values, positions.expand(keys.shape[:3]), scores)

    def __len__(self) -> int:
        return self.keys.shape[2]

    @property
    def heads(self) -> int:
        return self.keys.shape[1]

    @property
    def nbytes(self) -> int:
        """The bytes of the memory behind its keys and values."""
        return sum(part.untyped_storage().nbytes() for part in (self.keys, self.values))

    def indexed(self, *index: slice | Tensor) -> Self:
        """Return the part that an index of rows, then heads, then tokens selects."""
        return self._mapped(lambda part: part[index])

    def copied(self) -> Self:
        """Return a contiguous copy, since a view of a model's tensor would keep all of that tensor alive."""
        return self._mapped(lambda part: part.clone(memory_format=torch.contiguous_format))

    def followed_by(self, new: "Store") -> "Store":
        return _concatenated([self, new], 2)

    def flat_index(self, slots: Tensor) -> Tensor:
        """Return where these (rows, heads, kept) slots lie once rows, heads and tokens are flattened."""
        rows, heads, length = self.positions.shape
        firsts = torch.arange(0, rows * heads * length, length, device=slots.device).view(rows, heads, 1)
        return (firsts + slots.clamp(min=0)).flatten()

    def keeping(self, slots: Tensor, has_padding: bool) -> Self:
        flat = self.flat_index(slots)
        kept = self._mapped(lambda part: part.flatten(0, 2).index_select(0, flat).unflatten(0, slots.shape))
        return replace(kept, positions=kept.positions.where(slots >= 0, PADDING), has_padding=has_padding)

    def attend(self, query: Tensor, seen: int, scale: float, window: int | None) -> Tensor:
        """Attend with the fused kernels. The queries are those of the newest tokens, of ``seen`` tokens in all."""
        queries, tokens = query.shape[2], len(self)
        is_plain = 1 < queries < tokens and self._shows_all(seen, window)
        attend = partial(fused_attention, query, self.keys, self.values, scale=scale, enable_gqa=True)
        if is_plain and (causal := flash_mask(query, self.keys, self.values)) is not None:
            return attend(causal)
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
        return attend(visible, is_causal=visible is None and queries > 1)

    def attention(self, query: Tensor, seen: int, scale: float, window: int | None) -> Tensor:
        """Return the attention weights as (rows, KV heads, query heads of each, queries, tokens) in float32."""
        rows, _, queries, size = query.shape
        logits = ((query * scale).reshape(rows, self.heads, -1, size) @ self.keys.mT).unflatten(2, (-1, queries))
        if (visible := self.visible(queries, seen, window)) is not None:
            logits.masked_fill_(~visible[:, :, None], -torch.inf)
        elif queries > 1:
            logits[..., -queries:] += logits.new_full((queries, queries), -torch.inf).triu_(1)
        return logits.softmax(-1, dtype=torch.float32)

    def visible(self, queries: int, seen: int, window: int | None) -> Tensor | None:
        """Return the (rows, heads, queries, tokens) attention mask, or None if a plain causal mask is enough."""
        if self._shows_all(seen, window):
            return None
        positions = self.positions[:, :, None]
        asking = torch.arange(seen - queries, seen, device=positions.device)[:, None]
        return (positions <= asking) & (positions >= (0 if window is None else (asking - window + 1).clamp(min=0)))

    def _shows_all(self, seen: int, window: int | None) -> bool:
        return not self.has_padding and (window is None or seen <= window)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        parts: dict[str, Any] = {name: change(part) for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, **parts)


def joined(stores: Sequence[Store]) -> Store:
    """Return one store of all heads, with padding before the tokens of those that hold fewer."""
    if len(stores) == 1:
        return stores[0]
    widest = max(map(len, stores))
    has_padding = any(store.has_padding or len(store) < widest for store in stores)
    padded = [store._mapped(lambda part: padded_in_front(part, widest)) for store in stores]
    return replace(_concatenated(padded, 1), has_padding=has_padding)


def padded_in_front(part: Tensor, length: int) -> Tensor:
    """Pad a (rows, heads, tokens, ...) tensor in front until it has ``length`` tokens."""
    padding = (0, 0) * (part.dim() - 3) + (length - part.shape[2], 0)
    return functional.pad(part, padding, value=0 if part.is_floating_point() else PADDING)


def _concatenated(stores: Sequence[Store], axis: int) -> Store:
    names = [name for name, part in vars(stores[0]).items() if isinstance(part, Tensor)]
    parts: dict[str, Any] = {name: torch.cat([getattr(store, name) for store in stores], axis) for name in names}
    return replace(stores[0], **parts)
