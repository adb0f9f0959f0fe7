"""The page that records a hand, and the words that it asks for."""

import json
import random
import string
from collections.abc import Sequence
from importlib.resources import files
from itertools import cycle
from pathlib import Path

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError
from lightning_tasks.core.files import PathLike, absolute, reporting_write_errors, write_text

_VOWELS = "aaaeeeeiiioooouuy"
_CONSONANTS = "bbccdddffgghhhjkklllmmnnnnppqrrrrsssstttttvvwwxyz"
_SYLLABLES = ("cv", "cv", "cvc", "cvc", "vc", "ccv", "cvv", "vcc")
_MARKS = ("{}.", "{},", "{}!", "{}?", "({})", '"{}"', "{}'s", "{}-", "{}:", "{};")


def made_up_words(count: int) -> list[str]:
    """Capitals, digits and marks come in turn, so that the first 150 words already hold them all."""
    generator, words = random.Random(0), []
    capitals, digits, marks = cycle(string.ascii_uppercase), cycle(string.digits), cycle(_MARKS)
    for number in range(checks.count("count", count, at_most=100_000)):
        pattern = "".join(generator.choices(_SYLLABLES, k=generator.choice((1, 1, 2, 2, 3))))
        word = "".join(generator.choice(_VOWELS if kind == "v" else _CONSONANTS) for kind in pattern)
        if number % 5 == 1:
            word = next(capitals) + word[1:]
        elif number % 15 == 3:
            word = next(digits) + "".join(generator.choices(string.digits, k=generator.randrange(4)))
        words.append(next(marks).format(word) if number % 7 == 4 else word)
    return words


def write_recording_page(words: Sequence[str], out: PathLike) -> Path:
    if (path := absolute(out)).suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise SettingError("out", f"got {path.name!r}; give a file that ends in .html.")
    # Within a script element, only "<" can end the data early.
    data = json.dumps(list(words)).replace("<", "\\u003c")
    with reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, files(__package__).joinpath("record.html").read_text("utf-8").replace('["WORDS"]', data))
    return path
