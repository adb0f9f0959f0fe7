"""How many of the font's held-out words a run of handwriting.yaml writes rightly.

    python benchmarks/handwriting_words.py runs/handwriting

A word is right if every point that is written freely equals the font's, after both have gone through the tokens.
"""

import argparse
import json

import numpy as np

import lightning_tasks as lt
from lightning_tasks.datamodules.handwriting.font import font_bank, set_letters, set_word
from lightning_tasks.datamodules.handwriting.letters import decode_letters, encode_letters, joined
from lightning_tasks.datamodules.handwriting.tokens import decode_words, encode_words
from lightning_tasks.handwriting.writer import Word


def is_right(word: Word, monotonic: bool) -> bool:
    if monotonic:
        expected = decode_letters(encode_letters(joined(set_letters(word.text))))
    else:
        expected = decode_words(encode_words([set_word(word.text)])[0])[0]
    return expected.shape == word.points.shape and np.allclose(expected - expected[0], word.points - word.points[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    task, texts = lt.load(parser.parse_args().run), sorted(set(font_bank().split(0.05)[1].texts))
    for greedy in (True, False):
        words = task.write(" ".join(texts), greedy=greedy).words
        for letters_only in (True, False):
            verdicts = [
                is_right(word, task.network.config.monotonic) for word in words if word.text.isalpha() == letters_only
            ]
            counts = {"right": sum(verdicts), "words": len(verdicts)}
            print(json.dumps({"greedy": greedy, "letters_only": letters_only} | counts))


if __name__ == "__main__":
    main()
