"""The usual hand-made rules, behind the same interface as an evolved memory."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_tasks.core import checks
from lightning_tasks.memory.cache.policy import Candidates, Policy, Verdict, with_newest
from lightning_tasks.memory.cache.rivals import ExpectedAttention, KeyDiff, SnapKV
from lightning_tasks.memory.features import AttentionSums

SINKS = 4


@dataclass
class _TopK(Policy):
    cache_size: int | None
    interval: int = 512

    def __post_init__(self) -> None:
        self.cache_size = checks.optional_count("cache_size", self.cache_size)
        self.interval = checks.count("interval", self.interval)


@dataclass
class Recency(_TopK):
    """Keeps the newest tokens. With ``sinks``, the first so many are among the kept, as in arXiv 2309.17453."""

    sinks: int = 0

    def judge(self, candidates: Candidates) -> Verdict:
        scores = candidates.positions.float().masked_fill(candidates.positions < self.sinks, torch.inf)
        return Verdict(scores, scores)


class FullCache(Recency):
    """Keeps everything. ``interval`` only says when the cache's size is noted."""

    def __init__(self, interval: int = 512) -> None:
        super().__init__(None, interval)


@dataclass
class H2O(_TopK):
    """Half of the cache for the newest tokens, and half for those with the most attention (arXiv 2306.14048)."""

    def tracker(self, layer: int, members: Tensor | None, device: torch.device) -> AttentionSums:
        return AttentionSums()

    def judge(self, candidates: Candidates) -> Verdict:
        sums = candidates.tracker.sums
        return Verdict(sums, with_newest(sums, (self.cache_size or 0) // 2))


@dataclass
class L2(_TopK):
    """Keeps the keys of smallest norm (arXiv 2406.11430)."""

    def judge(self, candidates: Candidates) -> Verdict:
        scores = -candidates.keys.float().norm(dim=-1)
        return Verdict(scores, scores)


def baselines(cache_size: int, interval: int) -> dict[str, Policy]:
    """All of them at one size, under the names that ``test`` logs."""
    return {
        "full": FullCache(interval),
        "recency": Recency(cache_size, interval),
        "sinks": Recency(cache_size, interval, min(SINKS, cache_size // 2)),
        "h2o": H2O(cache_size, interval),
        "l2": L2(cache_size, interval),
        "snapkv": SnapKV(cache_size, interval),
        "keydiff": KeyDiff(cache_size, interval),
        "expected_attention": ExpectedAttention(cache_size, interval),
    }
