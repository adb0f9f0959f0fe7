"""Plain text, the user's or the built-in, and passages of any length from it."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import read_text
from lightning_tasks.datamodules.samples import SAMPLES
from lightning_tasks.storage.stores import Folder

SUFFIXES = (".txt", ".md")
MAX_BYTES = 200_000_000
_FEWEST_WORDS = 100
# The limit makes words of a script without spaces too.
_WORD = re.compile(r"\S{1,20}\s*")
SENTENCE_END = re.compile(
    r"""(?<!Mr)(?<!Mrs)(?<!Dr)(?<!St)[.!?]["'\u2019\u201d)]?\s+|[\u3002\uff01\uff1f]\s*|\n\n\s*"""
)


@dataclass(frozen=True)
class Prose:
    text: str

    @classmethod
    def built_in(cls, split: str) -> Self:
        """Return a split's built-in text. Each split has its own authors."""
        path = SAMPLES / "memory" / f"{split}.txt"
        return cls.read(path, [path])

    @classmethod
    def read(cls, path: Path, files: list[Path], start: float = 0, end: float = 1) -> Self:
        """Join the files of ``path``, and return the part between the fractions ``start`` and ``end``."""
        if sum(file.stat().st_size for file in files) > MAX_BYTES:
            raise InputError(f"{path}: has more than {MAX_BYTES // 10**6} MB of text. A few hundred KB are enough.")
        text = "\n\n".join(map(text_of, files))
        part = text[round(start * len(text)) : round(end * len(text))]
        if len(list(islice(_WORD.finditer(part), _FEWEST_WORDS))) < _FEWEST_WORDS:
            raise InputError(
                f"{path}: is too short, as training and validation each need {_FEWEST_WORDS} words. Give more text."
            )
        return cls(part.strip() + "\n\n")

    def passage(self, words: int, draws: np.random.Generator) -> list[str]:
        """Return ``words`` words from the start of a random sentence, each with its space, wrapping round the end."""
        start, found = int(draws.integers(len(self.text))), list[str]()
        if end := SENTENCE_END.search(self.text, start, start + 1000):
            start = end.end()
        while len(found) < words:
            found += (word[0] for word in islice(_WORD.finditer(self.text, start), words - len(found)))
            start = 0
        return found


def text_files(path: Path) -> list[Path]:
    """Return the file, or a folder's files, if they are plain text. A folder with .jsonl files holds tasks instead."""
    files = Folder(path).paths((*SUFFIXES, ".jsonl")) if path.is_dir() else [path]
    if any(file.suffix.lower() == ".jsonl" for file in files):
        return []
    return [file for file in files if file.suffix.lower() in SUFFIXES and file.is_file()]


def text_of(file: Path) -> str:
    return "\n".join(read_text(file, MAX_BYTES).strip().splitlines())
