"""Finding where the splits of a path lie, and where each has its labels."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from lightning_tasks.core.console import display_path, warn
from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.base import SPLIT_OF_NAME
from lightning_tasks.datamodules.vision.config import Format
from lightning_tasks.datamodules.vision.decoding import IMAGE_EXTENSIONS
from lightning_tasks.datamodules.vision.formats.arrays import CIFAR_FILE, IDX_IMAGES_FILE
from lightning_tasks.datamodules.vision.formats.folders import is_place_name, may_be_stores, split_of, words_of
from lightning_tasks.datamodules.vision.formats.label_table import LabelTable, is_table
from lightning_tasks.datamodules.vision.formats.tfrecords import shards_at
from lightning_tasks.datamodules.vision.labels import ColumnChoice
from lightning_tasks.storage.stores import Archive, Folder, Store, extension_of

ARCHIVES, PARQUET = (".zip", ".tar"), ".parquet"
_IMAGENET_TABLE = "LOC_val_solution.csv"  # Kaggle keeps it three folders above val/
_ILLUSTRATIONS = ("assets", "docs", "figures")  # of a repository's README
_NAMES_FILE = "classes.txt"
_USUAL_TABLE = re.compile("label|metadata|annotations|train", re.IGNORECASE)
TableFile = tuple[Store, str]


@dataclass(frozen=True)
class Place:
    """Where one split lies."""

    path: Path  # its folder or file. Within an archive it is a path that only people can follow.
    files: tuple[Path, ...] = ()  # its Parquet files or CIFAR batches
    # The folder or archive that holds its images, if they are files.
    store: Store | None = field(default=None, compare=False)
    folder: str = ""  # the images' folder within ``store``
    table: LabelTable | None = None  # the table of their labels, unless those are the folders or lie beside the images
    split: str | None = None  # only the table's rows of this split count
    siblings: tuple[str, ...] = ()  # the folders whose rows the table may have too
    table_beside: TableFile | None = field(default=None, compare=False)  # a table that lies beside the class folders
    names_file: Path | None = None  # the classes.txt that belongs to it
    hidden: tuple[Path, ...] = ()  # the paths within it that belong to another split
    has_class_folders: bool = False  # the user has said that its folders are classes, whatever they are called

    def is_same(self, other: "Place") -> bool:
        """Return whether both are the same images, even if they were reached from different paths."""
        return self._identity() == other._identity()

    def _identity(self) -> tuple[object, ...]:
        files = [self.path, *self.files, *(self.store.archives if isinstance(self.store, Archive) else ())]
        return [file.resolve() for file in files], self.split, self.table and self.table.origin, self.hidden


@dataclass(frozen=True)
class Layout:
    """The places of a dataset's splits. Data without splits is all ``train``."""

    train: Place | None = None
    val: Place | None = None
    test: Place | None = None


