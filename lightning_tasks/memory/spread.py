"""Means, variances and ranges that can be merged without the values that they came from."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Spread(NamedTuple):
    """Tensors of one shape, each element of which describes a set of values. The variance is the biased one."""

    size: Tensor
    mean: Tensor
    var: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, values: Tensor, counts: Tensor) -> "Spread":
        """(rows, heads, tokens, k) values to (rows, k), of the tokens for which the mask ``counts`` is true."""
        values, mask = values.flatten(1, 2).float(), counts.flatten(1)[..., None]
        size = mask.sum(1).expand(-1, values.shape[-1]).float()
        mean = values.where(mask, 0).sum(1) / size
        var = (values - mean[:, None]).where(mask, 0).square().sum(1) / size
        return cls(size, mean, var, values.where(mask, torch.inf).amin(1), values.where(mask, -torch.inf).amax(1))

    @classmethod
    def unstacked(cls, stacked: Tensor) -> "Spread | None":
        """As a state dict holds it: its parts stacked, or an empty tensor for none."""
        return cls(*stacked).on_host() if stacked.numel() else None

    @staticmethod
    def merged(spreads: Iterable["Spread"]) -> "Spread":
        return reduce(Spread.merged_with, spreads)

    def merged_with(self, other: "Spread") -> "Spread":
        size = self.size + other.size
        share = self.size / size
        mean = share * self.mean + (1 - share) * other.mean
        var = share * self.var + (1 - share) * other.var + share * (1 - share) * (self.mean - other.mean).square()
        return Spread(size, mean, var, self.low.minimum(other.low), self.high.maximum(other.high))

    def at(self, index: Any) -> "Spread":
        return Spread(*(part[index] for part in self))

    def parts(self) -> list["Spread"]:
        """Along the first axis."""
        return [self.at(index) for index in range(len(self.size))]

    def on_host(self) -> "Spread":
        """In float64, since counts soon outgrow float32's whole numbers."""
        return Spread(*(part.cpu().double() for part in self))
