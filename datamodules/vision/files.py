"""Which format a path holds, and where its splits lie."""

import re
from dataclasses import dataclass
from pathlib import Path

from lightning_tasks.core.console import display_path, warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import read_text
from lightning_tasks.datamodules.base import SPLIT_OF_NAME
from lightning_tasks.datamodules.vision.decoding import SUFFIXES
from lightning_tasks.datamodules.vision.folders import FolderImages, suffix_of, visible_entries
from lightning_tasks.datamodules.vision.idx import IMAGES_FILE, IdxImages
from lightning_tasks.datamodules.vision.image_set import ImageSet
from lightning_tasks.datamodules.vision.records import RecordImages

_SHARD = re.compile(r".*\.tfrec(ords?)?|.*-\d+-of-\d+", re.IGNORECASE)
_NAMES_FILE = "classes.txt"
_MAX_NAMES_BYTES = 10_000_000


@dataclass(frozen=True)
class Layout:
    """Each split's folder or file. Data without splits is all ``train``."""

    train: Path | None = None
    val: Path | None = None
    test: Path | None = None


def find_layout(key: str, path: Path, use_tfrecords: bool) -> Layout:
    """Where both folders and shards are there, ``use_tfrecords`` chooses, and by default the folders win."""
    if not path.exists():
        raise SettingError(key, f"{path} does not exist. Give a folder of class folders, TFRecord shards or IDX files.")
    if not path.is_dir():
        return Layout(path)
    folders: dict[str, Path] = {}
    records: dict[str, Path] = {}
    idx: dict[str, Path] = {}
    entries = visible_entries(path)
    for entry in entries:
        name = entry.name.lower()
        if entry.is_dir() and (split := SPLIT_OF_NAME.get(name.removesuffix("_records"))):
            (records if name.endswith("_records") else folders).setdefault(split, Path(entry.path))
        elif not entry.is_dir() and (found := IMAGES_FILE.fullmatch(name)):
            split = SPLIT_OF_NAME.get(re.split("[-_.]", found["split"])[-1], "train")
            other = idx.setdefault(split, Path(entry.path))
            if other.name.lower().removesuffix(".gz") != name.removesuffix(".gz"):
                raise SettingError(key, f"{path} holds both {other.name} and {entry.name}. Give one of those files.")
    # Without train/ beside it, a folder called test among others is a class like them.
    if "train" not in folders and sum(entry.is_dir() for entry in entries) > len(folders) + 2 * len(records):
        folders = {}
    others = [entry.name for entry in entries if entry.is_dir() and Path(entry.path) not in folders.values()]
    if set(folders) == {"train"} and others and not records:
        if any(entry.is_dir() for entry in visible_entries(folders["train"])):
            warn(
                f"{display_path(folders['train'])} is taken as the training split, "
                f"so {', '.join(others[:5])} are ignored."
            )
        else:
            folders = {}  # it holds images of trains
    if use_tfrecords and not records and not _shards(path):
        raise SettingError("use_tfrecords", f"{path} has no train_records folder. Leave it out, or give another path.")
    return Layout(**(records if use_tfrecords else folders or records or idx) or {"train": path})


def open_images(path: Path, labelled: bool) -> ImageSet:
    """One split."""
    if not path.is_dir() and IMAGES_FILE.fullmatch(path.name):
        return IdxImages(path, labelled)
    if shards := _shards(path):
        return RecordImages(path, shards, labelled)
    if not path.is_dir() and suffix_of(path.name) not in SUFFIXES:
        raise InputError(f"{path}: is no picture, TFRecord shard or IDX file. If it is an archive, unpack it first.")
    return FolderImages(path, labelled)


def open_everything(path: Path, use_tfrecords: bool) -> list[ImageSet]:
    """All images at a path, without labels."""
    layout = find_layout("path", path, use_tfrecords)
    places = [place for place in (layout.train, layout.val, layout.test) if place is not None]
    are_folders = all(place.is_dir() and not _shards(place) for place in places)
    return [open_images(place, labelled=False) for place in ([path] if are_folders else places)]


def names_of_labels(images: ImageSet) -> list[str] | None:
    """For numbered labels: the lines of a classes.txt beside the files, or the class folders that they came from."""
    origin = images.origin
    for folder in (origin, origin.parent) if origin.is_dir() else (origin.parent,):
        for entry in visible_entries(folder):
            if entry.name.lower() == _NAMES_FILE:
                text = read_text(Path(entry.path), _MAX_NAMES_BYTES).replace("\xa0", " ")
                names = [line.strip() for line in text.split("\n") if line.strip()]
                if not names or len(set(names)) < len(names):
                    raise InputError(f"{entry.path}: give each class's name once, on a line of its own.")
                return names
    if origin.name.lower().endswith("_records") and (source := origin.with_name("train")).is_dir():
        return [entry.name for entry in visible_entries(source) if entry.is_dir()] or None
    return None


def _shards(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if _SHARD.fullmatch(path.name) else []
    takes_all = path.name.lower().endswith("_records")
    return [
        Path(entry.path)
        for entry in visible_entries(path)
        if (_SHARD.fullmatch(entry.name) or (takes_all and suffix_of(entry.name) not in (".txt", ".md", ".idx")))
        and entry.is_file()
    ]
