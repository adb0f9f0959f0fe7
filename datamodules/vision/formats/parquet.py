"""Images in Parquet files, as Hugging Face's datasets writes them. They are read where they lie."""

import json
import tempfile
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lightning_tasks.core.console import display_path, echo
from lightning_tasks.core.errors import InputError, SettingError, require_extra
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.datamodules.vision.decoding import EXTENSIONS, Decoder, Reader
from lightning_tasks.datamodules.vision.formats import folders
from lightning_tasks.datamodules.vision.formats.base import COMPARED_BYTES, EncodedImages
from lightning_tasks.datamodules.vision.labels import ColumnChoice, is_label, labels_in
from lightning_tasks.storage.stores import BadFile, Folder, extension_of

WINDOW_BYTES = 256_000_000  # of the row groups that a process holds
_MAX_GROUP_BYTES = 2_000_000_000


class ParquetImages(EncodedImages):
    """Images in Parquet files. A row cannot be read without its row group, so the last few groups are kept.

    A row without bytes has the path of its image's file.
    """

    has_columns = True

    def __init__(
        self, files: Sequence[Path], choice: ColumnChoice, names: Sequence[str] | None, labelled: bool
    ) -> None:
        self.origin = files[0] if len(files) == 1 else files[0].parent
        self._groups: list[tuple[Path, int]] = []  # each one's file, and its number there
        self._held: OrderedDict[int, Any] = OrderedDict()
        self._copy: tuple[np.ndarray, np.ndarray] | None = None  # all images' bytes, and where each begins
        lengths, sizes, paths, columns = [], [], list[str | None](), dict[str, list[Any]]()
        for file in files:
            with _opened(file) as parquet:
                self._bytes_column, path_column = _image_columns(parquet, choice, file)
                for group in range(parquet.num_row_groups):
                    about = parquet.metadata.row_group(group)
                    if about.total_byte_size > _MAX_GROUP_BYTES:
                        raise InputError(f"{file}: has a row group of over 2 GB. Write it with row_group_size=100.")
                    self._groups.append((file, group))
                    sizes.append(about.total_byte_size)
                    lengths.append(about.num_rows)
                found = parquet.read([path_column]).flatten()[0].to_pylist() if path_column else []
                paths += found or [None] * parquet.metadata.num_rows
                of_labels = _plain_columns(parquet, choice) if labelled else {}
                for name, cells in of_labels.items():
                    if name != path_column:
                        columns.setdefault(name, []).extend(cells)
                features = _features(parquet.schema_arrow)
        if not paths or any(len(cells) != len(paths) for cells in columns.values()):
            raise InputError(
                f"{self.origin}: its Parquet files have no rows, or differ in their columns. Give one set."
            )
        self._starts = np.cumsum([0, *lengths])
        self._paths = np.array([(path or str(index)).encode() for index, path in enumerate(paths)])
        self.blocks = np.repeat(np.arange(len(lengths)), lengths)
        self.blocks_at_once, self._size = max(WINDOW_BYTES // (max(sizes) + 1), 1), sum(sizes)
        origin, labels = display_path(self.origin), None
        if labelled:
            feature = features.get(next(iter(choice.labels(columns, origin)), ""), {})
            labels = labels_in(columns, choice, origin, names or feature.get("feature", feature).get("names"))
        self._take(labels, len(paths))
        self._copy_folder: Path | None = None

    def __len__(self) -> int:
        return len(self._paths)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": OrderedDict(), "_copy": None}

    def read(self, index: int, reader: Reader) -> tuple[Tensor, int]:
        data, label = self._embedded(index), int(self._labels[index])
        if data is None:
            return reader(str(self._linked_file(index))), label
        return reader(str(self._file_of(index)), index, data, lambda: self.name(index)), label

    def data(self, index: int) -> bytes:
        if (data := self._embedded(index)) is None:
            file = self._linked_file(index)
            return Folder(file.parent).read(file.name)
        return data

    def sizes(self) -> np.ndarray | None:
        if self._size > COMPARED_BYTES:
            return None
        return self._of_each(lambda index: len(self._embedded(index) or b"") or self._linked_file(index).stat().st_size)

    def allow_any_order(self, folder: Path | None) -> None:
        echo(f"{display_path(self.origin)} is sorted by class, so it is shuffled through a temporary copy.")
        self.blocks, self._copy_folder = None, folder
        self._copy = self._copied()

    def name(self, index: int) -> str:
        return f"{display_path(self._file_of(index))}#{self._paths[index].decode()}"

    def keys(self, indices: np.ndarray) -> Iterator[str]:
        return self._keys_of(indices, (path.decode().rpartition("/")[2] for path in self._paths[indices].tolist()))

    def contents(self, decoder: Decoder) -> list[bytes | BadFile] | None:
        is_small = len(self) <= folders.CHECKED_FILES and self._size <= folders.CHECKED_BYTES
        return self._examined(decoder) if is_small else None

    def _embedded(self, index: int) -> bytes | None:
        if self.blocks is not None:
            return self._in_row_group(index)
        data, starts = self._copy = self._copy or self._copied()  # a spawned worker has none yet
        return data[starts[index] : starts[index + 1]].tobytes() or None

    def _in_row_group(self, index: int) -> bytes | None:
        if self._bytes_column is None:
            return None
        if (block := int(self._starts.searchsorted(index, "right")) - 1) not in self._held:
            while len(self._held) > self.blocks_at_once:
                self._held.popitem(last=False)
            with _opened(self._file_of(index)) as parquet:
                table = parquet.read_row_group(self._groups[block][1], [self._bytes_column], use_threads=False)
            self._held[block] = table.flatten()[0]
        self._held.move_to_end(block)
        return self._held[block][int(index - self._starts[block])].as_py()

    def _copied(self) -> tuple[np.ndarray, np.ndarray]:
        """Copy all images to a temporary file, and return its bytes and each image's start.

        The file has no name, so it disappears however the process ends.
        """
        try:
            with tempfile.TemporaryFile(dir=self._copy_folder) as file:
                sizes = [file.write(self._in_row_group(index) or b"") for index in range(len(self))]
                file.write(b"\0")  # an empty file cannot be mapped
                file.flush()
                self._held.clear()
                return np.memmap(file, np.uint8, "r"), np.cumsum([0, *sizes])
        except OSError as error:
            raise SettingError(
                "cache_path",
                f"{self._copy_folder or tempfile.gettempdir()} cannot take a copy of {display_path(self.origin)} "
                f"({error.strerror}). Give a folder that can, or write the rows again in a random order.",
            ) from error

    def _linked_file(self, index: int) -> Path:
        """Return the file that a row names, looking beside the Parquet file, above it and in the working folder."""
        path, folder = self._paths[index].decode(), self._file_of(index).parent
        for start in (folder, folder.parent, Path.cwd()):
            if (start / path).is_file():
                return start / path
        raise BadFile(f"{self.name(index)}: has no bytes, and there is no file at its path")

    def _file_of(self, index: int) -> Path:
        return self._groups[int(self._starts.searchsorted(index, "right")) - 1][0]


def has_labels(file: Path, choice: ColumnChoice) -> bool:
    """Return whether a file has labels. A test split without them has -1 in their place."""
    with _opened(file) as parquet:
        columns = _plain_columns(parquet, choice)
    names = choice.labels(columns, display_path(file), can_be_missing=True)
    return any(is_label(cell) for name in names for cell in columns[name])


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    require_extra("parquet", f"Reading {file.name}")
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(file, pre_buffer=False) as parquet:
            yield parquet
    except (OSError, pyarrow.ArrowException) as error:
        refuse_other_kind(file, "a Parquet file", expected=("Parquet",))
        raise InputError(f"{file}: is cut short, damaged or no Parquet file. Copy it again.") from error


def _image_columns(parquet: Any, choice: ColumnChoice, file: Path) -> tuple[str | None, str | None]:
    """Return the column of the images' bytes and that of their paths. One of the two may be None."""
    from pyarrow import types

    schema, found = parquet.schema_arrow, dict[str, tuple[str | None, str | None]]()
    for field in schema:
        if types.is_struct(field.type) and "bytes" in field.type.names:
            found[field.name] = f"{field.name}.bytes", f"{field.name}.path" if "path" in field.type.names else None
        elif "binary" in str(field.type):
            found[field.name] = field.name, None
    named = choice.named("id_column", schema.names, file.name)
    if not found.keys() & (named or found):
        texts = [field.name for field in schema if str(field.type).endswith("string")]
        rows = [row for batch in islice(parquet.iter_batches(1, columns=texts), 1) for row in batch.to_pylist()]
        found = {
            name: (None, name) for row in rows for name, cell in row.items() if extension_of(cell or "") in EXTENSIONS
        }
    chosen = [name for name in named or found if name in found]
    if len(chosen) != 1:
        raise SettingError(
            "id_column",
            f"{file.name} has {len(chosen)} columns of images or their paths. Give a file with one, or name one.",
        )
    return found[chosen[0]]


def _plain_columns(parquet: Any, choice: ColumnChoice) -> dict[str, list[Any]]:
    """Return the columns that may hold labels: integers, text, booleans and lists of them.

    A column of floats counts if it is named as the labels, since pandas makes floats of integers that have a gap.
    """
    from pyarrow import types

    def is_plain(kind: Any) -> bool:
        if types.is_list(kind) or types.is_large_list(kind) or types.is_dictionary(kind):
            return is_plain(kind.value_type)
        return types.is_integer(kind) or types.is_boolean(kind) or "string" in str(kind).partition("<")[0]

    schema = parquet.schema_arrow
    floats = [field.name for field in schema if types.is_floating(field.type) and choice.may_be_label(field.name)]
    table = parquet.read([field.name for field in schema if is_plain(field.type)] + floats, use_threads=False)
    return {
        name: [tuple(c) if isinstance(c, list) else c for c in table[name].to_pylist()] for name in table.column_names
    }


def _features(schema: Any) -> dict[str, Any]:
    """Return what Hugging Face's datasets has recorded about each column, such as the classes' names."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature[0] if isinstance(feature, list) else feature for name, feature in features.items()}
    return {}
