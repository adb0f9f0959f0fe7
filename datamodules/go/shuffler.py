"""Mixing a window of self-play files row by row, into files in the layout of KataGo v1.17's shuffler.

Rows are dealt at random into buckets on disk, a group of files at a time, and each bucket is then permuted and written.
So a thread holds one group or one bucket, however large the window. zlib and NumPy release the GIL, so threads suffice.
"""

import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator

from lightning_tasks.core.config import Config, setting
from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import reporting_write_errors, write_text
from lightning_tasks.core.locking import LOCK_NAME, FolderLock
from lightning_tasks.core.machine import available_cores
from lightning_tasks.datamodules.go import arrays as npz
from lightning_tasks.datamodules.go.row_file import Arrays, RowFile, game_lots, layouts, refuse_mixed_sizes, write_rows
from lightning_tasks.datamodules.go.sgf.rules import lower_case
from lightning_tasks.datamodules.go.window import ListedFile, Window

_SCRATCH_COMPRESSION = 1  # zlib's default, 6, is much slower and saves little
_FILE_ORDER, _DEALING, _MIXING = range(3)
_OFFSET = np.dtype("<u8")


class Shuffler(Config):
    """Shuffles a window. All settings but ``val_fraction`` and ``seed`` are options of KataGo's shuffler."""

    keep_target_rows: int | Annotated[Literal["all"], BeforeValidator(lower_case)] = setting(20_000_000, at_least=1)
    """Keep a random sample of this many rows of the window."""
    approx_rows_per_out_file: int = setting(70_000, at_least=1)
    """The approximate number of rows in each output file."""
    val_fraction: float | None = setting(None, at_least=0, at_most=0.9)
    """Write OUT/train and OUT/val, with this fraction of the games in val."""
    only_include_md5_path_prop_lbound: float = setting(0.0)
    """Take only the files whose name's hash is at least this."""
    only_include_md5_path_prop_ubound: float = setting(1.0)
    """Take only the files whose name's hash is below this."""
    include_meta: bool = setting(False)
    """Keep the metadata array, which every file must then have."""
    exclude_qvalues: bool = setting(False)
    """Leave out the q-value array."""
    seed: int = setting(0, at_least=0)
    """The same seed and files give the same output, with any number of threads."""
    num_processes: int = setting(available_cores(), at_least=1)
    """The number of threads. Each holds one group of files or one bucket in memory."""
    worker_group_size: int = setting(80_000, at_least=1)
    """The number of rows that a thread reads at a time."""
    approx_rows_per_bucket: int | None = setting(None, at_least=1)
    """The number of rows that a thread mixes at a time. The default is one output file's."""
    out_tmp_dir: Path | None = setting(None)
    """The folder for scratch files. By default they go beside the output."""

    def kept_fraction(self, window_rows: int) -> float:
        return 1.0 if isinstance(self.keep_target_rows, str) else min(1.0, self.keep_target_rows / window_rows)

    def write(self, window: Window, out: Path) -> dict[Path, int]:
        """Shuffle into ``out``, which appears whole or not at all. Returns the rows in each folder written."""
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"--out-dir: {out} exists and is not empty. Give a new folder.")
        beside = out.with_name(f"{out.name}.json")
        if self.val_fraction is None and beside.is_file() and not re.match(rb'\{"range": \[', beside.read_bytes()):
            raise InputError(f"--out-dir: its range of rows would overwrite {beside}. Give another name.")
        low, high = self.only_include_md5_path_prop_lbound, self.only_include_md5_path_prop_ubound
        chosen = [file for file in window.files if low <= file.name_hash < high]
        if not chosen:
            warn(
                f"None of the window's {len(window.files)} files has a name hash within the bounds, so {out} is empty. "
                "With few files, split by game with --val-fraction instead."
            )
        staging = out.with_name(f".{out.name}.shuffling.tmp")  # nobody else's name, and one that trainers pass over
        with ExitStack() as stack, reporting_write_errors(out):
            stack.callback(FolderLock(staging, "shuffling").close)
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
            for leftover in (path for path in staging.iterdir() if path.name != LOCK_NAME):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            if self.out_tmp_dir is not None:
                self.out_tmp_dir.mkdir(parents=True, exist_ok=True)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=self.out_tmp_dir or staging))
            parts = [Path()] if self.val_fraction is None else [Path("train")]
            if self.val_fraction:
                parts.append(Path("val"))
            folders = [staging / "out" / part for part in parts]
            for folder in folders:
                folder.mkdir(parents=True)
            counts = _Job(self, window, chosen, Path(scratch), folders).run() if chosen else [0] * len(folders)
            summary = json.dumps({"range": [window.start, window.end]})
            if self.val_fraction is not None:
                for part in parts:
                    write_text(staging / "out" / f"{part}.json", summary)
            (staging / "out").replace(out)
            if self.val_fraction is None:
                write_text(beside, summary)
        return {out / part: count for part, count in zip(parts, counts, strict=True)}


