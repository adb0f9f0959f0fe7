"""Images that are files in a folder or an archive, and the class folders that label them."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from os.path import commonprefix

import numpy as np
from torch import Tensor

from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.base import SPLIT_OF_NAME
from lightning_tasks.datamodules.vision.decoding import (
    IMAGE_EXTENSIONS,
    READ_FORMATS,
    UNSUPPORTED_EXTENSIONS,
    Decoder,
    Reader,
)
from lightning_tasks.datamodules.vision.formats.base import EncodedImages, ImageSet
from lightning_tasks.datamodules.vision.labels import Labels, coded
from lightning_tasks.storage.stores import Archive, BadFile, Store, extension_of

CHECKED_FILES, CHECKED_BYTES = 2000, 250_000_000
_SIZED_FILES = 300_000
_STORE_WORD = re.compile(
    r"images?|imgs?|jpe?gs?|jpegimages|pngs?|pictures|pics|photos|files|data|(data)?set|shards?|part|batch"
)


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def split_of(name: str) -> str | None:
    """Return the split that a word in a file's or a folder's name stands for, if any does."""
    return next((SPLIT_OF_NAME[word] for word in words_of(name) if word in SPLIT_OF_NAME), None)


def is_place_name(name: str) -> bool:
    """Return whether a folder is named for a split or for holding images, like train_images, and not for a class."""
    words = words_of(name)
    return bool(words) and all(word in SPLIT_OF_NAME or _STORE_WORD.fullmatch(word) for word in words)


def speaks_of_store(name: str) -> bool:
    """Return whether any word of a name is such a word, as in HAM10000_images_part_1 or train_station."""
    return any(map(is_place_name, words_of(name)))


def may_be_stores(folders: Sequence[str]) -> bool:
    """Return whether a table beside these folders is a better guide to the labels than the folders' names."""
    return 2 * sum(map(speaks_of_store, folders)) + (not folders or any(map(is_place_name, folders))) > len(folders)


class StoredImages(EncodedImages):
    """Images that are the files ``names`` below a store's ``folder``. No file is opened until it is read."""

    def __init__(self, store: Store, folder: str, names: Sequence[str], labels: Labels | None) -> None:
        self.origin, self._store, self._folder = store.path / folder, store, folder
        # One array and not a list, whose pages each forked worker would come to copy.
        self._names = np.array(os.fsencode("\0".join(names)).split(b"\0"))
        self._take(labels, len(names))
        self.table: str | None = None  # the table that gave the labels
        self.rows = np.empty(0, int)  # its rows that label these images

    def __len__(self) -> int:
        return len(self._names)

    def read(self, index: int, reader: Reader) -> tuple[Tensor, int]:
        name, label = self._name(index), int(self._labels[index])
        if not isinstance(self._store, Archive):
            return reader(f"{self._store.path}/{name}"), label
        archive, offset, _ = self._store.locate(name)
        return reader(str(archive), offset, self._store.read(name), lambda: self.name(index)), label

    def data(self, index: int) -> bytes:
        return self._store.read(self._name(index))

    def name(self, index: int) -> str:
        return self._store.shown(self._name(index))

    def keys(self, indices: np.ndarray) -> Iterator[str]:
        names = os.fsdecode(b"\0".join(self._names[indices].tolist())).split("\0")
        return self._keys_of(indices, names[: len(indices)])

    def shared_with(self, other: ImageSet) -> int:
        if not isinstance(other, StoredImages):
            return 0
        if self.origin != other.origin and self.table is not None and self.table == other.table:
            return len(np.intersect1d(self.rows, other.rows))
        return len(np.intersect1d(self._names, other._names)) if self.origin == other.origin else 0

    def sizes(self) -> np.ndarray | None:
        if len(self) > _SIZED_FILES:
            return None
        return np.array([self._store.size(self._name(index)) for index in range(len(self))])

    def contents(self, decoder: Decoder) -> list[bytes | BadFile] | None:
        if len(self) > CHECKED_FILES or sum(self._store.size(self._name(n)) for n in range(len(self))) > CHECKED_BYTES:
            return None
        return self._examined(decoder)

    def _name(self, index: int) -> str:
        return self._folder + os.fsdecode(self._names[index])


