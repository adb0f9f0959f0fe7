"""What a run prints, and its copy in log.txt."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from lightning_tasks.runtime.ranks import is_first_process


class Transcript:
    """Holds what is said until the run's folder is known, and from then on appends it to a file."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._unwritten: list[str] = []

    def write_to(self, path: Path) -> None:
        self._path = path
        self._flush()

    def add(self, text: str) -> None:
        self._unwritten.append(text + "\n")
        self._flush()

    def _flush(self) -> None:
        if self._path is None or not is_first_process():
            return
        # A full disk is reported where it matters, by the next checkpoint.
        with suppress(OSError), self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(self._unwritten)
        self._unwritten.clear()


_open_transcripts: list[Transcript] = []


@contextmanager
def transcript() -> Iterator[Transcript]:
    """Record what ``say`` prints, and the error that ends the block."""
    record = Transcript()
    _open_transcripts.append(record)
    try:
        yield record
    except Exception as error:
        record.add(f"error: {error}")
        raise
    finally:
        _open_transcripts.remove(record)


def say(text: str) -> None:
    """Print a line on rank 0, above the progress bar if there is one."""
    _print(text, sys.stdout)


def warn(text: str) -> None:
    """The same for a warning, on stderr."""
    _print(f"warning: {text}", sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    if not is_first_process():
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    # A closed pipe or terminal must not end a run.
    with suppress(OSError):
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()
    for record in _open_transcripts[-1:]:
        record.add(text)


def shown(path: Path | str) -> str:
    """A path as it is best printed: relative if it lies below the working folder."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
