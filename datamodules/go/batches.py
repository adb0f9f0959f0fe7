"""Packed batches from a set of rows, with a bounded number of rows in memory."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core.console import Heartbeat
from lightning_tasks.datamodules.go.arrays import Arrays
from lightning_tasks.datamodules.go.planned_files import prepare_in_background
from lightning_tasks.datamodules.go.row_file import RowSet, layouts
from lightning_tasks.datamodules.go.rows import HISTORY_KEPT, HISTORY_LENGTH, IS_PADDING, SYMMETRIES, SYMMETRY
from lightning_tasks.datamodules.go.teaching import joined
from lightning_tasks.runtime.loader import MOST_HELD_BYTES, Batches, Slot, evaluation_batches, training_batches
from lightning_tasks.runtime.random_state import generator

_FILE_ORDER, _ROW_ORDER, _TRAINING_DRAWS, _EVALUATION_DRAWS = range(4)
_KEEP_HISTORY_PROBABILITY = 0.98
_FIRST_POOL_ROWS = 4096
_LESSON_BYTES_FOR_A_POINT = 40  # at most


class RowStream:
    """Repeated passes over a set of rows, readable at any position.

    A pass takes the files in pools of about ``pool_rows`` rows, and one pool is in memory at a time. With a seed,
    each pass draws a new order of the files and of the rows within each pool.

    Where the files have yet to be made, the first pass begins with a small pool and doubles it, so that training starts
    soon. Meanwhile ``helpers`` processes make the files of the next pool.
    """

    def __init__(self, rows: RowSet, pool_rows: int, seed: int | None = None, helpers: int = 0) -> None:
        self.rows, self.pool_rows, self.seed, self.helpers = rows, pool_rows, seed, helpers
        self._prepared: set[int] = set()
        self.pass_length = len(rows)
        self._planned_pass: int | None = None
        self._pools: list[list[int]] = []
        self._starts: list[int] = []
        self._loaded_files: list[int] = []
        self._loaded: Arrays = {}
        self._order_key: tuple[int, int] | None = None
        self._order = np.arange(0)
        self._held: dict[str, Tensor] = {}
        self._held_order: tuple[object, Tensor] | None = None

    def read(self, positions: range) -> Arrays:
        """Return copies of the rows at consecutive positions."""
        pieces = [
            {name: array[self._order[span]] for name, array in self._loaded.items()} for span in self._spans(positions)
        ]
        return pieces[0] if len(pieces) == 1 else joined(pieces)

    def gather(self, positions: range, device: torch.device) -> dict[str, Any]:
        """Return what ``read`` would, from a copy of the pool that stays on the device."""
        pieces = []
        for span in self._spans(positions):
            if not self._held:
                self._held = {name: tensor.to(device) for name, tensor in as_tensors(self._loaded).items()}
            if self._held_order is None or self._held_order[0] != self._order_key:
                self._held_order = self._order_key, torch.from_numpy(self._order).to(device, non_blocking=True)
            chosen = self._held_order[1][span]
            pieces.append({name: tensor.index_select(0, chosen) for name, tensor in self._held.items()})
        return pieces[0] if len(pieces) == 1 else {name: torch.cat([p[name] for p in pieces]) for name in pieces[0]}

    def fits_on_device(self) -> bool:
        """Whether the rows are one pool, and small enough for ``gather``."""
        layout = layouts(self.rows.edge)
        row_bytes = sum(np.empty(layout[name].shape, layout[name].dtype).nbytes for name in self.rows.arrays)
        row_bytes += 0 if self.rows.teaching is None else _LESSON_BYTES_FOR_A_POINT * self.rows.edge**2
        return self.pass_length <= min(self.pool_rows, MOST_HELD_BYTES // row_bytes)

    def examples(self, count: int) -> dict[str, Any]:
        """Return a batch of up to ``count`` rows, spread evenly over the first ``pool_rows``."""
        span = min(self.pass_length, self.pool_rows)
        places = sorted({(2 * n + 1) * span // (2 * count) for n in range(count)})
        chosen = [self.read(range(row, row + 1)) for row in places]
        return as_tensors(joined(chosen))

    def _spans(self, positions: range) -> Iterator[slice]:
        """Open each pool that the positions lie in, and yield their part of its order."""
        position = positions.start
        while position < positions.stop:
            pass_index, offset = divmod(position, self.pass_length)
            self._plan(pass_index)
            pool = bisect_right(self._starts, offset) - 1
            self._open(pass_index, pool)
            start, count = offset - self._starts[pool], min(positions.stop - position, self._starts[pool + 1] - offset)
            yield slice(start, start + count)
            position += count

    def _plan(self, pass_index: int) -> None:
        if pass_index == self._planned_pass:
            return
        pools: list[list[int]] = []
        sizes: list[int] = []
        limit = _FIRST_POOL_ROWS // 2 if pass_index == 0 and self.rows.files[0].is_planned else self.pool_rows
        for file in self._ordering(len(self.rows.files), _FILE_ORDER, pass_index).tolist():
            if not pools or sizes[-1] + self.rows.counts[file] > limit:
                limit = min(2 * limit, self.pool_rows)
                pools.append([])
                sizes.append(0)
            pools[-1].append(file)
            sizes[-1] += self.rows.counts[file]
        # Sorted, so that a set which fits into one pool is read only once.
        self._pools, self._starts = [sorted(pool) for pool in pools], [0, *accumulate(sizes)]
        self._planned_pass = pass_index

    def _open(self, pass_index: int, pool: int) -> None:
        size = self._starts[pool + 1] - self._starts[pool]
        if self._pools[pool] != self._loaded_files:
            self._loaded_files, self._loaded, self._held = [], {}, {}  # freed before the next pool is read
            self._prepare(pool)
            self._loaded = self._read_pool(self._pools[pool], size)
            self._loaded_files = self._pools[pool]
        if self._order_key != (pass_index, pool):
            self._order, self._order_key = self._ordering(size, _ROW_ORDER, pass_index, pool), (pass_index, pool)

    def _prepare(self, pool: int) -> None:
        """Make a pool's files and the teacher's outputs for them, together with any other process that needs them."""
        if not (files := [file for file in self._pools[pool] if file not in self._prepared]):
            return
        following = [file for later in self._pools[pool + 1 : pool + 2] for file in later]
        prepare_in_background([self.rows.files[file] for file in (*files, *following)], self.helpers)
        counts = [self.rows.counts[file] for file in files]
        heartbeat = Heartbeat("Preparing the next rows:", sum(counts))
        for file, done in zip(files, accumulate(counts), strict=True):
            self.rows.prepare(file)
            heartbeat(done)
        self._prepared.update(files)

    def _read_pool(self, files: list[int], size: int) -> Arrays:
        if len(files) == 1:
            return self.rows.read(files[0])
        pool: Arrays = {}
        start = 0
        for file in files:
            for name, array in self.rows.read(file).items():
                if name not in pool:
                    pool[name] = np.empty((size, *array.shape[1:]), array.dtype)
                pool[name][start : start + self.rows.counts[file]] = array
            start += self.rows.counts[file]
        return pool

    def _ordering(self, length: int, *key: int) -> np.ndarray:
        return np.arange(length) if self.seed is None else generator(self.seed, *key).permutation(length)


@dataclass(frozen=True)
class Augmentation:
    """Draws a symmetry for each step and a history length for each row. The task applies them on its device."""

    seed: int
    random_symmetry: bool = False
    history_masking: bool = False

    def for_training(self, slot: Slot, batch_size: int, purpose: int) -> dict[str, Any]:
        """Return a shard's part of the draws for its step."""
        rows, own = slot.draws(batch_size)
        return self.draw(rows, purpose, *slot.key, own=own)

    def draw(self, rows: int, *key: int, own: slice = slice(None)) -> dict[str, Any]:
        random = generator(self.seed, *key)
        symmetry, uniforms = int(random.integers(SYMMETRIES)), random.random((rows, HISTORY_LENGTH))[own]
        draws: dict[str, Any] = {SYMMETRY: symmetry} if self.random_symmetry else {}
        if self.history_masking:
            draws[HISTORY_KEPT] = torch.from_numpy((uniforms < _KEEP_HISTORY_PROBABILITY).cumprod(axis=1).sum(axis=1))
        return draws


