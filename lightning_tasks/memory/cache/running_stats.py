"""Means, variances and ranges that can be merged without the values that they came from."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor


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
