"""KataGo's npz files: describing, checking and writing one, and splitting the rows of several by game."""

import json
import math
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.lib import format as npy

from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import atomic_write, write_text
from lightning_tasks.datamodules.go import arrays as npz
from lightning_tasks.datamodules.go.arrays import INPUT_ARRAYS, MAX_EDGE, MIN_EDGE, TARGET_ARRAYS, Arrays
from lightning_tasks.datamodules.go.teaching import TeacherCache
from lightning_tasks.datamodules.splits import refuse_too_few
from lightning_tasks.storage.arrays import read_header, reading_arrays

MAX_FILE_BYTES = 4 * 2**30  # unpacked; about 560,000 rows at 19x19
_OUTPUT_COMPRESSION = 4  # zlib's default, 6, is much slower and saves little
# Up to this size all rows are checked before training; beyond it each file is checked when its turn comes.
CHECKED_IN_ADVANCE_BYTES = 2**30
NO_GAME = 0.0  # the lot of rows that have no game's hash
GAME_HASH_COLUMNS = slice(41, 47)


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

    is_planned: ClassVar[bool] = False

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

    def lots(self) -> np.ndarray:
        """Return the lot of each row's game."""
        return game_lots(self.read([npz.GLOBAL_TARGETS])[npz.GLOBAL_TARGETS])

    def prepare(self, waits: bool) -> bool:
        """Make a planned file, unless another process is at it, and return whether the file is there."""
        return True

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
    write_npz(path, arrays)
    write_text(path.with_suffix(".json"), json.dumps({"num_rows": len(next(iter(arrays.values())))}))


def write_npz(path: Path, arrays: Arrays) -> None:
    with (
        atomic_write(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=_OUTPUT_COMPRESSION) as archive,
    ):
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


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


def game_lots(columns: np.ndarray) -> np.ndarray:
    """Return a number in [0, 1) for each row that depends only on its game, so new files never change a split."""
    return lots_of_hashes(columns[:, GAME_HASH_COLUMNS])


def lots_of_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return the lot of each game's hash, which is given as six whole numbers."""
    lot = np.zeros(len(hashes), np.uint64)
    for piece in hashes.astype(np.int64).astype(np.uint64).T:
        lot = (lot ^ piece) * np.uint64(0x9E3779B97F4A7C15)
        lot ^= lot >> np.uint64(32)
    return (lot >> np.uint64(11)) / 2.0**53


