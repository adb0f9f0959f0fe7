"""What is measured of a cache: how much of it a prompt used, and running statistics of its features and scores."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Noted at each update. Without head budgets, a layer keeps as many tokens as pass in its most generous head.
UPDATE_METRICS = ("kept", "passing_per_head", "age")
USAGE = (
    "cache_size",  # tokens kept after the last update; without an update, all
    "mean_cache_size",  # tokens kept, averaged over the updates
    "final_cache_size",  # with the tokens that came after the last update
    "peak_cache_size",
    "passing",  # tokens that passed in the most generous head, averaged over the updates and the text's end
    "passing_per_head",  # tokens that passed in the average head
    "age",  # of the kept tokens, averaged over the updates
    "peak_bytes",  # of keys and values
    "state_bytes",  # of the positions and whatever else the policy holds beside them at that peak
)


def layer_usage(
    history: np.ndarray, updated_at: Sequence[int], seen: int, token_bytes: int, state_bytes: int
) -> np.ndarray:
    """Turn one layer's (rows, updates, UPDATE_METRICS) into (rows, USAGE). The given bytes are those of one token."""
    rows, updates, _ = history.shape
    if not updates:
        sizes = np.tile([seen] * 6 + [(seen - 1) / 2], (rows, 1))
    else:
        kept, counts, since = history[..., 0], history[..., :2], seen - updated_at[-1]
        final = kept[:, -1] + since
        peak = np.maximum((kept[:, :-1] + np.diff(updated_at)).max(1, initial=updated_at[0]), final)
        passing = (np.concatenate([counts, counts[:, -1:] + since], 1) if since else counts).mean(1)
        sizes = np.column_stack([kept[:, -1], kept.mean(1), final, peak, passing, history[..., 2].mean(1)])
    return np.column_stack([sizes, sizes[:, 3] * token_bytes, sizes[:, 3] * state_bytes])


def over_layers(usage: np.ndarray) -> dict[str, np.ndarray]:
    """Reduce (..., layers, USAGE) over the layers. Bytes are summed, and the other measures are averaged."""
    return {
        name: (np.sum if name.endswith("bytes") else np.mean)(usage[..., column], axis=-1)
        for column, name in enumerate(USAGE)
    }


class RunningStats(NamedTuple):
    """Tensors of one shape, each element of which describes a set of values. The variance is the biased one."""

    size: Tensor
    mean: Tensor
    var: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, values: Tensor, counts: Tensor) -> "RunningStats":
        """Reduce (rows, heads, tokens, k) values to (rows, k), over the tokens for which ``counts`` is true."""
        values, mask = values.flatten(1, 2).float(), counts.flatten(1)[..., None]
        size = mask.sum(1).expand(-1, values.shape[-1]).float()
        mean = values.where(mask, 0).sum(1) / size
        var = (values - mean[:, None]).where(mask, 0).square().sum(1) / size
        return cls(size, mean, var, values.where(mask, torch.inf).amin(1), values.where(mask, -torch.inf).amax(1))

    @classmethod
    def unstacked(cls, stacked: Tensor) -> "RunningStats | None":
        """Read the form that a state dict holds: the parts stacked, or an empty tensor for None."""
        return cls(*stacked).on_host() if stacked.numel() else None

    @staticmethod
    def merged(stats: Iterable["RunningStats"]) -> "RunningStats":
        return reduce(RunningStats.merged_with, stats)

    def merged_with(self, other: "RunningStats") -> "RunningStats":
        size = self.size + other.size
        fraction = self.size / size
        mean = fraction * self.mean + (1 - fraction) * other.mean
        between = fraction * (1 - fraction) * (self.mean - other.mean).square()
        var = fraction * self.var + (1 - fraction) * other.var + between
        return RunningStats(size, mean, var, self.low.minimum(other.low), self.high.maximum(other.high))

    def at(self, index: Any) -> "RunningStats":
        return RunningStats(*(part[index] for part in self))

    def parts(self) -> list["RunningStats"]:
        """Split the statistics along their first axis."""
        return [self.at(index) for index in range(len(self.size))]

    def on_host(self) -> "RunningStats":
        """Return a copy on the CPU in float64, since counts soon outgrow the whole numbers of float32."""
        return RunningStats(*(part.cpu().double() for part in self))


def value_metrics(name: str, values: Tensor) -> dict[str, float]:
    return spread_metrics(name, values.mean(), values.std(correction=0), values.min(), values.max())


def spread_metrics(name: str, *values: Tensor) -> dict[str, float]:
    return {f"{name}_{key}": float(value) for key, value in zip(("mean", "std", "min", "max"), values, strict=True)}