def as_tensors(arrays: Arrays) -> dict[str, Any]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


@dataclass
class TrainingBatches(Batches):
    """Cuts the stream into epochs of ``epoch_rows``. The rows after an epoch's last full batch are skipped."""

    stream: RowStream
    batch_size: int
    epoch_rows: int
    augmentation: Augmentation
    device: torch.device | None = None  # which then holds all rows, so they must be one pool
    is_divisible = True

    def count(self, world_size: int) -> int:
        training_batches(self.stream.pass_length, self.batch_size, world_size)
        return training_batches(self.epoch_rows, self.batch_size, world_size)

    def make(self, slot: Slot) -> dict[str, Any]:
        start = slot.epoch * self.epoch_rows + slot.items(self.batch_size).start
        draws = self.augmentation.for_training(slot, self.batch_size, _TRAINING_DRAWS)
        positions = range(start, start + self.batch_size)
        if self.device is not None:
            return self.stream.gather(positions, self.device) | draws
        return as_tensors(self.stream.read(positions)) | draws


@dataclass
class EvaluationBatches(Batches):
    """Serves the first ``total`` rows, each once over all ranks, in the same way at every evaluation."""

    stream: RowStream
    batch_size: int
    total: int
    augmentation: Augmentation

    def count(self, world_size: int) -> int:
        return evaluation_batches(self.total, self.batch_size, world_size)

    def make(self, slot: Slot) -> dict[str, Any]:
        items = slot.items(self.batch_size, self.total)
        return evaluation_batch(self.stream.read(items or range(self.total - 1, self.total)), items, self.augmentation)


def evaluation_batch(arrays: Arrays, items: range, augmentation: Augmentation) -> dict[str, Any]:
    """Return an evaluation batch. A rank that has no items gets an arbitrary row, which is marked as padding."""
    draws = augmentation.draw(len(items), _EVALUATION_DRAWS, items.start) if items else {IS_PADDING: True}
    return as_tensors(arrays) | draws
