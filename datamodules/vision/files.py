"""Opening a split's pictures, whatever holds them."""

from collections.abc import Sequence
from pathlib import Path

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import read_text
from lightning_tasks.datamodules.vision import parquet
from lightning_tasks.datamodules.vision.cifar import read_cifar
from lightning_tasks.datamodules.vision.decoding import SUFFIXES, BadImage
from lightning_tasks.datamodules.vision.folders import StoredImages, in_class_folders, is_place_name, listed_pictures
from lightning_tasks.datamodules.vision.idx import IMAGES_FILE, read_idx_images
from lightning_tasks.datamodules.vision.image_set import ImageSet
from lightning_tasks.datamodules.vision.labelling import by_sidecars, by_table, sidecar_of
from lightning_tasks.datamodules.vision.labels import ColumnChoice
from lightning_tasks.datamodules.vision.layouts import PARQUET, Finder, Place
from lightning_tasks.datamodules.vision.records import RecordImages, shards_at
from lightning_tasks.datamodules.vision.stores import Archive, Folder, suffix_of

_NAMES_FILE = "classes.txt"
_MAX_NAMES_BYTES = 10_000_000


def open_images(
    place: Place, labelled: bool, choice: ColumnChoice, names: Sequence[str] | None = None
) -> tuple[ImageSet, list[BadImage]]:
    """Also the pictures that its table names in vain. ``names`` are what numbered labels stand for."""
    path, store, folder = place.path, place.store, place.folder
    if place.files and suffix_of(place.files[0].name) == PARQUET:
        return parquet.ParquetImages(place.files, choice, names, labelled), []
    if place.files:
        return read_cifar(place.files), []
    if not path.is_dir() and IMAGES_FILE.fullmatch(path.name):
        return read_idx_images(path, labelled), []
    if place.table is None and not isinstance(store, Archive) and (shards := shards_at(path)):
        return RecordImages(path, shards, labelled), []
    if store is None:
        if suffix_of(path.name) not in SUFFIXES:
            raise InputError(
                f"{path}: is no picture, and no file of a format that holds some. If it is compressed, unpack it first."
            )
        store, pictures = Folder(path.parent), [path.name]
    else:
        pictures = listed_pictures(store, folder)
    if not labelled:
        return StoredImages(store, folder, pictures, None), []
    if place.table is not None:
        return by_table(
            store, folder, pictures, place.table, place.split, place.siblings, names or _names_beside(store.path)
        )
    if isinstance(store, Archive) and (
        found := by_sidecars(store, folder, pictures, choice, names or _names_beside(store.path))
    ):
        return found, []
    return in_class_folders(store, folder, pictures), []


def has_labels(place: Place, choice: ColumnChoice) -> bool:
    """A competition's test split holds bare pictures."""
    if place.files and suffix_of(place.files[0].name) == PARQUET:
        return parquet.has_labels(place.files[0], choice)
    if place.table is not None:
        return place.table.has_labels(place.split)
    if (store := place.store) is None or shards_at(place.path):
        return True
    if isinstance(store, Archive) and sidecar_of(store, place.folder + next(store.pictures(place.folder), "")):
        return True
    return not all(map(is_place_name, store.entries(place.folder)[0]))


def open_everything(path: Path, use_tfrecords: bool, choice: ColumnChoice) -> list[ImageSet]:
    """All images at a path, without labels."""
    layout = Finder("path", use_tfrecords, None).layout(path)
    places = [place for place in (layout.train, layout.val, layout.test) if place is not None]
    if all(isinstance(place.store, Folder) and not shards_at(place.path) for place in places):
        places = [Place(path, store=Folder(path))]
    return [open_images(place, False, choice)[0] for place in places]


def names_of_labels(images: ImageSet) -> list[str] | None:
    """For numbered labels: the lines of a classes.txt beside the files, or the class folders that they came from."""
    origin = images.origin
    if names := _names_beside(origin):
        return names
    if origin.name.lower().endswith("_records") and (source := origin.with_name("train")).is_dir():
        return Folder(source).entries("")[0] or None
    return None


def _names_beside(origin: Path) -> list[str] | None:
    for folder in (origin, origin.parent) if origin.is_dir() else (origin.parent,):
        for name in Folder(folder).entries("")[1]:
            if name.lower() == _NAMES_FILE:
                file = folder / name
                text = read_text(file, _MAX_NAMES_BYTES).replace("\xa0", " ")
                names = [line.strip() for line in text.split("\n") if line.strip()]
                if not names or len(set(names)) < len(names):
                    raise InputError(f"{file}: give each class's name once, on a line of its own.")
                return names
    return None
