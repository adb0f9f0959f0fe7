"""One npz file of rows: described from its headers alone, checked when it is read, and written."""

import json
import math
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.lib import format as npy

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import atomic_write, write_text
from lightning_tasks.datamodules.go import arrays as npz
from lightning_tasks.datamodules.go.arrays import MAX_EDGE, MIN_EDGE
from lightning_tasks.storage.arrays import read_header, reading_arrays

Arrays = dict[str, np.ndarray]

INPUT_ARRAYS = (npz.PLANES, npz.GLOBALS)
TARGET_ARRAYS = (npz.POLICY_TARGETS, npz.GLOBAL_TARGETS, npz.SCORE_TARGETS, npz.BOARD_TARGETS)
MAX_FILE_BYTES = 4 * 2**30  # unpacked; about 560,000 rows at 19x19
_OUTPUT_COMPRESSION = 4  # zlib's default, 6, is much slower and saves little


class Layout(NamedTuple):
    """An array's type, and its shape for one row."""

    dtype: type
    shape: tuple[int, ...]


def layouts(edge: int, target_columns: int = npz.GLOBAL_TARGET_COLUMNS) -> dict[str, Layout]:
    """Return the layout of every array that is read, for tensors of the given edge length."""
    area = edge * edge
    return {
        npz.PLANES: Layout(np.uint8, (npz.INPUT_PLANES, math.ceil(area / 8))),
        npz.GLOBALS: Layout(np.float32, (npz.GLOBAL_INPUTS,)),
        npz.METADATA: Layout(np.float32, (npz.METADATA_INPUTS,)),
        npz.POLICY_TARGETS: Layout(np.int16, (2, area + 1)),
        npz.GLOBAL_TARGETS: Layout(np.float32, (target_columns,)),
        npz.SCORE_TARGETS: Layout(np.int8, (2 * (area + npz.EXTRA_SCORE_RADIUS),)),
        npz.BOARD_TARGETS: Layout(np.int8, (5, edge, edge)),
        npz.Q_TARGETS: Layout(np.int16, (3, area + 1)),
    }


