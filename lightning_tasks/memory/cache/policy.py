"""The interface of whatever decides which tokens stay in a cache, and the step from its scores to the kept slots."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from lightning_tasks.memory.cache.store import FILLER, NewTokens, Store


class Tracker(Protocol):
    """Remembers something of the attention on each token of a layer's cache."""

    floats_per_token: int

    def observe(self, attention: Tensor) -> None:
        """Take (rows, KV heads, new queries, tokens) weights. The newest tokens are the last."""

    def catch_up(self) -> None:
        """Before an update, cover all tokens that have been observed."""

    def keep(self, slots: Tensor, shape: torch.Size) -> None:
        """Keep these of the flattened (rows, heads, tokens), which then have ``shape``."""

    def of_rows(self, rows: Tensor) -> Self:
        """A copy for these rows."""


@dataclass(frozen=True)
class Candidates:
    """One layer's cache at an update.

    Args:
        layer: Its index.
        seen: The tokens so far, evicted ones included.
        store: All its KV heads.
        tracker: What the policy's ``tracker`` made.
        members: Each row's member of a population, or None for the first in all.
        recent: If the policy reads queries, the newest tokens, with the queries of all since the last update.
    """

    layer: int
    seen: int
    store: Store
    tracker: Any
    members: Tensor | None
    recent: NewTokens | None = None

    @property
    def keys(self) -> Tensor:
        return self.store.keys

    @property
    def positions(self) -> Tensor:
        return self.store.positions

    @property
    def has_fillers(self) -> bool:
        return self.store.has_fillers


@dataclass(frozen=True)
class Verdict:
    """A policy's view of the candidates.

    Args:
        scores: (rows, KV heads, tokens).
        ranking: The same, as they count in the selection.
        passes: The tokens that should stay; every head keeps as many as the head with the most. None: ``cache_size``.
        features: The scorer's inputs.
        spectrum: The part of them that is normalised, before it was.
    """

    scores: Tensor
    ranking: Tensor
    passes: Tensor | None = None
    features: Tensor | None = None
    spectrum: Tensor | None = None


class Policy(ABC):
    """After every ``interval`` tokens, each KV head of each layer keeps its best, and at most ``cache_size``."""

    interval: int
    cache_size: int | None

    def bind(self, layers: int, heads: int) -> None:  # noqa: B027 - most need nothing
        """Get ready for a model with so many layers and KV heads."""

    def check_model(self, model: Any) -> None:  # noqa: B027 - most fit any
        """Raise if it was made for other weights than this model's."""

    def tracker(self, layer: int, members: Tensor | None, device: torch.device) -> Tracker | None:
        """What must be remembered of the attention. With None the fused attention kernels are used."""
        return None

    def for_text(self, tokens: int) -> "Policy":
        """What it does best if it is known that so many will come."""
        return self

    @abstractmethod
    def judge(self, candidates: Candidates) -> Verdict: ...

    @property
    def common_tokens(self) -> int:
        """For so many tokens of a prompt all members of a population have the same cache."""
        return 0

    @property
    def nbytes(self) -> int:
        """Of what it has learnt."""
        return 0


class HeadPolicy(Policy):
    """Each KV head has a budget of its own, and ``cache_size`` is their mean."""

    cache_size: Any
    reads_queries = False

    def score_new(self, layer: int, tokens: NewTokens) -> Tensor | None:
        """(rows, KV heads, tokens) scores that stay with the tokens, if it gives such."""
        return None

    @abstractmethod
    def budgets(self, candidates: Candidates, ranking: Tensor) -> list[int] | Tensor:
        """How many tokens each head keeps. A (rows, KV heads) tensor costs a wait for the device."""


def tokens_of(size: float, text: int) -> int:
    """At least two, as 1 would be read as the whole text."""
    return max(int(size * text), 2) if size <= 1 else int(size)


def best_slots(scores: Tensor, is_token: Tensor, counts: Tensor | int) -> tuple[Tensor, bool]:
    """Each head's best tokens in time order, and whether rows had to be filled up. Of equal scores the newer wins.

    Args:
        scores: (rows, heads, tokens).
        is_token: The same shape, false for fillers.
        counts: How many each row keeps. A tensor costs the one wait for the device that the new length needs.
    """
    fewest, most = (counts, counts) if isinstance(counts, int) else torch.stack(counts.aminmax()).tolist()
    lowest = torch.finfo(scores.dtype).min
    ranked = scores.nan_to_num(lowest, torch.inf, lowest).where(is_token, -torch.inf)
    slots = scores.shape[-1] - 1 - ranked.flip(-1).argsort(dim=-1, descending=True, stable=True)[..., :most]
    if isinstance(counts, Tensor) and fewest < most:
        slots = slots.where(torch.arange(most, device=slots.device) < counts[:, None, None], FILLER)
    return slots.sort().values, fewest < most


def with_newest(scores: Tensor, count: int = 1) -> Tensor:
    """The same scores, with those of the newest tokens unbeatable."""
    scores = scores.clone()
    scores[..., max(scores.shape[-1] - count, 0) :] = torch.inf
    return scores