@dataclass(frozen=True)
class RowSet:
    """The rows of some files whose game's lot lies within ``lots`` and is not in ``left_out``.

    With ``teaching``, they are read together with a teacher's outputs.
    """

    files: list[RowFile]
    counts: list[int]  # of such rows that are taken from the start of each file
    arrays: tuple[str, ...]
    lots: tuple[float, float] | None = None
    left_out: tuple[float, ...] = ()
    teaching: TeacherCache | None = None

    @classmethod
    def of(cls, paths: Sequence[Path], with_targets: bool = True) -> Self:
        """Return all rows of the files, which must have one tensor size."""
        files = [file for path in paths if (file := RowFile.describe(path, with_targets)).rows]
        if not files:
            raise InputError(f"{paths[0]}: holds no rows. Give files that do.")
        refuse_mixed_sizes(files)
        arrays = shared_arrays(files, with_targets)
        if sum(file.size for file in files) <= CHECKED_IN_ADVANCE_BYTES:
            for file in files:
                file.read(arrays)
        return cls(files, [file.rows for file in files], arrays)

    @classmethod
    def of_planned(cls, files: Sequence[RowFile], with_targets: bool = True) -> Self:
        """Return all rows of files that need not exist yet."""
        arrays = files[0].arrays if with_targets else shared_arrays(files, with_targets)
        return cls(list(files), [file.rows for file in files], arrays)

    def __len__(self) -> int:
        return sum(self.counts)

    @property
    def edge(self) -> int:
        return self.files[0].edge

    def read(self, index: int) -> Arrays:
        """Return this set's rows in one of its files."""
        arrays = self.files[index].read(self.arrays)
        chosen = self._chosen(index, arrays)
        outputs = {} if self.teaching is None else self.teaching.read(arrays, chosen)
        return (arrays if chosen.all() else {name: array[chosen] for name, array in arrays.items()}) | outputs

    def prepare(self, index: int) -> None:
        """Do the work that reading a file needs, except that at which another process is, so that they share it."""
        if self.files[index].prepare(waits=False) and self.teaching is not None:
            arrays = self.files[index].read([*self.teaching.teacher.input_arrays, npz.GLOBAL_TARGETS])
            self.teaching.prepare(arrays, self._chosen(index, arrays))

    def first(self, count: int) -> Self:
        """Return the first rows, so that nothing is made or computed for the others."""
        return self._part(np.diff(np.cumsum([0, *self.counts]).clip(max=count)).tolist(), self.lots)

    def games(self) -> list[float]:
        """Return the lot of each game, which identifies the game wherever its rows are stored."""
        lots = np.unique(np.concatenate([np.unique(file.lots()) for file in self.files]))
        return lots[self._has(lots)].tolist()

    def without(self, games: Collection[float]) -> Self:
        if not games:
            return self
        rest = replace(self, left_out=(*self.left_out, *games))
        return rest._part([int(rest._has(file.lots()).sum()) for file in self.files], self.lots)

    def split_by_game(self, val_fraction: float) -> tuple[Self, Self | None]:
        """Return the training and the validation rows. Each side gets at least one game, unless there is only one."""
        held_out, lowest, highest = self._count_lots_below(val_fraction)
        if lowest == highest:
            return self, None
        if not lowest < val_fraction <= highest:
            val_fraction = highest if val_fraction > highest else float(np.nextafter(lowest, 1))
            held_out = self._count_lots_below(val_fraction)[0]
        kept = [count - held for count, held in zip(self.counts, held_out, strict=True)]
        return self._part(kept, (val_fraction, 1.0)), self._part(held_out, (0.0, val_fraction))

    def split_into_folds(self, fold: int, folds: int) -> tuple[Self, Self]:
        """Return the rows of the other folds and those of this one. The games are dealt out by their lots."""
        refuse_too_few(len(games := self.games()), "games", folds)
        held_out = games[fold::folds]
        return self.without(held_out), self.without(sorted({*games} - {*held_out}))

    def _chosen(self, index: int, arrays: Arrays) -> np.ndarray:
        chosen = np.ones(self.files[index].rows, bool)
        if self.lots is not None or self.left_out:
            chosen = self._has(game_lots(arrays[npz.GLOBAL_TARGETS]))
        return chosen & (chosen.cumsum() <= self.counts[index])

    def _has(self, lots: np.ndarray) -> np.ndarray:
        low, high = self.lots or (0, 1)
        return (low <= lots) & (lots < high) & ~np.isin(lots, self.left_out)

    def _count_lots_below(self, threshold: float) -> tuple[list[int], float, float]:
        counts, lowest, highest = [], 1.0, 0.0
        for file in self.files:
            lots = file.lots()
            counts.append(int((lots < threshold).sum()))
            lowest, highest = min(lowest, float(lots.min())), max(highest, float(lots.max()))
        return counts, lowest, highest

    def _part(self, counts: list[int], lots: tuple[float, float] | None) -> Self:
        files = [file for file, count in zip(self.files, counts, strict=True) if count]
        return replace(self, files=files, counts=[count for count in counts if count], lots=lots)


def refuse_mixed_sizes(files: Sequence[RowFile]) -> None:
    """Raise if the files' tensor sizes differ. Boards of several sizes can share a batch only within one size."""
    first = files[0]
    if other := next((file for file in files if file.edge != first.edge), None):
        raise InputError(
            f"{other.path}: has {other.edge}x{other.edge} tensors, but {first.path} has {first.edge}x{first.edge}. "
            "Use files of one size; self-play's dataBoardLen sets it, or data.pos_len for SGF games."
        )


def refuse_other_edge(file: RowFile, pos_len: int | None) -> None:
    if pos_len not in (None, file.edge):
        raise SettingError("pos_len", f"is {pos_len}, but {file.path} has {file.edge}. Give that, or leave it out.")


def shared_arrays(files: Sequence[RowFile], with_targets: bool) -> tuple[str, ...]:
    """Return the arrays to read from each file. Zeros can stand in for missing q-values, but not for metadata."""
    has_metadata = all(npz.METADATA in file.arrays for file in files)
    has_q_values = any(npz.Q_TARGETS in file.arrays for file in files)
    targets = [*TARGET_ARRAYS, *([npz.Q_TARGETS] if has_q_values else [])] if with_targets else []
    return (*INPUT_ARRAYS, *([npz.METADATA] if has_metadata else []), *targets)
