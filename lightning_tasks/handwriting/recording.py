"""The web page that records a person's handwriting, and the words that it asks for."""

import json
import random
import string
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError
from lightning_tasks.core.files import PathLike, absolute, reporting_write_errors, write_text
from lightning_tasks.storage.results import writing_result

_VOWELS = set("aeiouy")
# For each letter from a to z, those that often follow it in English.
_FOLLOWING = """
bcdgiklmnprstuvwxyz aeiloruy acehiklortu adeiosuy acdefilmnpqrstvwxy aefiortu aehioru aeiotu acdefgklmnorstvxz aeou eins
adeilosuy abeimopuy acdegijknostuy bcdfjklmnoprstuvwx aeilopru u adeikmnorstuy acehiopqstu aehiorstuwy abceglmnprstz
aeio aehinor aeipt eios aeioz
"""
_FOLLOWERS = dict(zip(string.ascii_lowercase, _FOLLOWING.split(), strict=True))
_MARKS = ("{}.", "{},", "{}!", "{}?", "({})", '"{}"', "{}'s", "{}-", "{}:", "{};")


def made_up_words(count: int) -> list[str]:
    """Make up words to record. The first 150 hold every character twice, and the common pairs of letters."""
    generator, used, words = random.Random(0), Counter[str](), []
    capitals, digits, marks = cycle(string.ascii_uppercase), cycle("0481592637"), cycle(_MARKS)
    for number in range(checks.count("count", count, at_most=100_000)):
        if number % 15 == 2:
            word = "".join(islice(digits, generator.randint(2, 4)))
        else:
            word = next(capitals) if number % 5 in (1, 3) else generator.choice(string.ascii_lowercase)
            for _ in range(generator.randint(2, 6)):
                word += _follower(word.lower(), used, generator)
                used[word[-2:]] += 1
        words.append(next(marks).format(word) if number % 7 == 4 else word)
    return words


def _follower(word: str, used: Counter[str], generator: random.Random) -> str:
    """Choose the least used next letter, avoiding a third vowel or consonant in a row where possible."""

    def rank(letter: str) -> tuple[bool, float]:
        is_third = len({one in _VOWELS for one in word[-2:] + letter}) == 1 and len(word) > 1
        return is_third, used[word[-1] + letter] + generator.random()

    return min(_FOLLOWERS[word[-1]], key=rank)


def write_recording_page(words: Sequence[str], out: PathLike) -> Path:
    if (path := absolute(out)).suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise SettingError("out", f"got {path.name!r}; give a file that ends in .html.")
    # Within a script element, only "<" can end the data early.
    data = json.dumps(list(words)).replace("<", "\\u003c")
    with writing_result(path) as staged, reporting_write_errors(path):
        write_text(staged, files(__package__).joinpath("record.html").read_text("utf-8").replace('["WORDS"]', data))
    return path