@dataclass(frozen=True, slots=True)
class RowFile:
    """The description of one file. ``size`` is the number of bytes of its arrays once they are unpacked.

    ``fingerprint`` identifies the rows, wherever the file lies and whatever it is called.
    """

    path: Path
    rows: int
    edge: int
    arrays: tuple[str, ...]
    size: int
    fingerprint: str

    @classmethod
    def describe(cls, path: Path, with_targets: bool = True) -> Self:
        """Read the headers, and check that the arrays fit each other."""
        required = INPUT_ARRAYS + TARGET_ARRAYS if with_targets else INPUT_ARRAYS
        with _opened(path) as archive:
            members = _members(archive)
            if missing := [name for name in required if name not in members]:
                raise InputError(f"{path}: lacks {', '.join(missing)}. Give rows as KataGo's self-play writes them.")
            headers = {name: _read_header(archive, member) for name, member in members.items()}
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers.values())
        if size > MAX_FILE_BYTES:
            raise InputError(
                f"{path}: unpacks to {size / 2**30:,.1f} GiB, and the limit for one file is "
                f"{MAX_FILE_BYTES // 2**30} GiB. Split it into smaller files."
            )
        planes = headers[npz.PLANES][0]
        edge = npz.edge_from_packed_width(planes[2]) if len(planes) == 3 else 0
        if not MIN_EDGE <= edge <= MAX_EDGE:
            raise InputError(
                f"{path}: {npz.PLANES} has shape {planes}, which is not a board of {MIN_EDGE} to {MAX_EDGE} points a "
                "side. Give rows as KataGo's self-play writes them."
            )
        for name, (shape, dtype) in headers.items():
            _check_layout(path, name, shape, dtype, planes[0], layouts(edge)[name])
        return cls(path, planes[0], edge, tuple(headers), size, _fingerprint(members))

    def read(self, names: Collection[str], target_columns: int = npz.GLOBAL_TARGET_COLUMNS) -> Arrays:
        """Return the named arrays, with zeros for one that the file lacks, and the global targets cut or padded."""
        arrays: Arrays = {}
        with _opened(self.path) as archive:
            members = _members(archive)
            for name in names:
                layout = layouts(self.edge)[name]
                if name not in self.arrays:
                    arrays[name] = np.zeros((self.rows, *layout.shape), layout.dtype)
                    continue
                with archive.open(members[name]) as member:
                    array = npy.read_array(member, allow_pickle=False)
                if len(array) != self.rows or _fingerprint(members) != self.fingerprint:
                    raise InputError(f"{self.path}: changed while it was in use. Run the command again.")
                if name == npz.GLOBAL_TARGETS:
                    array = np.pad(array[:, :target_columns], [(0, 0), (0, max(target_columns - array.shape[1], 0))])
                arrays[name] = self._checked(name, array, layout)
        return arrays

    def _checked(self, name: str, array: np.ndarray, layout: Layout) -> np.ndarray:
        with np.errstate(all="ignore"):
            converted: np.ndarray = np.ascontiguousarray(array, layout.dtype)
        if layout.dtype is np.float32:
            self._refuse(name, ~np.isfinite(converted), "is not finite")
        elif array.dtype != converted.dtype:
            self._refuse(name, converted != array, f"does not fit {converted.dtype}")
        if name == npz.PLANES:
            self._refuse(name, converted[:, 0].max(axis=1) == 0, "has no point on the board")
        elif name == npz.POLICY_TARGETS:
            self._refuse(name, converted < 0, "has a negative visit count")
        elif name == npz.Q_TARGETS:
            self._refuse(name, converted[:, 2] < 0, "has a negative visit count")
        return converted

    def _refuse(self, name: str, is_bad: np.ndarray, problem: str) -> None:
        if is_bad.any():
            row = np.unravel_index(is_bad.argmax(), is_bad.shape)[0]
            raise InputError(f"{self.path}: row {row} of {name} {problem}. Remove the row or the file.")


def write_rows(path: Path, arrays: Arrays) -> None:
    """Write an npz file, and beside it a JSON file with the number of rows, as KataGo's shuffler does."""
    with (
        atomic_write(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=_OUTPUT_COMPRESSION) as archive,
    ):
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)
    write_text(path.with_suffix(".json"), json.dumps({"num_rows": len(next(iter(arrays.values())))}))


def _check_layout(path: Path, name: str, shape: tuple[int, ...], dtype: np.dtype, count: int, layout: Layout) -> None:
    shapes = [(count, *layout.shape)]
    if name == npz.GLOBAL_TARGETS:
        shapes.append((count, npz.NEWEST_GLOBAL_TARGET_COLUMNS))
    if shape not in shapes or dtype.kind not in "iuf":
        raise InputError(
            f"{path}: {name} is {dtype} of shape {shape}, where {np.dtype(layout.dtype)} of shape "
            f"{' or '.join(map(str, shapes))} fits the other arrays. Give rows as KataGo's self-play writes them."
        )


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    is_named_npz = path.suffix.lower() == ".npz"
    remedy = "Copy it again, or remove it" if is_named_npz else "Give KataGo's rows, or convert the games to SGF"
    with reading_arrays(path, "an npz file", remedy), zipfile.ZipFile(path) as archive:
        yield archive


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    # The engine leaves out the extension that NumPy gives each member.
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    return {name: members[name] for name in layouts(MIN_EDGE) if name in members}


def _fingerprint(members: dict[str, zipfile.ZipInfo]) -> str:
    return "".join(f"{members[name].CRC:08x}" for name in INPUT_ARRAYS)


def _read_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(member) as file:
        shape, dtype = read_header(file)
        if not dtype.hasobject and member.file_size - file.tell() < math.prod(shape) * dtype.itemsize:
            raise EOFError
    return shape, dtype
