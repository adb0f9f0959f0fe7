"""Batches of uint8 images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.vision.augmentation import Augmentation
from lightning_tasks.datamodules.vision.decoding import BadImage
from lightning_tasks.datamodules.vision.image_set import Reader
from lightning_tasks.datamodules.vision.preprocessing import Preprocessing
from lightning_tasks.datamodules.vision.splits import Split
from lightning_tasks.runtime import random_state
from lightning_tasks.runtime.loader import Batches, Slot, evaluation_batches, training_batches

_ORDER, _AUGMENTATION = 0, 1
_MOST_SUBSTITUTES = 100


@dataclass
class BadFiles:
    """What happens to an image that cannot be used."""

    skip: bool
    _reported: set[str] = field(default_factory=set)

    def meet(self, problems: Sequence[BadImage], on_all_ranks: bool = False) -> None:
        """Raise, or say once that they are left out."""
        if problems and not self.skip:
            more = f", and {len(problems) - 1:,} more cannot be used either" if len(problems) > 1 else ""
            raise InputError(f"{problems[0]}{more}. Repair or remove bad files, or give --data.bad_files skip.")
        for problem in map(str, problems):
            if problem not in self._reported:
                self._reported.add(problem)
                warn(f"{problem}; it is left out.", on_any_rank=not on_all_ranks)


@dataclass
class TrainingBatches(Batches):
    """Full batches of (images, labels). An image that turns out bad gives its place to another."""

    split: Split
    reader: Reader
    bad_files: BadFiles
    batch_size: int
    preprocessing: Preprocessing
    augmentation: Augmentation
    shuffle: bool
    seed: int
    _order: tuple[int, np.ndarray] | None = None

    def count(self, world_size: int) -> int:
        return training_batches(len(self.split), self.batch_size, world_size)

    def make(self, slot: Slot) -> tuple[Tensor, Tensor]:
        if self._order is None or self._order[0] != slot.epoch:
            order = random_state.generator(self.seed, _ORDER, slot.epoch).permutation(len(self.split))
            self._order = (slot.epoch, order if self.shuffle else np.arange(len(self.split)))
        random = random_state.generator(self.seed, _AUGMENTATION, slot.epoch, slot.index, slot.rank)
        size, interpolation = self.preprocessing.image_size, self.preprocessing.interpolation
        images, labels = [], []
        for position in self._order[1][slot.items(self.batch_size)].tolist():
            image, label = self._read(position, random)
            images.append(self.augmentation(image, size, interpolation, random))
            labels.append(label)
        return _stacked(images, size), torch.tensor(labels)

    def _read(self, position: int, random: np.random.Generator) -> tuple[Tensor, int]:
        for _ in range(_MOST_SUBSTITUTES):
            try:
                return self.split.read(position, self.reader)
            except BadImage as error:
                self.bad_files.meet([error])
                position = int(random.integers(len(self.split)))
        raise InputError(f"{self.split.images.origin}: {_MOST_SUBSTITUTES} pictures in a row are bad. Check the data.")


@dataclass
class EvaluationBatches(Batches):
    """Each good image once, in order, with its label or its name. A rank's last batch may be empty."""

    splits: Sequence[Split]
    reader: Reader
    bad_files: BadFiles
    batch_size: int
    preprocessing: Preprocessing
    with_names: bool = False

    def count(self, world_size: int) -> int:
        return evaluation_batches(sum(map(len, self.splits)), self.batch_size, world_size)

    def make(self, slot: Slot) -> tuple[Tensor, Any]:
        images, targets = [], []
        for item in slot.items(self.batch_size, sum(map(len, self.splits))):
            split, position = self._find(item)
            try:
                image, label = split.read(position, self.reader)
            except BadImage as error:
                self.bad_files.meet([error])
                continue
            images.append(self.preprocessing(image))
            targets.append(split.images.name(int(split.indices[position])) if self.with_names else label)
        batch = _stacked(images, self.preprocessing.image_size)
        return batch, targets if self.with_names else torch.tensor(targets, dtype=torch.int64)

    def _find(self, item: int) -> tuple[Split, int]:
        for split in self.splits[:-1]:
            if item < len(split):
                return split, item
            item -= len(split)
        return self.splits[-1], item


def _stacked(images: Sequence[Tensor], size: int) -> Tensor:
    """(N, C, H, W) with the channels last in memory, as they have been since decoding."""
    shape = (len(images), max(map(len, images), default=3), size, size)
    batch = torch.empty(shape, dtype=torch.uint8, memory_format=torch.channels_last)
    for index, image in enumerate(images):
        batch[index] = image
    return batch
