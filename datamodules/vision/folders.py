"""Images in a tree of folders, of which the top ones are the classes."""

import hashlib
import io
import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_tasks.core.console import display_path, warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.vision.decoding import SUFFIXES, UNSUPPORTED_SUFFIXES, BadImage, Decoder
from lightning_tasks.datamodules.vision.image_set import ImageSet, Reader

CHECKED_FILES, CHECKED_BYTES = 2000, 250_000_000
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def visible_entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """In order of name, without what an operating system or an editor has left there."""
    try:
        with os.scandir(folder) as entries:
            visible = [each for each in entries if not each.name.startswith(".") and each.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be listed ({error.strerror}). Check the path and its permissions."
        ) from error
    return sorted(visible, key=lambda entry: entry.name)


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :].lower()


class FolderImages(ImageSet):
    """Only the names are listed. No file is opened until it is wanted.

    Args:
        origin: A folder, or one image.
        labelled: Take each top folder as a class. Otherwise every image counts, and has the label 0.
    """

    def __init__(self, origin: Path, labelled: bool) -> None:
        self.origin, self._root = origin, str(origin if origin.is_dir() else origin.parent)
        found = list(_walk(self._root, "", {origin.resolve()})) if origin.is_dir() else [origin.name]
        if others := [name for name in found if suffix_of(name) in UNSUPPORTED_SUFFIXES]:
            warn(
                f"{display_path(origin)}: {len(others):,} files such as {others[0]} are ignored. "
                "Convert them to JPEG or PNG."
            )
        names = [name for name in found if suffix_of(name) not in UNSUPPORTED_SUFFIXES]
        if not names:
            raise InputError(
                f"{origin}: holds no pictures. Give a folder with JPEG, PNG, WebP, BMP, GIF or TIFF files."
            )
        self._labels = np.zeros(len(names), np.int64)
        if labelled:
            names = self._sort_into_classes(names)
        # One array and not a list, whose pages each forked worker would come to copy.
        self._names = np.array([os.fsencode(name) for name in names])

    def __len__(self) -> int:
        return len(self._names)

    def read(self, index: int, reader: Reader) -> tuple[Tensor, int]:
        return reader(self._path(index)), int(self._labels[index])

    def labels(self) -> np.ndarray:
        return self._labels

    def name(self, index: int) -> str:
        return display_path(self._path(index))

    def key(self, index: int) -> str:
        return unicodedata.normalize("NFC", os.fsdecode(self._names[index]).rpartition(".")[0])

    def contents(self, decoder: Decoder) -> list[bytes | BadImage] | None:
        if len(self) > CHECKED_FILES:
            return None
        paths, total = [Path(self._path(index)) for index in range(len(self))], 0
        for path in paths:
            with suppress(OSError):
                total += path.stat().st_size
        # A JPEG decodes several times faster to an eighth of its size, and fails all the same.
        return None if total > CHECKED_BYTES else [_examine(path, replace(decoder, max_side=8)) for path in paths]

    def _path(self, index: int) -> str:
        return f"{self._root}/{os.fsdecode(self._names[index])}"

    def _sort_into_classes(self, names: list[str]) -> list[str]:
        inside = [name for name in names if "/" in name]
        if not inside:
            raise InputError(
                f"{self.origin}: has pictures but no class folders. Move each into a folder named for its class, as in "
                f"{Path(self._root).name}/cat/{names[0]}. Only predict takes pictures without classes."
            )
        if loose := [name for name in names if "/" not in name]:
            warn(
                f"{display_path(self.origin)}: {len(loose):,} pictures such as {loose[0]} "
                "are in no class folder, and ignored."
            )
        # macOS writes an accent as a letter of its own.
        folders = [unicodedata.normalize("NFC", name.partition("/")[0]) for name in inside]
        self.classes = sorted(set(folders))
        numbers = {name: label for label, name in enumerate(self.classes)}
        self._labels = np.array([numbers[folder] for folder in folders], np.int64)
        return inside


def _walk(folder: str, prefix: str, above: set[Path]) -> Iterator[str]:
    entries = visible_entries(folder)
    if prefix and {"provenance.json", "config.yaml"} <= {entry.name for entry in entries}:
        return  # a run folder, with its figures
    for entry in entries:
        if entry.is_dir():
            if (real := Path(entry.path).resolve()) not in above:  # a link may lead back up
                yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif (suffix := suffix_of(entry.name)) in SUFFIXES or suffix in UNSUPPORTED_SUFFIXES:
            yield prefix + entry.name


def _examine(path: Path, decoder: Decoder) -> bytes | BadImage:
    try:
        data = path.read_bytes()
        decoder(io.BytesIO(data), display_path(path))
    except OSError as error:
        return BadImage(f"{display_path(path)}: cannot be read ({error.strerror})")
    except BadImage as error:
        return error
    return hashlib.blake2b(data, digest_size=16).digest()
