"""One layer's keys and values for rows that have all seen as many tokens: attending to them, and pruning them."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from lightning_tasks.memory.cache.policy import FILLER, Candidates, Policy, Verdict, best_slots
from lightning_tasks.memory.cache.usage import UPDATE_METRICS
from lightning_tasks.memory.features import Tracker
from lightning_tasks.memory.running_stats import RunningStats


@dataclass(frozen=True)
class Update:
    """What one layer did at one update. The tensors are (rows, KV heads, ...), with -1 in slots that fill a row up.

    Args:
        layer: Its index.
        seen: The tokens so far, evicted ones included.
        verdict: The scores, and the features that they came from.
        passing: How many tokens each head wanted to keep.
        kept: Indices into the cache as it was.
        positions: The kept tokens' places in the text.
    """

    layer: int
    seen: int
    verdict: Verdict
    passing: Tensor
    kept: Tensor
    positions: Tensor


@dataclass(frozen=True)
class CacheOptions:
    """What all layers are told.

    Args:
        chunk_size: The most queries whose attention weights are held at once.
        gathers: Whose spreads to gather: any of spectrum, features, scores and kept_indices.
        on_update: Called after each update of each layer.
    """

    chunk_size: int = 128
    gathers: tuple[str, ...] = ()
    on_update: Callable[[Update], None] | None = None


class LayerCache:
    """``horizon``, if known, is the most tokens that will come: no update needs the attention of the last ones."""

    def __init__(
        self,
        policy: Policy,
        layer: int,
        options: CacheOptions,
        members: Tensor | None = None,
        horizon: int | None = None,
    ) -> None:
        self.policy, self.layer, self.options, self.members = policy, layer, options, members
        self._last_update = torch.inf if horizon is None else horizon - horizon % policy.interval
        self.seen, self.has_fillers = 0, False
        self.keys = self.values = torch.empty(0)  # (rows, KV heads, tokens, size)
        self.positions = torch.empty(0)  # (rows, KV heads, tokens)
        self.history = torch.empty(0)  # (rows, updates, UPDATE_FIGURES)
        self.stats: dict[str, RunningStats] = {}
        self.tracker: Tracker | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Take any number of new tokens as (rows, heads, tokens, size), and give their attention's output likewise.

        A layer's updates depend on no later layer, so it can go through several intervals within one forward pass.
        """
        self._begin(key)
        outputs, start, interval = [], 0, self.policy.interval
        while start < query.shape[2]:
            is_tracked = self.tracker is not None and self.seen < self._last_update
            size = min(interval - self.seen % interval, self.options.chunk_size if is_tracked else interval)
            piece, start = slice(start, start + size), start + size
            self.append(key[:, :, piece], value[:, :, piece])
            outputs.append(
                (self._attend_tracked if is_tracked else self._attend_fused)(query[:, :, piece], scale, window)
            )
            if self.seen % interval == 0:
                self.update()
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)

    def append(self, key: Tensor, value: Tensor) -> None:
        self._begin(key)
        new = torch.arange(self.seen, self.seen + key.shape[2], device=key.device, dtype=torch.int32)
        self.keys, self.values = torch.cat([self.keys, key], 2), torch.cat([self.values, value], 2)
        self.positions = torch.cat([self.positions, new.expand(key.shape[:3])], 2)
        self.seen += key.shape[2]

    def observe(self, attention: Tensor) -> None:
        """Take the (rows, KV heads, query heads of each, queries, tokens) weights of the newest queries."""
        if self.tracker is not None:
            with _in_float32(attention):
                self.tracker.observe(attention.mean(2))

    def update(self) -> None:
        """Score the tokens and drop the losers."""
        is_token, length, limit = self.positions >= 0, self.positions.shape[2], self.policy.cache_size
        with _in_float32(self.keys):
            verdict = self.policy.judge(
                Candidates(
                    self.layer, self.seen, self.keys, self.positions, self.has_fillers, self.tracker, self.members
                )
            )
        most = length if limit is None else min(limit, length)
        passing = (is_token if verdict.passes is None else verdict.passes & is_token).sum(2).clamp(max=most)
        slots, self.has_fillers = best_slots(
            verdict.ranking, is_token, most if verdict.passes is None else passing.amax(1)
        )
        if self.has_fillers or slots.shape[2] < length:
            self._keep(slots)
        self._record(Update(self.layer, self.seen, verdict, passing, slots, self.positions), is_token)

    def of_rows(self, rows: Tensor, members: Tensor | None) -> Self:
        """A copy for these rows, which may repeat."""
        other = copy(self)
        other.members, rows = members, rows.to(self.keys.device)
        other.keys, other.values = self.keys[rows], self.values[rows]
        other.positions, other.history = self.positions[rows], self.history[rows]
        other.stats = {name: stats.at(rows) for name, stats in self.stats.items()}
        other.tracker = None if self.tracker is None else self.tracker.of_rows(rows)
        return other

    def _begin(self, key: Tensor) -> None:
        """The first keys tell the shapes."""
        if self.keys.ndim > 1:
            return
        self.keys = self.values = key.new_empty(*key.shape[:2], 0, key.shape[3])
        self.positions = key.new_empty(*key.shape[:2], 0, dtype=torch.int32)
        self.history = key.new_empty(len(key), 0, len(UPDATE_METRICS), dtype=torch.float32)
        self.tracker = self.policy.tracker(self.layer, self.members, key.device)

    def _attend_tracked(self, query: Tensor, scale: float, window: int | None) -> Tensor:
        rows, _, queries, size = query.shape
        grouped = (query * scale).reshape(rows, self.keys.shape[1], -1, size)
        logits = (grouped @ self.keys.mT).unflatten(2, (-1, queries))
        if (visible := self._visible(queries, window)) is not None:
            logits.masked_fill_(~visible[:, :, None], -torch.inf)
        elif queries > 1:
            logits[..., -queries:] += logits.new_full((queries, queries), -torch.inf).triu_(1)
        attention = logits.softmax(-1, dtype=torch.float32)
        self.observe(attention)
        return (attention.flatten(2, 3).to(self.values.dtype) @ self.values).view(rows, -1, queries, size)

    def _attend_fused(self, query: Tensor, scale: float, window: int | None) -> Tensor:
        queries, (heads, tokens) = query.shape[2], self.keys.shape[1:3]
        if (visible := self._visible(queries, window)) is not None:
            visible = visible.repeat_interleave(query.shape[1] // heads, 1)
        elif 1 < queries < tokens:
            visible = query.new_ones(queries, tokens, dtype=torch.bool).tril_(tokens - queries)
        is_causal = visible is None and queries > 1
        return functional.scaled_dot_product_attention(
            query, self.keys, self.values, visible, is_causal=is_causal, scale=scale, enable_gqa=True
        )

    def _visible(self, queries: int, window: int | None) -> Tensor | None:
        """(rows, KV heads, queries, tokens), or None where causality is all there is to it."""
        if not self.has_fillers and (window is None or self.seen <= window):
            return None
        positions = self.positions[:, :, None]
        own = torch.arange(self.seen - queries, self.seen, device=positions.device)[:, None]
        return (positions <= own) & (positions >= (0 if window is None else (own - window + 1).clamp(min=0)))

    def _keep(self, slots: Tensor) -> None:
        rows, heads, length = self.positions.shape
        firsts = torch.arange(0, rows * heads * length, length, device=slots.device).view(rows, heads, 1)
        flat = (firsts + slots.clamp(min=0)).flatten()
        self.keys, self.values, positions = (
            part.flatten(0, 2).index_select(0, flat).unflatten(0, slots.shape)
            for part in (self.keys, self.values, self.positions)
        )
        self.positions = positions.where(slots >= 0, FILLER)
        if self.tracker is not None:
            self.tracker.keep(flat, slots.shape)

    def _record(self, update: Update, was_token: Tensor) -> None:
        is_kept, passing = update.kept >= 0, update.passing.float()
        age = (self.seen - 1 - self.positions).where(is_kept, 0).float().sum((1, 2)) / is_kept.sum((1, 2))
        metrics = torch.stack([passing.amax(1), passing.mean(1), age], 1)
        self.history = torch.cat([self.history, metrics[:, None]], 1)
        for name in self.options.gathers:
            values = update.kept if name == "kept_indices" else getattr(update.verdict, name)
            if values is not None:
                stats = RunningStats.of(
                    values.reshape(*values.shape[:3], -1), is_kept if name == "kept_indices" else was_token
                )
                self.stats[name] = self.stats[name].merged_with(stats) if name in self.stats else stats
        if self.options.on_update is not None:
            self.options.on_update(update)


def _in_float32(tensor: Tensor) -> torch.autocast:
    """Scores lie close to their threshold, so they are not left to the language model's precision."""
    return torch.autocast(tensor.device.type, enabled=False)
