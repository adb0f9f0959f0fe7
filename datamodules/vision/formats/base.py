"""What the formats have in common: numbered images, each with a name and a label."""

import hashlib
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_tasks.datamodules.vision.decoding import Decoder, Reader
from lightning_tasks.datamodules.vision.labels import Labels
from lightning_tasks.storage.stores import BadFile

COMPARED_BYTES = 1_000_000_000  # the most that is read to find the copies of images in a large set


def digest_of(data: bytes | memoryview) -> bytes:
    """Return a hash that exact copies of an image share."""
    return hashlib.blake2b(data, digest_size=16).digest()


class ImageSet(ABC):
    """The images of one dataset or split, by index. ``classes`` names its labels, or is None for bare numbers."""

    origin: Path
    classes: list[str] | None = None
    native_size: int | None = None  # the images' size, if all are small and of one size
    named: Labels | None = None  # the labels with their names, unless they are bare numbers
    blocks: np.ndarray | None = None  # each image's block, if they are best read a few blocks at a time
    blocks_at_once = 1
    has_columns = False  # whether its labels come from columns that the user may name
    _labels: np.ndarray

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int, reader: Reader) -> tuple[Tensor, int]:
        """Return an image as uint8 (C, H, W) with its label, or raise BadFile."""

    def labels(self) -> np.ndarray:
        """Return every image's label."""
        return self._labels

    @abstractmethod
    def name(self, index: int) -> str:
        """Return the path by which a user finds an image."""

    def data(self, index: int) -> bytes | None:
        """Return the bytes of an image's file, or None if it is held as pixels."""
        return None

    def absent_classes(self) -> list[str]:
        """Return the classes that the data names and that no image has."""
        return [] if self.named is None else list(compress(self.named.classes, self.named.counts() == 0))

    def keys(self, indices: np.ndarray) -> Iterator[str]:
        """Yield a key for each image that stays the same when the dataset is moved, or copied at a smaller size."""
        return map(str, indices.tolist())

    def shared_with(self, other: "ImageSet") -> int:
        """Return how many of its files, or of its table's rows, another set has too."""
        return 0

    def sizes(self) -> np.ndarray | None:
        """Return the size in bytes of each image's ``data``, or None if that would take long."""
        return None

    def allow_any_order(self, folder: Path | None) -> None:
        """Make the images readable in any order, through a temporary copy in that folder or in the system's."""
        raise NotImplementedError

    def contents(self, decoder: Decoder) -> list[bytes | BadFile] | None:
        """Return each image's hash or what is wrong with it, or None if the set is too large to read through."""
        return None

    def _of_each(self, number: Callable[[int], int]) -> np.ndarray:
        """Return a number for each image. A bad image gets 0, and is reported only when it is wanted."""
        numbers = np.zeros(len(self), np.int64)
        for index in range(len(self)):
            with suppress(BadFile):
                numbers[index] = number(index)
        return numbers


class EncodedImages(ImageSet):
    """Images that are files with names, and whose classes have names."""

    @abstractmethod
    def data(self, index: int) -> bytes: ...

    def _take(self, labels: Labels | None, count: int) -> None:
        self.named, self.classes = labels, None if labels is None else labels.classes
        self._labels = np.zeros(count, np.int64) if labels is None else labels.rarest()

    def _keys_of(self, indices: np.ndarray, names: Iterable[str]) -> Iterator[str]:
        """Yield the keys that the images would have in class folders, so that every format holds out the same."""
        folders = [f"{name}/" for name in self.classes or ()] if self.named and not self.named.is_multi else None
        for label, name in zip(self._labels[indices].tolist(), names, strict=True):
            key = unicodedata.normalize("NFC", name.rpartition(".")[0] or name)
            folder = folders[label] if folders else ""
            yield key if key.startswith(folder) else folder + key

    def _examined(self, decoder: Decoder) -> list[bytes | BadFile]:
        found: list[bytes | BadFile] = []
        # A JPEG decodes several times faster to an eighth of its size, and fails all the same.
        reader = Reader(replace(decoder, max_side=8, white_level=1))
        for index in range(len(self)):
            try:
                reader(str(self.origin), index, data := self.data(index), partial(self.name, index))
                found.append(digest_of(data))
            except BadFile as error:
                found.append(error)
        return found
