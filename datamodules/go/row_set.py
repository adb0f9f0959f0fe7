"""Rows that belong together, across files, and their split into training and validation games."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.go.arrays import GLOBAL_TARGETS, METADATA, Q_TARGETS
from lightning_tasks.datamodules.go.row_file import INPUT_ARRAYS, TARGET_ARRAYS, Arrays, RowFile

# Up to this size all rows are checked before training; beyond it each file is checked when its turn comes.
CHECKED_IN_ADVANCE_BYTES = 2**30
NO_GAME = 0.0  # the lot of rows that have no game's hash
_GAME_HASH_COLUMNS = slice(41, 47)


def game_lots(columns: np.ndarray) -> np.ndarray:
    """Return a number in [0, 1) for each row that depends only on its game, so new files never change a split."""
    lot = np.zeros(len(columns), np.uint64)
    for piece in columns[:, _GAME_HASH_COLUMNS].astype(np.int64).astype(np.uint64).T:
        lot = (lot ^ piece) * np.uint64(0x9E3779B97F4A7C15)
        lot ^= lot >> np.uint64(32)
    return (lot >> np.uint64(11)) / 2.0**53


def _lots_in(file: RowFile) -> np.ndarray:
    return game_lots(file.read([GLOBAL_TARGETS])[GLOBAL_TARGETS])


@dataclass(frozen=True)
class RowSet:
    """The rows of some files whose game's lot lies within ``lots`` and is not in ``left_out``."""

    files: list[RowFile]
    counts: list[int]  # of such rows in each file
    arrays: tuple[str, ...]
    lots: tuple[float, float] | None = None
    left_out: tuple[float, ...] = ()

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

    def __len__(self) -> int:
        return sum(self.counts)

    @property
    def edge(self) -> int:
        return self.files[0].edge

    def read(self, index: int) -> Arrays:
        """Return this set's rows in one of its files."""
        arrays = self.files[index].read(self.arrays)
        if self.lots is None and not self.left_out:
            return arrays
        chosen = self._has(game_lots(arrays[GLOBAL_TARGETS]))
        return {name: array[chosen] for name, array in arrays.items()}

    def games(self) -> list[float]:
        """Return the lot of each game, which identifies the game wherever its rows are stored."""
        lots = np.unique(np.concatenate([np.unique(_lots_in(file)) for file in self.files]))
        return lots[self._has(lots)].tolist()

    def without(self, games: Collection[float]) -> Self:
        if not games:
            return self
        rest = replace(self, left_out=(*self.left_out, *games))
        return rest._part([int(rest._has(_lots_in(file)).sum()) for file in self.files], self.lots)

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

    def _has(self, lots: np.ndarray) -> np.ndarray:
        low, high = self.lots or (0, 1)
        return (low <= lots) & (lots < high) & ~np.isin(lots, self.left_out)

    def _count_lots_below(self, threshold: float) -> tuple[list[int], float, float]:
        counts, lowest, highest = [], 1.0, 0.0
        for file in self.files:
            lots = _lots_in(file)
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
    has_metadata = all(METADATA in file.arrays for file in files)
    has_q_values = any(Q_TARGETS in file.arrays for file in files)
    targets = [*TARGET_ARRAYS, *([Q_TARGETS] if has_q_values else [])] if with_targets else []
    return (*INPUT_ARRAYS, *([METADATA] if has_metadata else []), *targets)