@dataclass(frozen=True)
class LayoutFinder:
    """Finds the splits of the path that the setting ``key`` gives, and what labels each of them.

    Without a ``choice`` of columns no table is read. ``hidden`` are files and folders to pass over.
    """

    key: str
    format: Format
    choice: ColumnChoice | None
    labels_path: Path | None = None
    hidden: tuple[Path, ...] = ()

    def layout(self, path: Path) -> Layout:
        """Return the splits of a folder or a file."""
        if not path.exists():
            raise SettingError(self.key, f"{path} does not exist. Give a folder of images, or of files that hold them.")
        store = Folder(path if path.is_dir() else path.parent, self.hidden)
        if path.is_dir():
            places = self._of_folder(store) if self.format == "auto" else self._of_folder_in_format(store)
        else:
            places = self._of_files([path], store, []) if _holds_images(path.name) else {"train": Place(path)}
        if self.labels_path is not None and not any(place.table for place in places.values()):
            raise SettingError("labels_path", f"{display_path(path)} holds its labels itself. Leave it out.")
        if self.format == "table" and self.choice is not None and not any(place.table for place in places.values()):
            raise SettingError("format", f"{display_path(path)} has no table of labels. Give one as data.labels_path.")
        for split, place in places.items():
            place = replace(place, hidden=self.hidden, has_class_folders=self.format == "folders")
            places[split] = replace(place, names_file=_names_file(place, store.path))
        return Layout(**places)

    def _of_folder(self, store: Folder) -> dict[str, Place]:
        """Detect a folder's format. Loose images win over the archives and shards that lie beside them."""
        if files := self._files_of_images(store):
            return self._of_files(files, store, self._tables(store, ""))
        records, idx, top = _record_folders(store), self._idx_files(store), _below_wrapper(store)
        folders = self._split_folders(store, top, len(records))
        if not folders and (records or idx or shards_at(store.path)):
            return {split: Place(path) for split, path in (records or idx or {"train": store.path}).items()}
        return self._of_tree(store, top, folders, [])

    def _of_folder_in_format(self, store: Folder) -> dict[str, Place]:
        """Read a folder in the format that the user has named, and pass over whatever else it holds."""
        if self.format in ("tfrecord", "idx"):
            paths = self._idx_files(store) if self.format == "idx" else _record_folders(store)
            if self.format == "tfrecord" and not paths and shards_at(store.path):
                paths = {"train": store.path}
            places = {split: Place(path) for split, path in paths.items()}
        elif self.format in ("folders", "table") and next(store.files("", IMAGE_EXTENSIONS), None):
            top = _below_wrapper(store)
            places = self._of_tree(store, top, self._split_folders(store, top, len(_record_folders(store))), [])
        else:
            extensions = {"parquet": [PARQUET], "webdataset": [".tar"], "cifar": [".bin"]}.get(self.format, ARCHIVES)
            files = [file for file in store.paths(extensions) if _holds_images(file.name)]
            places = self._of_files(files, store, self._tables(store, ""))
        if not places:
            raise SettingError(self.key, f"{store.path} holds no {self.format} data. Check the path and data.format.")
        return places

    def _files_of_images(self, store: Folder) -> list[Path]:
        """Return the archives, Parquet or CIFAR files that hold a folder's images, unless it has loose images.

        Parquet files that list the loose images beside them are returned too.
        """
        if not _has_images_in_folders(store):
            return _dataset_files(store)
        folders, files = store.entries("")
        if self.labels_path or self._tables(store, "") or any(split_of(n) or not is_place_name(n) for n in folders):
            return []
        return [store.path / name for name in files if extension_of(name) == PARQUET]

    def _of_files(self, files: list[Path], store: Folder, tables: list[TableFile]) -> dict[str, Place]:
        """Return the splits in archives, Parquet or CIFAR files, by the files' names or by what an archive holds."""
        by_split: dict[str, list[Path]] = {}
        for file in files:
            split = split_of(file.name) or split_of(str(file.parent.relative_to(store.path)))
            by_split.setdefault(split or "", []).append(file)
        if "train" in by_split and (unknown := by_split.pop("", None)):
            warn(
                f"{display_path(store.path)}: {len(unknown):,} files such as {unknown[0].name} "
                "are of no known split, and ignored."
            )
        by_split = {split or "train": of_split for split, of_split in by_split.items()}
        places = {}
        for split, of_split in ({"train": files} if len(files) == 1 else by_split).items():
            if len({extension_of(file.name) for file in of_split}) > 1 or len({file.parent for file in of_split}) > 1:
                raise SettingError(
                    self.key,
                    f"{store.path} holds both {display_path(of_split[0])} and {display_path(of_split[-1])}. "
                    "Give the folder of one set.",
                )
            if extension_of(of_split[0].name) not in ARCHIVES:
                places[split] = Place(of_split[0] if len(of_split) == 1 else of_split[0].parent, tuple(of_split))
                continue
            archive, top = Archive(of_split), ""
            while (
                len((found := archive.entries(top))[0]) == 1
                and not any(map(is_table, found[1]))
                and archive.entries(f"{top}{found[0][0]}/")[0]
            ):
                top += f"{found[0][0]}/"  # an archive often wraps all in one folder
            if len(by_split) == 1:
                return self._of_tree(archive, top, self._split_folders(archive, top, 0), tables)
            places |= self._of_tree(archive, top, {split: ""}, tables)
        return places

    def _idx_files(self, store: Folder) -> dict[str, Path]:
        """Return a folder's IDX files of images, by split."""
        files: dict[str, Path] = {}
        for name in store.entries()[1]:
            if "ubyte" in name.lower() and (found := IDX_IMAGES_FILE.fullmatch(name.lower())):
                split = SPLIT_OF_NAME.get(re.split("[-_.]", found["split"])[-1], "train")
                other = files.setdefault(split, store.path / name)
                if other.name.lower().removesuffix(".gz") != name.lower().removesuffix(".gz"):
                    raise SettingError(self.key, f"{store.path} holds both {other.name} and {name}. Give one of them.")
        return files

    def _split_folders(self, store: Store, top: str, records: int) -> dict[str, str]:
        """Return the folders of the splits below ``top``, or nothing if the folders there are classes."""
        names = store.entries(top)[0]
        found = {SPLIT_OF_NAME[name.lower()]: name for name in reversed(names) if name.lower() in SPLIT_OF_NAME}
        # Without train/ beside it, a folder called test among others is a class like them.
        if "train" not in found and len(names) > len(found) + 2 * records:
            found = {}
        if not found and not records:
            found = _loosely_named_splits(store, top)
        others = [name for name in names if name not in found.values()]
        if set(found) == {"train"} and others and not records:
            if store.entries(f"{top}{found['train']}/")[0] or (
                self._has_no_class_folders(store, top) and self._tables(store, top)
            ):
                _warn_of_ignored(store.shown(top + found["train"]), others)
            else:
                found = {}  # it holds images of trains
        return {split: f"{name}/" for split, name in found.items()}

    def _has_no_class_folders(self, store: Store, folder: str) -> bool:
        return may_be_stores(store.entries(folder)[0]) if self.format == "auto" else self.format == "table"

    def _tables(self, store: Store, folder: str) -> list[TableFile]:
        return [(store, folder + name) for name in store.entries(folder)[1] if is_table(name)]

    def _of_tree(self, store: Store, top: str, folders: dict[str, str], beside: list[TableFile]) -> dict[str, Place]:
        """Return the splits in a tree of images, each with its table if it has one.

        A table gives the labels only where the folders cannot be classes, so that a stray table changes nothing.
        """
        places = {
            split: Place(store.path / top / folder, store=store, folder=top + folder)
            for split, folder in (folders or {"train": ""}).items()
        }
        if self.choice is None or self.format == "folders":
            return places
        given: list[TableFile] = [(Folder(path.parent), path.name)] if (path := self.labels_path) else []
        is_flat = {split: self._has_no_class_folders(store, place.folder) for split, place in places.items()}
        common = [*self._tables(store, top), *beside]
        for split, place in places.items():
            usual = _usual([*self._tables(store, place.folder), *common])
            usual = [file for file in usual if split_of(file[1].rpartition("/")[2]) in (split, None)]
            if usual and not is_flat[split] and not given:
                places[split] = replace(place, table_beside=usual[0])
        for split in places if folders else ("train", "val", "test"):
            place, is_first = places.get(split) or Place(store.path / top, store=store, folder=top), split == "train"
            if not (is_first and given) and not is_flat.get(split, is_flat.get("train")):
                continue
            inside = self._tables(store, place.folder) if folders and not (is_first and given) else []
            named = [file for file in common if split_of(file[1].rpartition("/")[2]) == split]
            unnamed = given or [file for file in common if split_of(file[1].rpartition("/")[2]) is None]
            shared = unnamed if is_first or (split == "val" and folders) else []
            found = (given if is_first else []) or inside or named or _imagenet_table(store, split) or shared
            if (table := self._one_table(found, is_needed=split != "test")) is None:
                continue
            if table.splits is not None and found is not inside:
                return {name: Place(store.path / top, (), store, top, table, name) for name in table.splits}
            siblings = tuple(top + name for other, name in folders.items() if other != split and found is unnamed)
            places[split] = Place(place.path, (), store, place.folder, table, None, siblings)
        return places

    def _one_table(self, files: list[TableFile], is_needed: bool) -> LabelTable | None:
        assert self.choice is not None
        if len(files := _usual(files) or files) > 1 and is_needed:
            both = " and ".join(store.shown(name) for store, name in files[:2])
            raise SettingError("labels_path", f"both {both} could hold the labels. Give one.")
        table = LabelTable.read(*files[0], self.choice) if len(files) == 1 else None
        return table if table is None or is_needed or table.has_labels() else None


