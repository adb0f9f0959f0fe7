"""Running a long series of cycles so that it can resume, and judging from its innovations whether it has diverged."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core.console import Heartbeat, display_path, echo
from lightning_tasks.core.errors import RunFailed
from lightning_tasks.core.files import reporting_write_errors
from lightning_tasks.lorenz.plots import Plotted
from lightning_tasks.storage.arrays import read_arrays, write_arrays

SETTLING_FRACTION = 0.1
DIVERGED = 2.0  # the squared innovations over what is expected of them
_FEWEST_CYCLES, _FEWEST_OBSERVATIONS = 20, 100
SECONDS_BETWEEN_SAVES = 20
Tensors = dict[str, Tensor]


class Cycles(Plotted):
    """What the results of all cycled methods have in common."""

    # (cycles, 2): the sum of the squared innovations over their expected squares, and their number.
    innovations: np.ndarray
    error: np.ndarray | None  # each analysis's RMSE, if the truth is known

    @property
    def settled_from(self) -> int:
        """The first cycle that counts towards the means."""
        return int(SETTLING_FRACTION * len(self.innovations))

    @property
    def mean_error(self) -> float | None:
        return None if self.error is None else float(self.error[self.settled_from :].mean())

    @property
    def innovation_ratio(self) -> np.ndarray:
        """The squared innovations over their expected size, within the last 20 cycles or 100 observations."""
        misses, counts = np.pad(self.innovations.cumsum(axis=0), ((1, 0), (0, 0))).T
        ends = np.arange(1, len(counts))
        starts = np.minimum(ends - _FEWEST_CYCLES, np.searchsorted(counts, counts[1:] - _FEWEST_OBSERVATIONS)).clip(0)
        return (misses[1:] - misses[starts]) / np.maximum(counts[1:] - counts[starts], 1)

    @property
    def diverged(self) -> np.ndarray:
        """For each cycle, whether the innovations are far too large. The first ones are not judged."""
        return (self.innovation_ratio > DIVERGED) & (np.arange(len(self.innovations)) >= self.settled_from)

    @property
    def has_failed(self) -> bool:
        """Whether it has diverged in most of the later half of the cycles, if they are enough to tell."""
        later = self.diverged[len(self.innovations) // 2 :]
        return len(later) >= _FEWEST_CYCLES and later.mean() > 0.5


@torch.no_grad()
def run_cycles(
    step: Callable[[Tensors, int], tuple[Tensors, Tensors]], state: Tensors, cycles: int, progress: Path | None
) -> tuple[Tensors, dict[str, np.ndarray]]:
    """Run the cycles, and return the last state and each cycle's record.

    ``step`` returns the next state and the record from a state and a cycle's number, and from nothing else. The file
    ``progress`` holds the work until it is done, and its name must be unique to this job.
    """
    device, records, done = next(iter(state.values())).device, Tensors(), 0
    if progress is not None and progress.exists():
        saved = {name: torch.tensor(value, device=device) for name, value in read_arrays(progress, sys.maxsize).items()}
        state = {name: saved.pop(f"state.{name}") for name in state}
        for name, so_far in saved.items():
            records[name], done = so_far.new_empty(cycles, *so_far.shape[1:]), len(so_far)
            records[name][:done] = so_far
        echo(f"Resuming from {display_path(progress)} after cycle {done:,}.")

    def save() -> None:
        if progress is not None and done:
            kept = {f"state.{name}": value for name, value in state.items()} | {n: r[:done] for n, r in records.items()}
            with reporting_write_errors(progress):
                write_arrays(progress, {name: value.cpu().numpy() for name, value in kept.items()})

    report, saved_at = Heartbeat("cycle", cycles), time.monotonic()
    try:
        while done < cycles:
            following, record = step(state, done)
            for name, value in record.items():
                if name not in records:
                    records[name] = value.new_empty(cycles, *value.shape)
                records[name][done] = value
            state, done = following, done + 1
            report(done)
            if time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES:
                save()
                saved_at = time.monotonic()
    except KeyboardInterrupt:
        save()
        raise
    except torch.linalg.LinAlgError as error:
        raise _blown_up(done) from error
    found = {name: record.cpu().numpy() for name, record in records.items()}
    if progress is not None:
        progress.unlink(missing_ok=True)
    if not (is_finite := np.isfinite(found["x"]).all(axis=1)).all():
        raise _blown_up(int(is_finite.argmin()))
    return state, found


def _blown_up(done: int) -> RunFailed:
    return RunFailed(
        f"The model blows up in cycle {done + 1:,}. Check the observations' units and errors, or give more members."
    )
