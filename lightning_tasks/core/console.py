"""What a run prints, and its copy in log.txt. No torch is imported."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

_OPENING_LINES = 1000
_SECONDS_BETWEEN_HEARTBEATS = 15
_PAUSE_FACTOR = 10  # times the usual pace


def is_first_process() -> bool:
    """Whether this is, or will become, rank 0. It also answers before the process group exists."""
    if (rank := _rank_in_group()) is not None:
        return rank == 0
    # torchrun sets the first two, and under srun its ranks need not be in the order of SLURM's tasks.
    names = ["RANK", "LOCAL_RANK"]
    if not all(name in os.environ for name in names):
        names += ["NODE_RANK", "SLURM_PROCID"]
    return all(os.environ.get(name, "0") == "0" for name in names)


def _rank_in_group() -> int | None:
    dist = sys.modules.get("torch.distributed")
    return dist.get_rank() if dist is not None and dist.is_available() and dist.is_initialized() else None


class Transcript:
    """Appends what is said to files, each of which also gets what was said before it was known."""

    def __init__(self) -> None:
        self._paths: list[Path] = []
        self._opening: list[str] = []
        self.mask: Callable[[str], str] = str  # takes the secrets out of a line

    def write_to(self, path: Path) -> None:
        self._paths.append(path)
        self._append(path, self._opening)

    def add(self, text: str) -> None:
        text = self.mask(text)
        if len(self._opening) < _OPENING_LINES:
            self._opening.append(text + "\n")
        for path in self._paths:
            self._append(path, [text + "\n"])

    @staticmethod
    def _append(path: Path, lines: list[str]) -> None:
        if is_first_process():
            # A full disk is reported where it matters, by the next checkpoint.
            with suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(lines)


_open_transcripts: list[Transcript] = []


@contextmanager
def transcript() -> Iterator[Transcript]:
    """Record what ``echo`` prints, and the error that ends the block."""
    current = Transcript()
    _open_transcripts.append(current)
    try:
        yield current
    except Exception as error:
        current.add(f"error: {error}")
        raise
    finally:
        _open_transcripts.remove(current)


def also_record_in(path: Path) -> None:
    """Append the current transcript, if there is one, to one more file."""
    for current in _open_transcripts[-1:]:
        current.write_to(path)


def echo(text: str, end: str = "\n") -> None:
    """Print a line on rank 0, above the progress bar if there is one."""
    _print(text, sys.stdout, end=end)


def aside() -> redirect_stdout[TextIO]:
    """Send ``echo`` to stderr within the block, for a command whose stdout is its result."""
    return redirect_stdout(sys.stderr)


def warn(text: str, on_any_rank: bool = False) -> None:
    """Print a warning on stderr, on rank 0. ``on_any_rank`` is for what only one rank gets to see."""
    _print(f"warning: {text}", sys.stderr, on_any_rank)


def report_error(error: BaseException) -> None:
    """Print the error that ends the process, on any rank."""
    rank = _rank_in_group() or os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or "0"
    print(f"error{'' if rank == '0' else f' on rank {rank}'}: {error}", file=sys.stderr, flush=True)


def _print(text: str, stream: TextIO, on_any_rank: bool = False, end: str = "\n") -> None:
    if not on_any_rank and not is_first_process():
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    # A closed pipe or terminal must not end a run.
    with suppress(OSError):
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, end=end)
        stream.flush()
    record(text)


def record(text: str) -> None:
    """Add a line to the current transcript, if there is one."""
    for current in _open_transcripts[-1:]:
        current.add(text)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 epoch" and "1,200 epochs"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def display_path(path: Path | str) -> str:
    """Return a path as it is best printed: relative if it lies below the working folder."""
    if "://" in str(path):
        return str(path)
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


class TimeLeft:
    """Estimates when a job will end, from its pace since the first count that was noted.

    A long pause is often work done in advance, such as making data. Pauses therefore count only by the share of the job
    that is done.
    """

    def __init__(self) -> None:
        self._first = self._done = 0
        self._noted_at: float | None = None
        self._working = self._pausing = 0.0  # in seconds

    def note(self, done: int) -> None:
        now = time.monotonic()
        if self._noted_at is None:
            self._first = done
        else:
            seconds, earlier = now - self._noted_at, self._done - self._first
            usual = self._working / earlier * max(done - self._done, 1) if earlier > 0 else seconds
            is_pause = seconds > max(_PAUSE_FACTOR * usual, 1)
            self._working += usual if is_pause else seconds
            self._pausing += seconds - usual if is_pause else 0
        self._done, self._noted_at = done, now

    def until(self, total: int | None) -> str:
        """Return words to end a line with, or none if the pace is not yet known or the end is near."""
        if not total or self._done <= self._first:
            return ""
        pace = (self._working + self._pausing * self._done / total) / (self._done - self._first)
        hours, minutes = divmod(round((total - self._done) * pace / 60), 60)
        if hours < 0 or not (hours or minutes):
            return ""
        return f"  about {hours} h {minutes} min left" if hours else f"  about {minutes} min left"


class Heartbeat:
    """Prints a long job's progress now and then. Call it with the count so far."""

    def __init__(self, unit: str, total: int | None) -> None:
        self.unit, self.total, self._echoed_at = unit, total, time.monotonic()
        self._clock = TimeLeft()

    def __call__(self, done: int) -> None:
        self._clock.note(done)
        if time.monotonic() - self._echoed_at >= _SECONDS_BETWEEN_HEARTBEATS:
            self._echoed_at = time.monotonic()
            echo(
                f"{self.unit} {done:,}"
                + ("" if self.total is None else f"/{self.total:,}")
                + self._clock.until(self.total)
            )


def aligned(rows: Sequence[Sequence[str]], *notes: str, numeric: bool = True, indent: str = "  ") -> str:
    """Return rows of cells as lines with aligned columns, followed by the notes.

    The first column is aligned on the left. The others are aligned on the right if they are ``numeric``.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pad = str.rjust if numeric else str.ljust
    lines = ["  ".join([first.ljust(widths[0]), *map(pad, cells, widths[1:])]) for first, *cells in rows]
    return "\n".join(f"{indent}{line}".rstrip() for line in (*lines, *notes))