def listed_images(store: Store, folder: str) -> tuple[list[str], list[BadFile]]:
    """Return the images below a folder, and an error for each of an unsupported format that has no JPEG twin."""
    found, extensions = list(store.files(folder, IMAGE_EXTENSIONS)), tuple(UNSUPPORTED_EXTENSIONS)
    if others := [name for name in found if name.lower().endswith(extensions)]:
        found = [name for name in found if extension_of(name) not in UNSUPPORTED_EXTENSIONS]
        stems = {name.rpartition(".")[0] for name in found}
        others = [name for name in others if name.rpartition(".")[0] not in stems]
    kinds = {store.shown(folder + name): extension_of(name)[1:].upper() for name in others}
    unread = [BadFile(f"{name}: is {kind}, and only {READ_FORMATS} are read") for name, kind in kinds.items()]
    if not found and unread:
        raise InputError(f"{unread[0]}. Convert the images.")
    if not found:
        raise InputError(f"{store.path / folder}: holds no images. {READ_FORMATS} files are read.")
    return found, unread


def in_class_folders(store: Store, folder: str, names: list[str], classes: Sequence[str] | None) -> StoredImages:
    """Return the images called ``names`` below a folder, each with its top folder as its class.

    If ``classes`` lists all of those folders, it gives their order.
    """
    origin, inside = store.path / folder, [name for name in names if "/" in name]
    if not inside:
        raise InputError(
            f"{origin}: has images but no class folders. Move each into a folder named for its class, as in "
            f"{origin.name}/cat/{names[0]}, or give a table as data.labels_path. "
            "Only predict takes images without classes."
        )
    if loose := [name for name in names if "/" not in name]:
        warn(f"{store.shown(folder)}: {len(loose):,} images such as {loose[0]} are in no class folder, and ignored.")
    tops, codes = coded([name.partition("/")[0] for name in inside])
    found = [unicodedata.normalize("NFC", name) for name in tops]  # macOS writes an accent as a letter of its own
    order = classes if classes and {*classes} >= {*found} else None
    return StoredImages(store, folder, inside, Labels.of([(name,) for name in found], codes, False, order=order))


def refuse_store_folders(images: StoredImages, listed: Sequence[str] | None, strict: bool) -> None:
    """Raise if the class folders are named like splits or like ``images``, unless the user has listed them as classes.

    With ``strict`` one such folder among real classes is refused too.
    """
    folders = images.classes or []
    if listed and {*listed} >= {*folders}:
        return
    # Folders called jpeg and png, or set1 and set2, may be classes.
    suspects = [name for name in folders if split_of(name) or re.search("im(a|g)", name.lower())]
    if suspects == folders and all(map(is_place_name, folders)):
        raise InputError(
            f"{images.origin}: its folders {', '.join(folders[:5])} are named as splits or stores, and not as classes. "
            "Give a table of labels as data.labels_path, or the folder that holds the class folders. "
            "If they are classes, give --data.format folders."
        )
    is_suspect = speaks_of_store if len(folders) < 20 and may_be_stores(folders) else is_place_name
    suspects = [name for name in suspects if is_suspect(name) and name.lower() != "train"]  # which may be a vehicle
    if strict and suspects:
        raise InputError(
            f"{images.origin}: its folder {suspects[0]} is named like a split or a folder of images. "
            "Move it out, or give a table as data.labels_path. If it is a class, give --data.format folders."
        )


def below_common_folder(store: Store, folder: str, files: list[str], labels: Labels) -> StoredImages:
    """Return a table's images relative to their common folder, so that their keys do not depend on its depth."""
    common = "".join(commonprefix(files).rpartition("/")[:2])  # noqa: RUF071 - commonpath would split a million
    names = [name[len(common) :] for name in files] if common else files
    images = StoredImages(store, folder + common, names, labels)
    images.has_columns = True
    return images
