"""The interface of whatever decides which tokens stay in a cache, and the step from its scores to the kept slots."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_tasks.memory.features import Tracker

FILLER = -1  # the index, and the position, of a slot that only fills a row up to the length of the batch's longest


@dataclass(frozen=True)
class Candidates:
    """One layer's cache at an update, oldest token first.

    Args:
        layer: Its index.
        seen: The tokens so far, evicted ones included.
        keys: (rows, KV heads, tokens, size).
        positions: (rows, KV heads, tokens); negative in slots that only fill a row up.
        has_fillers: Whether there are such slots.
        tracker: What the policy's ``tracker`` made.
        members: Each row's member of a population, or None for the first in all.
    """

    layer: int
    seen: int
    keys: Tensor
    positions: Tensor
    has_fillers: bool
    tracker: Any
    members: Tensor | None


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

    def tracker(self, layer: int, members: Tensor | None, device: torch.device) -> Tracker | None:
        """What must be remembered of the attention. With None the fused attention kernels are used."""
        return None

    @abstractmethod
    def judge(self, candidates: Candidates) -> Verdict: ...

    @property
    def common_tokens(self) -> int:
        """For so many tokens of a prompt all members of a population have the same cache."""
        return 0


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
