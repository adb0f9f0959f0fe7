"""The features of a cached token, the networks that score it, and the place of each weight in an individual's vector.

The features are a spectrogram of the attention that a token received, and its age. BAM is the backward attention memory
of Cetin et al. (arXiv 2410.13166). A matrix is stored row-major as (inputs, outputs), as in evo-memory.
"""

import math
from collections.abc import Mapping
from copy import copy
from functools import cache
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_tasks.memory.config import PARTS, Design

_RECENCY_BASE = 50_000.0
Shapes = dict[str, tuple[int, int]]
Weights = Mapping[str, Tensor]  # each (rows or 1, heads or 1, inputs, outputs)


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


class Layout:
    """The layout of the flat vector: the unshared parts by layer and head, followed by the shared parts."""

    def __init__(self, design: Design, layers: int = 1, heads: int = 1) -> None:
        self.design, self.model_shape, parts = design, (layers, heads), _shapes_of_parts(design)
        self._unshared: Shapes = {}
        self._shared: Shapes = {}
        for part in PARTS:
            is_shared = design.sharing == "shared" or part in design.shared_parts
            (self._shared if is_shared else self._unshared).update(parts[part])
        self._blocks = (layers, heads if design.sharing == "per_head" else 1)
        self._unshared_size = math.prod(self._blocks) * _size(self._unshared)
        self.size = self._unshared_size + _size(self._shared)

    def weights(self, individuals: Tensor, layer: int) -> dict[str, Tensor]:
        """Return the weights that one layer uses, as views into (individuals, size) vectors."""
        unshared, shared = individuals.split([self._unshared_size, self.size - self._unshared_size], 1)
        weights = _unpacked(shared[:, None], self._shared)
        if self._unshared:
            weights |= _unpacked(unshared.unflatten(1, (*self._blocks, -1))[:, layer], self._unshared)
        return weights

    def part_of(self, individuals: Tensor, part: str) -> Tensor:
        """Return all (individuals, k) parameters of the features, the scorer or the selection."""
        names = _shapes_of_parts(self.design)[part]
        layers = range(self._blocks[0] if names.keys() & self._unshared.keys() else 1)
        found = [self.weights(individuals, layer)[name].flatten(1) for layer in layers for name in names]
        return torch.cat([individuals[:, :0], *found], 1)

    def initial(self) -> Tensor:
        """Return the vector with a scorer of zeros, which keeps every token under the threshold rule."""
        vector = torch.zeros(1, self.size, dtype=torch.float32)
        start = {"ema": math.log(self.design.ema / (1 - self.design.ema)), "threshold": math.log(2**-11)}
        for layer in range(self._blocks[0]):
            for name, weight in self.weights(vector, layer).items():
                weight.fill_(start.get(name, 0))
        return vector[0]


class Scorer(nn.Module):
    """One individual's network, on (N, tokens, features) or, if unshared, (N, layers, KV heads, tokens, features)."""

    vector: Tensor

    def __init__(self, layout: Layout, parameters: Tensor | None) -> None:
        super().__init__()
        self.layout = layout
        self.register_buffer("vector", layout.initial() if parameters is None else parameters)

    def forward(self, features: Tensor) -> Tensor:
        design, individual = self.layout.design, self.vector[None]
        if design.sharing == "shared":
            return score(design, self.layout.weights(individual, 0), features[:, None])[:, 0]
        layers = enumerate(features.unbind(1))
        return torch.stack([score(design, self.layout.weights(individual, layer), part) for layer, part in layers], 1)


def score(design: Design, weights: Weights, features: Tensor, is_token: Tensor | None = None) -> Tensor:
    """Map (rows, heads, tokens, features), oldest token first, to (rows, heads, tokens) scores.

    ``is_token`` is false for the padding at the front of a row.
    """
    hidden = _attention_block(design, weights, features, is_token) if design.scorer == "bam" else features
    for layer in range(design.depth - 1):
        output = getattr(functional, design.mlp_activation)(_linear(weights, f"mlp{layer}", hidden))
        hidden = hidden + output if (design.mlp_residual if layer else design.mlp_residual_first) else output
    return _linear(weights, f"mlp{design.depth - 1}", hidden).squeeze(-1)


def _attention_block(design: Design, weights: Weights, features: Tensor, is_token: Tensor | None) -> Tensor:
    # Reversed in time, the backward mask is the causal one that the fused kernels know, and it hides the padding.
    is_reversed, mask = design.bam_mask == "backward", None
    projected = _linear(weights, "qkv", features.flip(2) if is_reversed else features).flatten(0, 1)
    query, key, value = projected.unflatten(-1, (3, design.bam_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    if is_token is not None and not is_reversed:
        mask = is_token.flatten(0, 1)[:, None, None] | torch.eye(key.shape[2], dtype=torch.bool, device=key.device)
        mask = mask.tril() if design.bam_mask == "forward" else mask
    is_causal = mask is None and design.bam_mask != "none"
    mixed = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)
    mixed = (mixed.flip(2) if is_reversed else mixed).transpose(1, 2).flatten(2).unflatten(0, features.shape[:2])
    output = _linear(weights, "out", mixed)
    if not design.bam_multiplies:
        return features + output
    added, factor = output.chunk(2, -1)
    return torch.addcmul(added, features, 1 + factor)


def _linear(weights: Weights, name: str, inputs: Tensor) -> Tensor:
    matrix, bias = weights[name], weights.get(f"{name}_bias")
    if matrix.shape[1] == 1:  # one product for all heads, with no copy of the matrix for each
        outputs = (inputs.flatten(1, 2) @ matrix[:, 0]).unflatten(1, inputs.shape[1:3])
    else:
        outputs = inputs @ matrix
    return outputs if bias is None else outputs + bias


def _shapes_of_parts(design: Design) -> dict[str, Shapes]:
    layers, features = [], design.features
    if design.scorer == "bam":
        layers.append(("qkv", features, 3 * design.bam_width, design.bam_bias))
        layers.append(("out", design.bam_width, features * (1 + design.bam_multiplies), design.bam_bias))
    widths = [features, *[design.mlp_width or features] * (design.depth - 1), 1]
    layers += [(f"mlp{layer}", widths[layer], widths[layer + 1], design.mlp_bias) for layer in range(design.depth)]
    scorer: Shapes = {}
    for name, inputs, outputs, has_bias in layers:
        scorer |= {name: (inputs, outputs)} | ({f"{name}_bias": (1, outputs)} if has_bias else {})
    return {
        "features": {"ema": (1, 1)} if design.learned_ema else {},
        "scorer": scorer,
        "selection": {"threshold": (1, 1)} if design.selection == "learned_threshold" else {},
    }


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _unpacked(block: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    pieces = block.split([math.prod(shape) for shape in shapes.values()], -1) if shapes else ()
    return {name: piece.unflatten(-1, shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
