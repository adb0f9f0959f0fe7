"""What the three formats have in common: numbered images, each with a name and a label."""

import io
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_tasks.core.console import display_path
from lightning_tasks.datamodules.vision.cache import ImageCache
from lightning_tasks.datamodules.vision.decoding import BadImage, Decoder


@dataclass(frozen=True)
class Reader:
    """Decodes images, through the cache if there is one."""

    decoder: Decoder
    cache: ImageCache | None = None

    def __call__(self, source: str, offset: int = 0, data: bytes | None = None) -> Tensor:
        """The image in a file, or the one whose ``data`` was found at an offset within it."""

        def decode() -> Tensor:
            with Path(source).open("rb") if data is None else io.BytesIO(data) as file:
                return self.decoder(file, "")

        try:
            return decode() if self.cache is None else self.cache.get(source, offset, decode)
        except (BadImage, OSError) as error:
            place = display_path(source) + ("" if data is None else f", the record at byte {offset:,}")
            problem = str(error) if isinstance(error, BadImage) else f": cannot be read ({error.strerror})"
            raise BadImage(place + problem) from error


class ImageSet(ABC):
    """``classes`` names the set's own labels. It is None if they are bare numbers."""

    origin: Path
    classes: list[str] | None = None
    native_size: int | None = None  # if all images are small and of one size

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int, reader: Reader) -> tuple[Tensor, int]:
        """uint8 (C, H, W) with its label, or BadImage."""

    @abstractmethod
    def labels(self) -> np.ndarray:
        """Every image's label."""

    @abstractmethod
    def name(self, index: int) -> str:
        """How a user finds the image."""

    def key(self, index: int) -> str:
        """What identifies the image wherever the set is moved, and in a shrunk copy of it."""
        return str(index)

    def contents(self, decoder: Decoder) -> list[bytes | BadImage] | None:
        """A digest of each image or what is wrong with it, if the set is small enough to be read through at once."""
        return None
