"""The demonstration's language of 113 words, in which facts hide among fillers."""

import numpy as np

FACTS_IN_A_TEXT = 4
ANIMALS = "ant bee cat dog elk fox hen owl".split()  # noqa: SIM905
COLOURS = "red blue green gold grey pink black white".split()  # noqa: SIM905
FILLERS = (  # noqa: SIM905
    "the a and of to in on at by for with from over under near past "
    "hill road tree river field stone cloud rain wind light path gate barn lake sand leaf"
).split()
START = "<start>"
VOCABULARY = [
    START,
    *FILLERS,
    *(f"{animal}={colour}" for animal in ANIMALS for colour in COLOURS),
    *(f"{animal}?" for animal in ANIMALS),
    *COLOURS,
]


def demo_text(words: int, draws: np.random.Generator) -> tuple[list[str], list[tuple[str, str]]]:
    """So many words, four of them facts such as ``fox=red``, and each fact's question and answer in random order."""
    text = [FILLERS[index] for index in draws.integers(len(FILLERS), size=words)]
    animals = [ANIMALS[index] for index in draws.permutation(len(ANIMALS))[:FACTS_IN_A_TEXT]]
    colours = [COLOURS[index] for index in draws.integers(len(COLOURS), size=FACTS_IN_A_TEXT)]
    for place, animal, colour in zip(draws.permutation(words), animals, colours, strict=False):
        text[place] = f"{animal}={colour}"
    return text, [(f"{animal}?", colour) for animal, colour in zip(animals, colours, strict=True)]
