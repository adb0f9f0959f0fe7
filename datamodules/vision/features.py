"""Batches of a frozen backbone's features, which are computed once for each image."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core.console import Heartbeat
from lightning_tasks.datamodules.vision.batches import EvaluationBatches, Sampling
from lightning_tasks.runtime import ranks
from lightning_tasks.runtime.loader import Batches, ResumableLoader, Slot, evaluation_batches, training_batches


@dataclass(frozen=True)
class Features:
    """A split's (N, width) features on the CPU, with the targets and each image's position in the split."""

    values: Tensor
    targets: Tensor
    positions: np.ndarray

    @classmethod
    def of(cls, loader: ResumableLoader, backbone: Callable[[Tensor], Tensor]) -> "Features":
        """Compute the features of a loader's images. The ranks divide the batches, and each ends up with all."""
        batches, computed = loader.batches, []
        assert isinstance(batches, EvaluationBatches)
        (rank, world_size), report = ranks.rank_and_world_size(), Heartbeat("features, batch", len(loader))
        for index, (images, targets) in enumerate(loader):
            if len(images):
                positions = batches.positions(Slot(0, index, rank, world_size), len(images))
                computed.append((positions, backbone(images).float().cpu(), targets))
            report(index + 1)
        places, values, targets = zip(
            *sorted((part for shard in ranks.gather(computed) for part in shard), key=lambda part: part[0]), strict=True
        )
        return cls(torch.cat(values), torch.cat(targets), np.concatenate(places))


class FeatureBatches(Batches):
    """Full training batches if ``sampling`` is given, and otherwise batches that hold each image once."""

    def __init__(self, features: Features, batch_size: int, sampling: Sampling | None, strata: np.ndarray) -> None:
        self.features, self.batch_size, self._sampling, self._strata = features, batch_size, sampling, strata
        self._order = (-1, np.arange(len(strata)))

    def count(self, world_size: int) -> int:
        batches = evaluation_batches if self._sampling is None else training_batches
        return batches(len(self._strata), self.batch_size, world_size)

    def make(self, slot: Slot) -> tuple[Tensor, Tensor]:
        if self._sampling is not None and self._order[0] != slot.epoch:
            self._order = slot.epoch, self._sampling.order(len(self._strata), slot.epoch, lambda: self._strata)
        rows = torch.from_numpy(self._order[1][slot.items(self.batch_size, len(self._strata))])
        return self.features.values[rows], self.features.targets[rows]

    def positions(self, slot: Slot, count: int) -> list[int]:
        return self.features.positions[slot.items(self.batch_size, len(self._strata))].tolist()
