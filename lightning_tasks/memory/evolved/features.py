"""The features of each cached token: a spectrogram of the attention that it received, and its age."""

import math
from copy import copy
from functools import cache
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

_RECENCY_BASE = 50_000.0


class Spectrogram:
    """The exponential average of short-time Fourier magnitudes of each token's attention, over the queries.

    Frames are folded in as soon as they are whole, so that about one window of attention is held, not an interval.
    Time is the outermost axis, which makes a frame one contiguous matrix and its transform one product.
    ``ema`` is the decay for each query: a number, or (rows, heads, 1).
    """

    def __init__(self, window: int, hop: int, ema: float | Tensor) -> None:
        self.window, self.hop, self.new_fraction = window, hop, 1 - ema**hop
        self.floats_per_token = window // 2 + 1 + window - hop
        self._average = torch.empty(0)  # (frequencies, rows, heads, tokens)
        self._unfolded: list[Tensor] = []  # each (queries, rows, heads, tokens at that time)

    @property
    def average(self) -> Tensor:
        """The (rows, heads, tokens, frequencies) moving average."""
        return self._average.permute(1, 2, 3, 0)

    def observe(self, attention: Tensor) -> None:
        if not self._unfolded:
            self._unfolded.append(attention.new_zeros(self.window - self.hop, *attention.shape[:2], 0))
            self._average = attention.new_zeros(self.window // 2 + 1, *attention.shape[:2], 0)
        self._unfolded.append(attention.permute(2, 0, 1, 3))
        if (queries := sum(map(len, self._unfolded))) >= self.window:
            self._fold(queries)

    def catch_up(self) -> None:
        """Add zeros for the newest tokens if an update at the end of a context falls within a frame."""
        if (tokens := self._unfolded[-1].shape[-1]) > self._average.shape[-1]:
            self._average, *self._unfolded = (
                functional.pad(part, (0, tokens - part.shape[-1])) for part in (self._average, *self._unfolded)
            )

    def keep(self, slots: Tensor, shape: torch.Size) -> None:
        self._average, *self._unfolded = (
            part.flatten(1).index_select(1, slots).unflatten(1, shape) for part in (self._average, *self._unfolded)
        )

    def of_rows(self, rows: Tensor) -> Self:
        other = copy(self)
        if self._unfolded:
            other._average, other._unfolded = self._average[:, rows], [part[:, rows] for part in self._unfolded]
        if isinstance(self.new_fraction, Tensor) and len(self.new_fraction) > 1:
            other.new_fraction = self.new_fraction[rows]
        return other

    def _fold(self, queries: int) -> None:
        shape = self._unfolded[-1].shape[1:]
        signal = self._average.new_empty(queries, *shape)
        for part, target in zip(self._unfolded, signal.split(list(map(len, self._unfolded))), strict=True):
            target[..., : part.shape[-1]] = part
            target[..., part.shape[-1] :] = 0
        average = functional.pad(self._average, (0, shape[-1] - self._average.shape[-1]))
        transform, starts = _windowed_dft(self.window, signal.device), range(0, queries - self.window + 1, self.hop)
        for start in starts:
            real, imaginary = (transform @ signal[start : start + self.window].flatten(1)).chunk(2)
            average.lerp_(real.square_().addcmul_(imaginary, imaginary).sqrt_().view_as(average), self.new_fraction)
        self._average, self._unfolded = average, [signal[starts[-1] + self.hop :].clone()]


def recency_features(ages: Tensor, count: int) -> Tensor:
    """Return the sines, then the cosines, of the ages at ``count / 2`` wavelengths."""
    steps = torch.arange(0, count, 2, device=ages.device, dtype=torch.float32)
    angles = ages[..., None].float() * _RECENCY_BASE ** (-steps / max(count, 1))
    return torch.cat([angles.sin(), angles.cos()], -1)


@cache
def _windowed_dft(window: int, device: torch.device) -> Tensor:
    """Return the real rows, then the imaginary ones, of a one-sided DFT after a periodic Hann window."""
    times = torch.arange(window, dtype=torch.float64, device="cpu") * (2 * math.pi / window)
    angles = torch.arange(window // 2 + 1, device="cpu")[:, None] * times
    return (torch.cat([angles.cos(), angles.sin()]) * (0.5 - 0.5 * times.cos())).to(device, torch.float32)
