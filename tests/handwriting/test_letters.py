"""Cutting recordings into letters, and the examples that are made of them."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.short_runs.inputs import WORDS, write_bank
from lightning_tasks.datamodules import HandwritingDataModule
from lightning_tasks.datamodules.handwriting import letters, tokens
from lightning_tasks.datamodules.handwriting.alphabet import text_of
from lightning_tasks.datamodules.handwriting.bank import Bank
from lightning_tasks.datamodules.handwriting.font import set_letters, set_word
from lightning_tasks.datamodules.handwriting.lettering import lettered
from lightning_tasks.datamodules.handwriting.spec import TokenRequirements
from lightning_tasks.datamodules.handwriting.strokes import arc_lengths, smoothed, strokes_of, undelayed, word_of
from tests.handwriting.support import stroke

TEXTS = st.text("abitxW7.(", min_size=1, max_size=6)


def ink(rows):
    return rows[rows[:, 2] > 0, :2]


def distance(points, others):
    """From the point that is furthest from all the others."""
    return np.linalg.norm(points[:, None] - others, axis=2).min(axis=1).max()


def inked_length(letter):
    return sum(arc_lengths(stroke)[-1] for stroke in strokes_of(letter.rows))


@given(TEXTS)
def test_the_fonts_letters_are_its_word_also_after_the_tokens(text):
    rows, word = letters.joined(set_letters(text)), set_word(text)
    np.testing.assert_allclose(ink(rows) - [rows[0, 0], 0], ink(word), atol=1e-9)
    encoded = letters.encode_letters(rows)
    assert (encoded == tokens.WORD).sum() == 2 * len(text) - 2
    decoded = letters.decode_letters(np.append(encoded, tokens.END))
    np.testing.assert_allclose(decoded - [decoded[0, 0], 0, 0], word, atol=0.035)  # the bins' errors add up


def test_alignment_finds_the_letters_of_the_font_from_the_texts_alone():
    generator = np.random.default_rng(0)
    texts = ["".join(generator.choice(list("abghilmo7"), generator.integers(2, 7))) for _ in range(120)]
    training, other = (Bank(part, list(map(set_word, part)), "") for part in (texts[:100], texts[100:]))
    found = lettered(training, other)
    errors = [
        abs(inked_length(own) - inked_length(true))
        for word, text in zip(found[1].letters, other.texts, strict=True)
        for own, true in zip(word, set_letters(text), strict=True)
    ]
    assert np.quantile(errors, 0.9) < 0.1  # an m is 0.9 long, an i 0.3, and a join may go to either of its letters
    assert all(map(np.array_equal, found[0].words, lettered(training)[0].words))


def test_a_line_is_cut_into_its_words():
    generator, lines, texts = np.random.default_rng(0), [], []
    for _ in range(30):
        words = ["".join(generator.choice(list("ablmo"), generator.integers(1, 5))) for _ in range(3)]
        lefts = np.cumsum([0, *(np.ptp(set_word(word)[:, 0]) + 0.3 for word in words)])
        lines.append(np.vstack([set_word(word) + np.array([x, 0, 0]) for word, x in zip(words, lefts, strict=False)]))
        texts.append(" ".join(words))
    (bank,) = lettered(Bank(texts, lines, ""))
    assert bank.texts == " ".join(texts).split()
    widths = [[np.ptp(word[:, 0]) for word in words] for words in (bank.words, map(set_word, bank.texts))]
    np.testing.assert_allclose(*widths, atol=0.02)


@pytest.mark.parametrize("direction", [1, -1])
def test_a_dot_that_was_added_later_moves_to_its_letter(direction):
    line = np.column_stack([np.linspace(0, direction, 11), np.zeros(11)])
    dot, next_letter = np.array([[0.3 * direction, -0.2]]), np.array([[1.1 * direction, 0], [1.2 * direction, 0]])
    found = strokes_of(undelayed(word_of([line, next_letter, dot])))
    assert [stroke.tolist() for stroke in found] == [one.tolist() for one in (line[:4], dot, line[3:], next_letter)]


@given(TEXTS, st.floats(0.03, 0.2), st.integers(0, 99))
def test_resampling_keeps_the_shape_the_strokes_and_its_bound(text, spacing, seed):
    word = smoothed(set_word(text))
    cut = letters.cut(text, word, np.arange(len(text)) * len(word) // len(text))
    whole, rows = letters.joined(cut), letters.resampled(cut, spacing, np.random.default_rng(seed))
    assert len(rows) <= sum(letter.most_points(spacing) for letter in cut) and set(rows[:, 3]) == set(range(len(text)))
    assert len(strokes_of(rows)) == len(strokes_of(word))
    assert distance(ink(whole), ink(smoothed(rows[:, :3]))) < 0.01 + spacing / 2


@given(st.lists(st.tuples(st.text("ab ", min_size=1, max_size=9), st.integers(1, 30)), min_size=1, max_size=3))
def test_any_scribble_is_cut_into_as_many_letters_as_its_text(recordings):
    texts = [" ".join(f"a{text}".split()) for text, _ in recordings]
    (bank,) = lettered(Bank(texts, [stroke(count, np.random.default_rng(0)) for _, count in recordings], ""))
    assert len(bank) >= len(texts) and all(len(letter.rows) for word in bank.letters for letter in word)


def test_only_pairs_that_were_never_recorded_are_spliced_and_their_ends_meet():
    def cut(text):
        own = set_letters(text)
        rows = letters.joined(own)
        return letters.cut(text, rows[:, :3], np.flatnonzero(np.diff(rows[:, 3], prepend=-1)))

    generator = np.random.default_rng(0)
    texts = ["blunhm", "nulb", "123657", "7631"] * 15
    splicer = letters.Splicer(words := list(map(cut, texts)))
    made = [splicer(word[0], generator) for word in words]
    spelt = {"".join(letter.character for letter in word) for word in made}
    assert len(spelt - set(texts)) > 5 and all(text.isalpha() or text.isdigit() for text in spelt)
    recorded = {pair: pair[0].character + pair[1].character for word in words for pair in pairwise(word)}
    spliced = {a.character + b.character for word in made for a, b in pairwise(word) if (a, b) not in recorded}
    assert spliced.isdisjoint(recorded.values())


def served(path, max_length=1500, **settings):
    data = HandwritingDataModule(path, **{"batch_size": 4, "train_size": 128, "seed": 0} | settings)
    data.data_spec("fit", TokenRequirements(None, max_length, 9, monotonic=True))
    return data


@pytest.mark.parametrize("splice", [0, 1])
def test_examples_fit_and_have_a_piece_for_each_character(splice):
    data, words = served(write_bank(), 120, num_words=3, splice=splice), set()
    alphabet = data.data_spec("fit", TokenRequirements(None, 120, 9, monotonic=True)).alphabet
    for rows, texts, _ in data.train_dataloader():
        for row, ids in zip(rows.numpy(), texts.tolist(), strict=True):
            text = text_of(ids, alphabet)
            assert (row == tokens.WORD).sum() == 2 * len(text) - 2 and tokens.END in row and len(row) <= 120
            words |= set(text.split())
    assert bool(words - set(WORDS)) == bool(splice)


def test_a_huge_recording_is_left_out_quickly():
    items = [*json.loads(write_bank().read_text()), {"text": "an", "points": [[0, 0, 1], [1e8, 0, 1]]}]
    Path("huge.json").write_text(json.dumps([*items, items[0] | {"text": "a" * 100_000}]))
    assert "2 more are too long" in served("huge.json").check_input("fit")
