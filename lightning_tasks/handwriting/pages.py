"""From texts to written pages."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from lightning_tasks.core import checks
from lightning_tasks.core.console import Heartbeat
from lightning_tasks.core.errors import InputError, SettingError, suggest
from lightning_tasks.core.files import write_text
from lightning_tasks.datamodules.handwriting.alphabet import refuse_unknown, with_known_marks
from lightning_tasks.handwriting.config import Paper, Style
from lightning_tasks.handwriting.drawing import Page
from lightning_tasks.handwriting.writer import Writer

MAX_CHARACTERS = 100_000


def style_and_paper(options: Mapping[str, Any]) -> tuple[Style, Paper]:
    """Divide the keywords of ``HandwritingTask.write`` between the two configs that declare them."""
    if unknown := sorted(options.keys() - {*Style.names(), *Paper.names()}):
        raise SettingError(unknown[0], f"unknown option. {suggest(unknown[0], [*Style.names(), *Paper.names()])}")
    style = Style(**{name: value for name, value in options.items() if name in Style.names()})
    return style, Paper(**{name: value for name, value in options.items() if name in Paper.names()})


def write_pages(
    writer: Writer, texts: Sequence[str], origin: str, style: Style, paper: Paper, redo: Sequence[int] = ()
) -> list[Page]:
    """Write a page for each text. ``origin`` names the texts in a message."""
    _refuse_unused(writer, style, paper, bool(redo))
    pages = [_lines(with_known_marks(text, writer.alphabet), origin) for text in texts]
    words = [[word for line in lines for word in line] for lines in pages]
    refuse_unknown([word for page in words for word in page], writer.alphabet, origin)
    for number in redo:
        if checks.count("redo", number, at_least=0) >= (fewest := min(map(len, words))):
            raise SettingError("redo", f"there is no word {number}. Count them from 0 to {fewest - 1}.")
    written = map(iter, writer.write(words, style, redo, Heartbeat("word", sum(map(len, words)))))
    return [
        Page([[next(page) for _ in line] for line in lines], paper) for lines, page in zip(pages, written, strict=True)
    ]


@contextmanager
def writing_pages(folder: Path) -> Iterator[Callable[[Sequence[Page]], None]]:
    """Yield a function that saves a batch's pages as 00001.svg and so on. Each has its text as its title."""
    paths = (folder / f"{number:05d}.svg" for number in count(1))

    def save(pages: Sequence[Page]) -> None:
        for page in pages:
            write_text(next(paths), page.svg())

    yield save


def _refuse_unused(writer: Writer, style: Style, paper: Paper, is_redoing: bool) -> None:
    """Raise for an option that differs from its default and would change nothing."""
    config, unused = writer.network.config, dict[str, str]()
    if (style.greedy or not style.temperature) and not is_redoing:
        unused |= dict.fromkeys(("top_k", "candidates"), "the likeliest token is always taken")
        if style.greedy and style.temperature:
            unused["temperature"] = "the likeliest token is always taken"
        if config.monotonic:
            unused["seed"] = "the likeliest token is always taken"
    if config.monotonic or config.reader:
        unused["words_at_once"] = "this model writes each word alone"
    if not config.reader:
        unused["candidates"] = "this model has no recognizer to choose among them"
    if paper.page is not None:
        unused["width"] = "the lines of a page end at its margins"
    given, defaults = vars(style) | vars(paper), vars(Style()) | vars(Paper())
    for name, reason in unused.items():
        if given[name] != defaults[name]:
            raise SettingError(name, f"has no effect, as {reason}. Leave it out.")


def _lines(text: str, origin: str) -> list[list[str]]:
    if not text.strip():
        raise InputError(f"{origin}: is empty. Give something to write.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{origin}: has more than the limit of {MAX_CHARACTERS:,} characters. Write it in parts.")
    return [line.split() for line in re.split(r"\r\n|[\r\n]", unicodedata.normalize("NFC", text).strip())]
