"""A layer's cache in which each KV head holds its own number of tokens, with no padding to the widest."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from lightning_tasks.memory.cache.layer_cache import LayerCache, Update, in_float32
from lightning_tasks.memory.cache.policy import Candidates, HeadPolicy, best_slots
from lightning_tasks.memory.cache.store import NewTokens, Store, joined, padded_in_front


class HeadCache(LayerCache):
    """A layer's cache with a store for each head. The stores are joined only while they are scored."""

    policy: HeadPolicy
    _window: int | None = None
    _recent: NewTokens | None = None  # for the queries since the last update

    def take(self, tokens: NewTokens, gives_outputs: bool = False) -> list[Tensor]:
        outputs, slack = super().take(tokens, gives_outputs), self.options.slack
        since = self.seen - max(self.updated_at, default=0)
        if slack is not None and since and (since >= slack or self.seen == len(tokens)):
            self.update()
        return outputs

    def update(self) -> None:
        held = joined(self.stores)
        candidates = Candidates(self.layer, self.seen, held, None, self.individuals, self._recent)
        is_token, most = held.positions >= 0, len(held)
        with in_float32(held.keys):
            verdict = self.policy.judge(candidates)
            ranking = verdict.ranking
            if self._window is not None:  # no query to come sees the others
                ranking = ranking.where(held.positions > self.seen - self._window, -torch.inf)
                most = min(most, self._window)
            budgets = self.policy.budgets(candidates, ranking)
        stores, kept = [], []
        for head, store in enumerate(self.stores):
            of_head = (slice(None), slice(head, head + 1), slice(len(held) - len(store), None))
            if isinstance(budgets, Tensor):
                count: Tensor | int = budgets[:, head].minimum(is_token[:, head].sum(1)).clamp(max=most)
            else:
                count = min(budgets[head], len(store), most)
            slots, has_padding = best_slots(ranking[of_head], is_token[of_head], count)
            stores.append(store.keeping(slots, has_padding))
            kept.append(slots)
        self.stores, self._recent, widest = stores, None, max(map(len, stores))
        slots = torch.cat([padded_in_front(head_slots, widest) for head_slots in kept], 1)
        positions = torch.cat([padded_in_front(store.positions, widest) for store in stores], 1)
        counts = (slots >= 0).sum(2)
        self._record(Update(self.layer, self.seen, verdict, counts, slots, positions), is_token, counts.float().mean(1))

    def of_rows(self, rows: Tensor, individuals: Tensor | None) -> Self:
        other = super().of_rows(rows, individuals)
        if self._recent is not None:
            other._recent = replace(self._recent, query=self._recent.query[rows.to(self.history.device)])
        return other

    @property
    def state_nbytes(self) -> int:
        return super().state_nbytes + (0 if self._recent is None else self._recent.query.nbytes)

    def _add(self, tokens: NewTokens) -> None:
        with in_float32(tokens.key):
            new = Store.of(tokens.key, tokens.value, self.seen, self.policy.score_new(self.layer, tokens))
        heads = [new.indexed(slice(None), slice(head, head + 1)) for head in range(new.heads)]
        self.stores = list(map(Store.followed_by, self.stores, heads) if self.stores else map(Store.copied, heads))
        self.seen, self._window = self.seen + len(new), tokens.window
        if self.policy.reads_queries:
            queries = [tokens.query] if self._recent is None else [self._recent.query, tokens.query]
            nothing = tokens.key.new_empty(0)
            self._recent = replace(tokens, query=torch.cat(queries, 2), key=nothing, value=nothing, inputs=nothing)
