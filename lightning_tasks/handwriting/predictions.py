"""The folder of SVG files that ``predict`` writes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import write_text
from lightning_tasks.handwriting.drawing import Page

_SIGNATURE = "<!-- Written by lightning-tasks predict -->\n"


@contextmanager
def writing_pages(folder: Path) -> Iterator[Callable[[Sequence[Page]], None]]:
    """Yield a function that saves a batch's pages as 00001.svg and so on. Each has its text as its title."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file. Give a folder as --out.")
    paths = (folder / f"{number:05d}.svg" for number in count(1))

    def save(pages: Sequence[Page]) -> None:
        for page in pages:
            if (path := next(paths)).exists() and not _is_ours(path):
                raise InputError(f"{path}: was not written by predict, and would be lost. Give another --out.")
            folder.mkdir(parents=True, exist_ok=True)
            write_text(path, page.svg() + _SIGNATURE)

    yield save
    for left_over in takewhile(_is_ours, paths):  # from a longer list of texts
        left_over.unlink()


def _is_ours(path: Path) -> bool:
    return path.is_file() and _SIGNATURE.encode() in path.read_bytes()
