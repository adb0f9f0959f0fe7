"""Opening a split's images, whatever format holds them."""

from pathlib import Path

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import read_text
from lightning_tasks.datamodules.vision.config import Format, VisionDataConfig
from lightning_tasks.datamodules.vision.decoding import EXTENSIONS, IMAGE_EXTENSIONS
from lightning_tasks.datamodules.vision.formats import parquet
from lightning_tasks.datamodules.vision.formats.arrays import IDX_IMAGES_FILE, read_cifar, read_idx_images
from lightning_tasks.datamodules.vision.formats.base import ImageSet
from lightning_tasks.datamodules.vision.formats.folders import (
    StoredImages,
    in_class_folders,
    is_place_name,
    listed_images,
    refuse_store_folders,
    split_of,
)
from lightning_tasks.datamodules.vision.formats.label_table import LabelTable, by_table, check_against_folders
from lightning_tasks.datamodules.vision.formats.tfrecords import RecordImages, shards_at
from lightning_tasks.datamodules.vision.formats.webdataset import by_sidecars, sidecar_of
from lightning_tasks.datamodules.vision.labels import ColumnChoice
from lightning_tasks.datamodules.vision.layouts import PARQUET, LayoutFinder, Place
from lightning_tasks.storage.stores import Archive, BadFile, Folder, extension_of

_READ = "a folder, an image, or a zip, uncompressed tar, Parquet, TFRecord, IDX or CIFAR file"
_MAX_NAMES_BYTES = 10_000_000


def open_images(place: Place, config: VisionDataConfig, labelled: bool = True) -> tuple[ImageSet, list[BadFile]]:
    """Return a split's images, and what is wrong with those that a table names in vain or whose format is not read."""
    choice, names, strict = ColumnChoice(config), config.class_names, config.strict_layout or not labelled
    path, store, folder = place.path, place.store, place.folder
    if place.files and extension_of(place.files[0].name) == PARQUET:
        return parquet.ParquetImages(place.files, choice, names, labelled), []
    if place.files:
        return read_cifar(place.files), []
    if not path.is_dir() and IDX_IMAGES_FILE.fullmatch(path.name):
        return read_idx_images(path, labelled), []
    may_be_shards = place.table is None and not place.has_class_folders and not isinstance(store, Archive)
    if may_be_shards and (shards := shards_at(path)):
        hidden = [each.resolve() for each in place.hidden]
        return RecordImages(path, [shard for shard in shards if shard.resolve() not in hidden], labelled), []
    if store is None:
        if extension_of(path.name) not in EXTENSIONS:
            refuse_other_kind(path, _READ)
            raise InputError(f"{path}: is neither an image nor a dataset's file. Give {_READ}.")
        store, files, unread = Folder(path.parent), [path.name], list[BadFile]()
    else:
        files, unread = listed_images(store, folder)
    unread = unread if strict else []
    if not labelled:
        return StoredImages(store, folder, files, None), unread
    if place.table is not None:
        names = names or _names_in(place.names_file)
        images, missing = by_table(store, folder, files, place.table, place.split, place.siblings, names)
        return images, [*unread, *missing] if missing else []  # an image without a row is not wanted
    if isinstance(store, Archive) and not place.has_class_folders and sidecar_of(store, folder + files[0]):
        return by_sidecars(store, folder, files, choice, names or _names_in(place.names_file)), unread
    images = in_class_folders(store, folder, files, names)
    if not place.has_class_folders:
        refuse_store_folders(images, names, strict)
    if strict and place.table_beside is not None:
        table, has_splits = LabelTable.read(*place.table_beside, choice), split_of(path.name) is not None
        check_against_folders(images, [name for name in files if "/" in name], table, has_splits)
    return images, unread


def has_labels(place: Place, choice: ColumnChoice) -> bool:
    """Return whether a split has labels, which a competition's test split does not."""
    if place.files and extension_of(place.files[0].name) == PARQUET:
        return parquet.has_labels(place.files[0], choice)
    if place.table is not None:
        return place.table.has_labels(place.split)
    if (store := place.store) is None or shards_at(place.path):
        return True
    first = next(store.files(place.folder, IMAGE_EXTENSIONS), "")
    if isinstance(store, Archive) and sidecar_of(store, place.folder + first):
        return True
    return any(place.has_class_folders or not is_place_name(name) for name in store.entries(place.folder)[0])


def open_everything(path: Path, format: Format, config: VisionDataConfig) -> list[tuple[ImageSet, list[BadFile]]]:
    """Return all images at a path, without labels, as ``open_images`` returns them for each split."""
    layout = LayoutFinder("path", format, None).layout(path)
    places = [place for place in (layout.train, layout.val, layout.test) if place is not None]
    if all(isinstance(place.store, Folder) and not shards_at(place.path) for place in places):
        places = [Place(path, store=Folder(path))]
    return [open_images(place, config, labelled=False) for place in places]


def names_of_labels(place: Place) -> list[str] | None:
    """Return the names of numbered labels, from classes.txt or from the class folders beside the shards."""
    if names := _names_in(place.names_file):
        return names
    if place.path.name.lower().endswith("_records") and (source := place.path.with_name("train")).is_dir():
        return Folder(source).entries("")[0] or None
    return None


def _names_in(file: Path | None) -> list[str] | None:
    if file is None:
        return None
    text = read_text(file, _MAX_NAMES_BYTES).replace("\xa0", " ")
    names = [line.strip() for line in text.split("\n") if line.strip()]
    if not names or len(set(names)) < len(names):
        raise InputError(f"{file}: give each class's name once, on a line of its own.")
    return names