class _Job:
    """One shuffle. Buckets are numbered through its folders: first those of training, then those of validation."""

    def __init__(
        self, options: Shuffler, window: Window, listed: Sequence[ListedFile], scratch: Path, folders: list[Path]
    ) -> None:
        self.options, self.scratch, self.folders = options, scratch, folders
        self.kept_fraction = options.kept_fraction(window.end - window.start)
        self.key = (options.seed, window.total_rows)
        self.files = self._describe(listed)
        names = [*npz.INPUT_ARRAYS, *npz.TARGET_ARRAYS]
        if not options.exclude_qvalues:
            names.append(npz.Q_TARGETS)
        if options.include_meta:
            names.append(npz.METADATA)
        self.layout = {name: layouts(self.files[0].edge, npz.NEWEST_GLOBAL_TARGET_COLUMNS)[name] for name in names}
        self.files_per_bucket = max(1, (options.approx_rows_per_bucket or 0) // options.approx_rows_per_out_file)
        rows, held_out = self.kept_fraction * sum(file.rows for file in self.files), options.val_fraction or 0
        bucket_rows = self.files_per_bucket * options.approx_rows_per_out_file
        fractions = (1 - held_out, held_out)[: len(folders)]
        self.bucket_counts = [max(1, round(rows * fraction / bucket_rows)) for fraction in fractions]

    def run(self) -> list[int]:
        """Return the number of rows written to each folder."""
        groups, written = self._groups(self.files), []
        with ThreadPoolExecutor(self.options.num_processes) as pool:
            if not sum(pool.map(self._deal, range(len(groups)), groups)):
                folder = self.files[0].path.parent
                raise InputError(f"{folder}: no row of the window could be read. See the warnings above.")
            for folder, count, first in zip(self.folders, self.bucket_counts, (0, self.bucket_counts[0]), strict=False):
                mix = partial(self._mix, folder, len(groups))
                written.append(sum(pool.map(mix, range(count), range(first, first + count))))
        return written

    def _describe(self, listed: Sequence[ListedFile]) -> list[RowFile]:
        files = []
        for path in sorted(file.path for file in listed):
            try:
                files.append(RowFile.describe(path))
            except InputError as error:
                warn(f"Skipped {error}")
        if not files:
            raise InputError(f"{listed[0].path.parent}: no file of the window could be read. See the warnings above.")
        refuse_mixed_sizes(files)
        if self.options.include_meta and (lacking := [file for file in files if npz.METADATA not in file.arrays]):
            raise InputError(f"{lacking[0].path}: lacks {npz.METADATA}. Leave out --include-meta, or that file.")
        return files

    def _groups(self, files: list[RowFile]) -> list[list[tuple[RowFile, int]]]:
        """Group the files in random order, each with the number of its rows to keep."""
        groups: list[list[tuple[RowFile, int]]] = []
        seen = kept = kept_before_group = 0
        for index in self._random(_FILE_ORDER).permutation(len(files)):
            if not groups or kept - kept_before_group >= self.options.worker_group_size:
                groups.append([])
                kept_before_group = kept
            seen += files[index].rows
            groups[-1].append((files[index], round(seen * self.kept_fraction) - kept))
            kept += groups[-1][-1][1]
        return groups

    def _deal(self, number: int, group: list[tuple[RowFile, int]]) -> int:
        """Write a group's rows into one scratch file: a table of offsets, then a compressed shard for each bucket."""
        random, arrays, rows = self._random(_DEALING, number), self._empty(sum(count for _, count in group)), 0
        for file, count in group:
            try:
                whole = file.read(self.layout, npz.NEWEST_GLOBAL_TARGET_COLUMNS)
            except InputError as error:
                warn(f"Skipped {error}")
                continue
            chosen = slice(None) if count == file.rows else np.sort(random.choice(file.rows, count, replace=False))
            for name, array in whole.items():
                arrays[name][rows : rows + count] = array[chosen]
            rows += count
        buckets = random.integers(self.bucket_counts[0], size=rows)
        if len(self.folders) > 1:
            is_val = game_lots(arrays[npz.GLOBAL_TARGETS][:rows]) < (self.options.val_fraction or 0)
            buckets[is_val] = self.bucket_counts[0] + random.integers(self.bucket_counts[1], size=int(is_val.sum()))
        sizes = np.bincount(buckets, minlength=sum(self.bucket_counts))
        table = np.zeros((len(sizes), 3), _OFFSET)  # rows, position, bytes
        with (self.scratch / str(number)).open("wb") as scratch:
            scratch.seek(table.nbytes)
            for bucket, members in enumerate(np.split(buckets.argsort(kind="stable"), sizes.cumsum()[:-1])):
                start, compressor = scratch.tell(), zlib.compressobj(_SCRATCH_COMPRESSION)
                scratch.writelines(compressor.compress(array[members].tobytes()) for array in arrays.values())
                scratch.write(compressor.flush())
                table[bucket] = len(members), start, scratch.tell() - start
            scratch.seek(0)
            scratch.write(table.tobytes())
        return rows

    def _mix(self, folder: Path, groups: int, index: int, bucket: int) -> int:
        """Gather a bucket's shards, each row straight into a random place, and write its files."""
        entry = 3 * _OFFSET.itemsize
        shards = [np.fromfile(self.scratch / str(g), _OFFSET, 3, offset=bucket * entry).tolist() for g in range(groups)]
        total = sum(rows for rows, _, _ in shards)
        arrays, places, filled = self._empty(total), self._random(_MIXING, bucket).permutation(total), 0
        for group, (rows, position, size) in enumerate(shards):
            if not rows:
                continue
            compressed = np.fromfile(self.scratch / str(group), np.uint8, size, offset=position)
            data, offset = zlib.decompress(compressed.data), 0
            for array in arrays.values():
                shard = np.frombuffer(data, array.dtype, rows * array[0].size, offset).reshape(rows, *array.shape[1:])
                array[places[filled : filled + rows]] = shard
                offset += shard.nbytes
            filled += rows
        ends = np.linspace(0, total, self.files_per_bucket + 1).astype(int).tolist()
        for part, (start, end) in enumerate(pairwise(ends)):
            if end > start:
                write_rows(folder / f"data{index}_{part}.npz", {name: a[start:end] for name, a in arrays.items()})
        return total

    def _empty(self, rows: int) -> Arrays:
        return {name: np.empty((rows, *shape), dtype) for name, (dtype, shape) in self.layout.items()}

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([*self.key, *purpose])
