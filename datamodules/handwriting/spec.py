"""What a network requires of its examples, and what the training data says about its writer."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_tasks.core.config import DataSpec


@dataclass(frozen=True)
class TokenRequirements:
    """The form of the examples that a network takes."""

    alphabet: Sequence[str] | None = None  # None until the network has one; the training data's is then used
    max_length: int = 1500
    max_text_length: int = 50
    full_length: bool = False  # pad every row to max_length, as the original does
    monotonic: bool = False
    takes_new_characters: bool = True  # a resumed network does not


class HandwritingSpec(DataSpec):
    """What a model knows of its writer besides the weights."""

    alphabet: list[str]
    """The characters, in the order of their ids."""
    start_heights: list[float | None]
    """For each character, the height at which a word that begins with it starts, if that is known."""
    words_per_example: int
    longest_word: int | None
    """A longer word is written in parts."""

    def extended_by(self, data: "HandwritingSpec") -> "HandwritingSpec":
        """Return what the model knows after it has also trained on that data, whose alphabet begins with this one."""
        known = dict(zip(self.alphabet, self.start_heights, strict=True))
        pairs = zip(data.alphabet, data.start_heights, strict=True)
        return data.changed(
            start_heights=[known.get(character) if height is None else height for character, height in pairs],
            longest_word=max(self.longest_word or 0, data.longest_word or 0),
        )
