"""What decides which tokens stay in a cache: the interface, and the evolved memory."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import PathLike
from lightning_tasks.memory.cache.selection import with_newest
from lightning_tasks.memory.design import Design
from lightning_tasks.memory.features import Spectrogram, Tracker, recency_features
from lightning_tasks.memory.network import Layout, score
from lightning_tasks.runtime import random_state

_LEAST_DEVIATION = 1e-7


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


class MemoryPolicy(Policy):
    """A network that scores each token by the spectrogram of its attention.

    Args:
        design: Its settings.
        parameters: The flat vector, or (members, size) for a population. Default: zeros.
        mean: Of the spectrogram, for each frequency. Without it the features stay raw.
        var: The same for its variance.
        seed: For probabilistic selection.
    """

    def __init__(
        self,
        design: Design | None = None,
        parameters: Tensor | None = None,
        mean: Tensor | None = None,
        var: Tensor | None = None,
        seed: int = 0,
    ) -> None:
        self.design, self.parameters, self.mean, self.var, self.seed = design or Design(), parameters, mean, var, seed
        self.interval, self.cache_size = self.design.interval, self.design.cache_size
        self._layout = Layout(self.design)
        self._on_device: dict[torch.device, tuple[Tensor, Tensor, Tensor]] = {}

    @staticmethod
    def load(source: PathLike, **settings: Any) -> "MemoryPolicy":
        """From a run folder, a checkpoint of ours or of evo-memory, or an exported .safetensors file.

        Args:
            source: The file or folder.
            settings: These override the file's: any of ``Design``, and ``evaluate`` as mean or best.
        """
        from lightning_tasks.memory.original import load_policy

        return load_policy(source, settings)

    def __repr__(self) -> str:
        changed = {key: value for key, value in vars(self.design).items() if value != getattr(Design, key)}
        return f"MemoryPolicy({', '.join(f'{key}={value!r}' for key, value in changed.items())})"

    @property
    def common_tokens(self) -> int:
        if self.design.learned_ema:
            return 0
        idle_updates = (self.cache_size or 0) // self.interval if self.design.selection == "top_k" else 0
        return (idle_updates + 1) * self.interval - 1

    def bind(self, layers: int, heads: int) -> None:
        self._layout = Layout(self.design, layers, heads)
        self._on_device.clear()
        if self.parameters is not None and self.parameters.shape[-1] != self._layout.size:
            raise InputError(
                f"The memory has {self.parameters.shape[-1]:,} parameters, and its settings need "
                f"{self._layout.size:,} on {layers} layers of {heads} KV heads. Give the settings and, unless it is "
                "shared, the kind of model that it was evolved with."
            )

    def tracker(self, layer: int, members: Tensor | None, device: torch.device) -> Spectrogram:
        design = self.design
        if not design.learned_ema:
            return Spectrogram(design.window, design.hop, design.ema)
        return Spectrogram(design.window, design.hop, self._weights(layer, members, device)["ema"][..., 0].sigmoid())

    def judge(self, candidates: Candidates) -> Verdict:
        design, positions, spectrum = self.design, candidates.positions, candidates.tracker.average
        _, mean, deviation = self._tensors(positions.device)
        ages = candidates.seen - 1 - positions + design.recency_from
        features = torch.cat([recency_features(ages, design.recency_features), (spectrum - mean) / deviation], -1)
        weights = self._weights(candidates.layer, candidates.members, positions.device)
        scores = score(design, weights, features, positions >= 0 if candidates.has_fillers else None)
        if design.selection == "top_k":
            return Verdict(scores, scores, None, features, spectrum)
        ranking = with_newest(scores)
        threshold = design.threshold_shift + self._threshold(candidates, weights)
        return Verdict(scores, ranking, ranking >= threshold, features, spectrum)

    def _threshold(self, candidates: Candidates, weights: dict[str, Tensor]) -> Tensor | float:
        if self.design.selection == "learned_threshold":
            return weights["threshold"][..., 0].exp()
        if self.design.selection != "probabilistic":
            return 0.0
        # A score beats logistic noise with probability sigmoid(score). Drawn by position, it is the same in any batch.
        positions, draws = candidates.positions, random_state.generator(self.seed, candidates.layer, candidates.seen)
        noise = torch.from_numpy(draws.logistic(size=(positions.shape[1], candidates.seen)).astype(np.float32))
        noise = noise.to(positions.device).expand(len(positions), -1, -1)
        return self.design.temperature * noise.gather(2, positions.clamp(min=0).long())

    def _weights(self, layer: int, members: Tensor | None, device: torch.device) -> dict[str, Tensor]:
        population = self._tensors(device)[0]
        if members is None or len(population) == 1:
            return self._layout.weights(population[:1], layer)
        return {name: weight[members] for name, weight in self._layout.weights(population, layer).items()}

    def _tensors(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The population, mean and deviation, copied once to each device that holds a layer."""
        if device not in self._on_device:
            population = torch.atleast_2d(self._layout.initial() if self.parameters is None else self.parameters)
            mean = torch.zeros(()) if self.mean is None else self.mean
            deviation = torch.ones(()) if self.var is None else self.var.sqrt().clamp(min=_LEAST_DEVIATION)
            self._on_device[device] = (
                population.float().to(device),
                mean.float().to(device),
                deviation.float().to(device),
            )
        return self._on_device[device]
