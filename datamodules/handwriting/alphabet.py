"""The characters that a model knows, and text as their ids."""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from lightning_tasks.core.errors import InputError

# That of the original's checkpoints, which do not store it.
ORIGINAL_ALPHABET = " enaitoshrdx.vpukbgfcymzw1lqj804I92637OTAS5N)EHR\"'(BCQLMWYU,ZF!DXV?KPGJ"
_MOST_LISTED = 40
# What word processors make of the marks on a keyboard.
_PLAIN_MARKS = {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u201e": '"', "\u2026": "..."}
_PLAIN_MARKS |= dict.fromkeys("\u2010\u2011\u2013\u2014", "-")


def tidied(text: str) -> str:
    """Return a text with single spaces, and with each accented letter as one character however it was typed."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def with_known_marks(text: str, alphabet: Sequence[str]) -> str:
    """Replace the typographic quotes, dashes and dots that the alphabet lacks by plain ones."""
    usable = {mark: plain for mark, plain in _PLAIN_MARKS.items() if mark not in alphabet and plain[0] in alphabet}
    return text.translate(str.maketrans(usable))


def unknown_characters(texts: Iterable[str], alphabet: Iterable[str]) -> list[str]:
    return sorted(set().union(*map(set, texts)) - set(alphabet))


def listed(characters: Sequence[str]) -> str:
    """List characters for a message, with the invisible ones by their code point."""
    names = [c if c.isprintable() else f"U+{ord(c):04X}" for c in characters[:_MOST_LISTED]]
    return " ".join(names) + (f" and {len(characters) - len(names)} more" if len(characters) > len(names) else "")


def refuse_unknown(texts: Iterable[str], alphabet: Iterable[str], origin: str) -> None:
    if unknown := unknown_characters(texts, alphabet):
        raise InputError(
            f"{origin}: has characters that the model never saw ({listed(unknown)}). "
            "Leave them out, or fine-tune on words that have them, with --model.init_from."
        )


def text_ids(texts: Sequence[str], alphabet: Sequence[str], length: int) -> np.ndarray:
    """Return (N, length) ids: one more than each character's place in the alphabet, and then zeros."""
    ids = {character: place + 1 for place, character in enumerate(alphabet)}
    rows = np.zeros((len(texts), length), np.int64)
    for row, text in zip(rows, texts, strict=True):
        row[: len(text)] = [ids[character] for character in text]
    return rows


def text_of(ids: Iterable[int], alphabet: Sequence[str]) -> str:
    return "".join(alphabet[number - 1] for number in ids if number)