def _warn_of_ignored(training: str, others: list[str]) -> None:
    warn(f"{training} is taken as the training split, so {', '.join(others[:5])} are ignored.")


def _record_folders(store: Folder) -> dict[str, Path]:
    """Return the folders of TFRecord shards, such as train_records, by split."""
    splits = {f"{name}_records": split for name, split in SPLIT_OF_NAME.items()}
    return {splits[name.lower()]: store.path / name for name in reversed(store.entries()[0]) if name.lower() in splits}


def _names_file(place: Place, given: Path) -> Path | None:
    """Return the classes.txt beside a split's files or in the folder above, unless that may be another dataset's."""
    origin = place.path if place.store is None else place.store.path
    folder = origin if origin.is_dir() else origin.parent
    is_part = folder != given or folder.name.lower().removesuffix("_records") in SPLIT_OF_NAME
    for each in (folder, folder.parent) if is_part else (folder,):
        if found := [name for name in Folder(each).entries("")[1] if name.lower() == _NAMES_FILE]:
            return each / found[0]
    return None


def _has_images_in_folders(store: Folder, folder: str = "", depth: int = 4) -> bool:
    """Return whether any subfolder holds an image. The search stops at the first, so it is quick among millions."""
    for entry in store.scan(folder):
        if not entry.is_dir():
            if folder and extension_of(entry.name) in IMAGE_EXTENSIONS:
                return True
            continue
        is_searched = depth and (folder or entry.name.lower() not in _ILLUSTRATIONS)
        if is_searched and _has_images_in_folders(store, f"{folder}{entry.name}/", depth - 1):
            return True
    return False


