"""The images of a set that training or validation uses, under one numbering of the classes."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from lightning_tasks.core.errors import InputError, suggest
from lightning_tasks.datamodules.vision.decoding import BadImage
from lightning_tasks.datamodules.vision.image_set import ImageSet, Reader


@dataclass(frozen=True)
class Split:
    """Some of a set's images.

    Args:
        images: The set.
        indices: Those of its images that belong to the split.
        digests: Of every image of the set, if it has been read through.
        labels: What each of the set's own labels becomes. None leaves them as they are.
        is_held_out: Whether the rest of the set is trained on.
    """

    images: ImageSet
    indices: np.ndarray
    digests: Sequence[object] | None = None
    labels: Sequence[int] | None = None
    is_held_out: bool = False

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, position: int, reader: Reader) -> tuple[Tensor, int]:
        index = int(self.indices[position])
        image, label = self.images.read(index, reader)
        if self.labels is not None and label >= len(self.labels):
            raise BadImage(
                f"{self.images.name(index)}: has the label {label}, and there are {len(self.labels)} classes"
            )
        return image, label if self.labels is None else self.labels[label]

    def keys(self) -> set[str]:
        return {self.images.key(index) for index in self.indices.tolist()}

    def without(self, keys: Collection[str]) -> Self:
        return replace(self, indices=self.indices[[self.images.key(i) not in keys for i in self.indices.tolist()]])

    def held_out(self, fraction: float) -> Self:
        """That fraction of each class, chosen by a hash of the names, so that it depends on no seed and no order.

        Images that are known to be copies of one another stay together, and each class keeps one to train on.
        """
        copies: dict[object, list[int]] = {}
        for index in self.indices.tolist():
            copies.setdefault(index if self.digests is None else self.digests[index], []).append(index)
        labels = self.images.labels()
        by_class: dict[int, list[list[int]]] = {}
        for group in sorted(copies.values(), key=lambda group: _hash(self.images.key(group[0]))):
            by_class.setdefault(int(labels[group[0]]), []).append(group)
        counts = {label: min(max(round(fraction * len(own)), 1), len(own) - 1) for label, own in by_class.items()}
        chosen = [index for label, own in by_class.items() for group in own[: counts[label]] for index in group]
        return replace(self, indices=np.array(sorted(chosen), np.int64), is_held_out=True)

    def numbered_by(self, classes: Sequence[str], own: Sequence[str] | None) -> Self:
        """With labels that index ``classes``. Without ``own`` names, its labels are taken to do so already."""
        if own is None:
            return replace(self, labels=range(len(classes)))
        numbers = {name.casefold(): label for label, name in enumerate(classes)}
        numbers |= {name: label for label, name in enumerate(classes)}
        for name in own:
            if name not in numbers and name.casefold() not in numbers:
                nearest = suggest(name, classes, listed=False)
                raise InputError(
                    f"{self.images.origin}: has the class {name}, which the model does not. "
                    f"{nearest + ' ' if nearest.endswith('?') else ''}Rename it or move it out, or give it "
                    "training pictures and start a new run, with --fresh or from the old one with --model.init_from."
                )
        return replace(self, labels=[numbers.get(name, numbers.get(name.casefold(), 0)) for name in own])


def _hash(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="surrogateescape"), digest_size=8).digest()
