"""Hugging Face's Parquet files, read where they lie."""

import json
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.extras import require_extra
from lightning_tasks.datamodules.vision import folders
from lightning_tasks.datamodules.vision.decoding import BadImage, Decoder
from lightning_tasks.datamodules.vision.image_set import EncodedImages, Reader
from lightning_tasks.datamodules.vision.labelling import labels_in
from lightning_tasks.datamodules.vision.labels import ColumnChoice

WINDOW_BYTES = 256_000_000  # of the row groups that a process holds
_MAX_GROUP_BYTES = 2_000_000_000


class ParquetImages(EncodedImages):
    """A picture cannot be had without its whole row group, so the last few groups are kept."""

    def __init__(
        self, files: Sequence[Path], choice: ColumnChoice, names: Sequence[str] | None, labelled: bool
    ) -> None:
        self.origin, self._files = files[0] if len(files) == 1 else files[0].parent, list(files)
        self._groups: list[tuple[int, int, int]] = []  # each one's file, its number there, and its bytes
        self._held: OrderedDict[int, Any] = OrderedDict()
        lengths, paths, columns = [], list[str | None](), dict[str, list[Any]]()
        for number, file in enumerate(files):
            with _opened(file) as parquet:
                self._column, has_paths = _picture_column(parquet.schema_arrow, choice, file)
                for group in range(parquet.num_row_groups):
                    about = parquet.metadata.row_group(group)
                    if about.total_byte_size > _MAX_GROUP_BYTES:
                        raise InputError(f"{file}: has a row group of over 2 GB. Write it with row_group_size=100.")
                    self._groups.append((number, group, about.total_byte_size))
                    lengths.append(about.num_rows)
                found = parquet.read([f"{self._column}.path"]).flatten()[0].to_pylist() if has_paths else []
                paths += found or [None] * parquet.metadata.num_rows
                for name, cells in _plain_columns(parquet).items() if labelled else ():
                    columns.setdefault(name, []).extend(cells)
                features = _features(parquet.schema_arrow)
        if not paths or any(len(cells) != len(paths) for cells in columns.values()):
            raise InputError(
                f"{self.origin}: its Parquet files have no rows, or differ in their columns. Give one set."
            )
        self._starts = np.cumsum([0, *lengths])
        self._paths = np.array([(path or str(index)).encode() for index, path in enumerate(paths)])
        self.blocks = np.repeat(np.arange(len(lengths)), lengths)
        self.blocks_at_once = max(WINDOW_BYTES // max(size + 1 for *_, size in self._groups), 1)
        origin, labels = display_path(self.origin), None
        if labelled:
            own = features.get(next(iter(choice.labels(columns, origin)), ""), {})
            labels = labels_in(columns, choice, origin, names or own.get("feature", own).get("names"))
        self._take(labels, len(paths))

    def __len__(self) -> int:
        return len(self._paths)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": OrderedDict()}

    def image(self, index: int, reader: Reader) -> Tensor:
        return reader(str(self._file_of(index)), index, self.data(index), lambda: self.name(index))

    def data(self, index: int) -> bytes:
        if (block := int(self._starts.searchsorted(index, "right")) - 1) not in self._held:
            while len(self._held) > self.blocks_at_once:
                self._held.popitem(last=False)
            with _opened(self._file_of(index)) as parquet:
                table = parquet.read_row_group(self._groups[block][1], [self._column], use_threads=False).flatten()
            self._held[block] = table[
                f"{self._column}.bytes" if self._column not in table.column_names else self._column
            ]
        self._held.move_to_end(block)
        if (data := self._held[block][int(index - self._starts[block])].as_py()) is None:
            raise BadImage(f"{self.name(index)}: has no bytes")
        return data

    def name(self, index: int) -> str:
        return f"{display_path(self._file_of(index))}#{self._paths[index].decode()}"

    def keys(self, indices: np.ndarray) -> Iterator[str]:
        return self._keys_of(indices, (path.decode().rpartition("/")[2] for path in self._paths[indices].tolist()))

    def contents(self, decoder: Decoder) -> list[bytes | BadImage] | None:
        is_small = len(self) <= folders.CHECKED_FILES and sum(own[2] for own in self._groups) <= folders.CHECKED_BYTES
        return self._examined(decoder) if is_small else None

    def _file_of(self, index: int) -> Path:
        return self._files[self._groups[int(self._starts.searchsorted(index, "right")) - 1][0]]


def has_labels(file: Path, choice: ColumnChoice) -> bool:
    """A test split without them has -1 in their place."""
    with _opened(file) as parquet:
        columns = _plain_columns(parquet)
    names = choice.labels(columns, display_path(file), can_be_missing=True)
    return any(cell not in (-1, None) for name in names for cell in columns[name])


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    require_extra("parquet", f"Reading {file.name}")
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(file, pre_buffer=False) as parquet:
            yield parquet
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{file}: is cut short, damaged or no Parquet file. Copy it again.") from error


def _picture_column(schema: Any, choice: ColumnChoice, file: Path) -> tuple[str, bool]:
    """Its name, and whether it has the pictures' paths too."""
    from pyarrow import types

    parts: dict[str, list[str]] = {own.name: own.type.names if types.is_struct(own.type) else [] for own in schema}
    found = [own.name for own in schema if "bytes" in parts[own.name] or "binary" in str(own.type)]
    found = [name for name in choice.named("id_column", schema.names, file.name) or found if name in found]
    if len(found) != 1:
        raise SettingError(
            "id_column", f"{file.name} has {len(found)} columns of pictures' bytes. Give a file with one, or name one."
        )
    return found[0], "path" in parts[found[0]]


def _plain_columns(parquet: Any) -> dict[str, list[Any]]:
    """Those of whole numbers, texts, switches, or lists of them."""
    from pyarrow import types

    def is_plain(kind: Any) -> bool:
        if types.is_list(kind) or types.is_large_list(kind) or types.is_dictionary(kind):
            return is_plain(kind.value_type)
        return types.is_integer(kind) or types.is_boolean(kind) or "string" in str(kind).partition("<")[0]

    table = parquet.read([own.name for own in parquet.schema_arrow if is_plain(own.type)], use_threads=False)
    return {
        name: [tuple(c) if isinstance(c, list) else c for c in table[name].to_pylist()] for name in table.column_names
    }


def _features(schema: Any) -> dict[str, Any]:
    """What Hugging Face's datasets says of each column, with a class's names."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: own[0] if isinstance(own, list) else own for name, own in features.items()}
    return {}