def _holds_images(name: str) -> bool:
    return extension_of(name) in (*ARCHIVES, PARQUET) or CIFAR_FILE.fullmatch(name) is not None


def _dataset_files(store: Folder, folder: str = "", depth: int = 2) -> list[Path]:
    """Return the archives, Parquet files and CIFAR batches, unless TFRecord or IDX files lie beside them."""
    folders, files = store.entries(folder)
    has_records = shards_at(store.path / folder) or any(name.lower().endswith("_records") for name in folders)
    if has_records or any(IDX_IMAGES_FILE.fullmatch(name) for name in files):
        return []
    here = [store.path / folder / name for name in files if _holds_images(name)]
    return here or [file for name in folders if depth for file in _dataset_files(store, f"{folder}{name}/", depth - 1)]


def _usual(tables: list[TableFile]) -> list[TableFile]:
    return [table for table in tables if _USUAL_TABLE.search(table[1].rpartition("/")[2])]


def _below_wrapper(store: Folder) -> str:
    """Return the single folder that wraps the splits, as data/ does in Hugging Face's repositories, or ""."""
    names = store.entries("")[0]
    return f"{names[0]}/" if len(names) == 1 and "train" in store.entries(f"{names[0]}/")[0] else ""


def _loosely_named_splits(store: Store, top: str) -> dict[str, str]:
    """Return split folders such as train_images, or seg_train beside seg_test, but no class such as train_station."""
    names, by_rest = store.entries(top)[0], dict[tuple[str, ...], dict[str, str]]()
    for name in names:
        if split := split_of(name):
            rest = () if is_place_name(name) else tuple(word for word in words_of(name) if word not in SPLIT_OF_NAME)
            by_rest.setdefault(rest, {}).setdefault(split, name)
    if not may_be_stores(names):
        return {}
    for rest, found in sorted(by_rest.items()):
        if "train" in found and (not rest or (len(found) > 1 and store.entries(f"{top}{found['train']}/")[0])):
            if len(found) > 1 and (others := [name for name in names if split_of(name) and name not in found.values()]):
                _warn_of_ignored(store.shown(top + found["train"]), others)
            return found
    return {}


def _imagenet_table(store: Store, split: str) -> list[TableFile]:
    """Return Kaggle's table for ImageNet's validation images, if it lies in a folder above."""
    above = [folder for folder in store.path.parents[:3] if split == "val" and (folder / _IMAGENET_TABLE).is_file()]
    return [(Folder(folder), _IMAGENET_TABLE) for folder in above[:1]]
