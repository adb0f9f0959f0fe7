"""From an image's file to its pixels, by way of the cache of decoded images if there is one."""

import hashlib
import io
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core.console import display_path, warn
from lightning_tasks.datamodules.vision.decoding import Decoder
from lightning_tasks.storage.stores import BadFile

# An entry has its source's size, modification time and change time, the image's height and width, and RGB bytes.
_HEADER = struct.Struct("<3q2I")
_FORMAT = 1


class Reader:
    """Opens and decodes images, and keeps their pixels in ``cache_folder`` if one is given.

    The cache has a file for each image, so that workers and ranks can fill it together without a lock. An entry is used
    only while its source's size and times are unchanged, and may be deleted at any time.
    """

    def __init__(self, decoder: Decoder, cache_folder: Path | None = None) -> None:
        self.decoder, self._folder, self._is_full = decoder, cache_folder, False

    def __call__(
        self, source: str, offset: int = 0, data: bytes | None = None, name: Callable[[], str] | None = None
    ) -> Tensor:
        """Return an image as uint8 (3, H, W), or raise BadFile.

        Args:
            source: The image's file, or the file that contains it.
            offset: The image's place within that file.
            data: The image's bytes, if it is contained in ``source``.
            name: Returns what to call the image in a message.
        """

        def decode() -> Tensor:
            with Path(source).open("rb") if data is None else io.BytesIO(data) as file:
                return self.decoder(file, "")

        try:
            return decode() if self._folder is None else self._cached(self._folder, source, offset, decode)
        except (BadFile, OSError) as error:
            place = display_path(source) + ("" if data is None else f", the record at byte {offset:,}")
            problem = str(error) if isinstance(error, BadFile) else f": cannot be read ({error.strerror})"
            raise BadFile((place if name is None else name()) + problem) from error

    def _cached(self, folder: Path, source: str, offset: int, decode: Callable[[], Tensor]) -> Tensor:
        # The change time gives away a replacement that kept the size and the modification time.
        status = os.stat(source)  # noqa: PTH116 - a Path for each image costs as much as this call
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        key = hashlib.blake2b(repr((_FORMAT, source, offset, self.decoder)).encode(), digest_size=16).hexdigest()
        entry = folder / f"{key[:2]}/{key[2:]}.rgb"
        with suppress(OSError, struct.error, ValueError), entry.open("rb", buffering=0) as file:
            *saved, height, width = _HEADER.unpack(file.read(_HEADER.size))
            if tuple(saved) == stamp and 0 < height * width <= self.decoder.max_pixels:
                pixels = np.empty((height, width, 3), np.uint8)
                if file.readinto(pixels.data) == pixels.nbytes:
                    return torch.from_numpy(pixels).permute(2, 0, 1)
        image = decode()
        if not self._is_full:
            self._write(entry, stamp, image)
        return image

    def _write(self, entry: Path, stamp: tuple[int, int, int], image: Tensor) -> None:
        # There is no fsync, since an entry that a power cut leaves short is simply decoded again.
        partial = entry.with_suffix(f".{os.getpid()}.partial")
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(_HEADER.pack(*stamp, *image.shape[1:]))
                file.write(image.permute(1, 2, 0).contiguous().numpy().data)
            partial.replace(entry)
        except OSError as error:
            self._is_full = True
            warn(f"{self._folder}: cannot be written ({error.strerror}), so uncached images are decoded each time.")
            with suppress(OSError):
                partial.unlink()
