"""What a model writes during and after training, to look at."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lightning_tasks.datamodules.handwriting.alphabet import text_of
from lightning_tasks.datamodules.handwriting.tokens import PAD, decode_words
from lightning_tasks.handwriting.plots import draw_samples
from lightning_tasks.handwriting.writer import Row, Writer

_SHOWPIECE = "the quick brown fox jumps over the lazy dog\nPack my box with 60 jugs, (quickly)!"
_OVERRUN = 1.5  # times the longest recorded example, after which an untrained model is stopped


def draw_examples(writer: Writer, examples: Mapping[str, Sequence[tuple[np.ndarray, np.ndarray]]], path: Path) -> Path:
    """Each split's tokens and text ids as they were recorded, and that text written greedily and at temperature 1."""
    labels, recorded, texts, longest = [], [], [], 0
    for split, rows in examples.items():
        for tokens, ids in rows:
            text = text_of(ids, writer.alphabet)
            is_by_word = not writer.network.shape.monotonic and len(text.split()) == len(decode_words(tokens))
            texts.append(tuple(text.split()) if is_by_word else (text,))
            recorded.append([word.points for word in writer.decoded(texts[-1], tokens)])
            labels.append(f"{split}: {text}")
            longest = max(longest, int((tokens != PAD).sum()))
    asked = [Row(parts, (number,), temperature) for temperature in (0.0, 1.0) for number, parts in enumerate(texts)]
    written = [[word.points for word in row] for row in writer.write_rows(asked, length=int(_OVERRUN * longest))]
    columns = {"recorded": recorded, "greedy": written[: len(texts)], "sampled": written[len(texts) :]}
    return draw_samples(labels, columns, path)


def showpiece(alphabet: Sequence[str]) -> str:
    """Pangrams, or for a hand in another script its characters in groups."""
    known = [character for character in _SHOWPIECE if character in alphabet or character == "\n"]
    if len(known) > 0.7 * len(_SHOWPIECE):
        return "".join(known)
    return " ".join("".join(alphabet[start : start + 4]) for start in range(1, min(len(alphabet), 81), 4))
