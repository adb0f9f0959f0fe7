"""What a model knows of its writer besides the weights: the characters, and how words begin and how long they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.handwriting import tokens
from lightning_tasks.datamodules.handwriting.alphabet import ORIGINAL_ALPHABET

# What the user of an export needs in order to read its tokens.
TOKENS = {
    "radius_edges": tokens.RADIUS_EDGES.tolist(),
    "angle_edges": tokens.ANGLE_EDGES.tolist(),
    "first_token": {"pen_down": 0, "pen_up": tokens.FIRST_PEN_UP, "angle": tokens.FIRST_ANGLE},
    "special_tokens": {"pad": tokens.PAD, "end": tokens.END, "word": tokens.WORD},
    "opening_tokens": tokens.OPENING,
}
_ORIGINAL_WORDS, _TOKENS_PER_WORD = 4, 250


@dataclass(frozen=True)
class TokenSpec:
    """What a network takes. With ``full_length`` every row is padded to ``max_length``, as in the original."""

    alphabet: Sequence[str] | None = None
    max_length: int = 1500
    max_text_length: int = 50
    full_length: bool = False
    monotonic: bool = False


def checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The task's arguments, with the original's values for those that are not given."""
    alphabet = list(ORIGINAL_ALPHABET if settings["alphabet"] is None else settings["alphabet"])
    if len(set(alphabet)) != len(alphabet) or not all(isinstance(one, str) and len(one) == 1 for one in alphabet):
        raise SettingError("alphabet", "has a character twice, or an entry that is not one. Give each once.")
    if " " not in alphabet or len(alphabet) < 2:
        raise SettingError("alphabet", "needs the space, which joins an example's words, and another character.")
    heights = [None] * len(alphabet) if settings["start_heights"] is None else settings["start_heights"]
    if len(heights) != len(alphabet):
        raise SettingError(
            "start_heights", f"has {len(heights)} values. Give one for each of the alphabet's characters."
        )
    words = checks.optional_count("words_per_example", settings["words_per_example"])
    return {
        "alphabet": alphabet,
        "start_heights": [None if height is None else checks.number("start_heights", height) for height in heights],
        "words_per_example": words or min(max(settings["max_length"] // _TOKENS_PER_WORD, 1), _ORIGINAL_WORDS),
        "longest_word": checks.optional_count("longest_word", settings["longest_word"]),
    }


def merged(known: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    """The settings after training on some data. Known characters keep their ids, and new ones follow."""
    alphabet = list(dict.fromkeys([*(known["alphabet"] or []), *data["alphabet"]]))
    heights = dict(zip(alphabet, known["start_heights"] or [], strict=False)) | data["start_heights"]
    return {
        "alphabet": alphabet,
        "start_heights": [heights.get(character) for character in alphabet],
        "words_per_example": data["words_per_example"],
        "longest_word": max(known["longest_word"] or 0, data["longest_word"]),
    }
