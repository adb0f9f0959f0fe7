"""Small banks and short runs."""

import json
from pathlib import Path

import numpy as np

from lightning_tasks.datamodules.handwriting.font import set_word
from tests.support import as_options

WORDS = [first + second for first in "aceno" for second in ("a", "ce", "n", "oo", "ena", "c")]

# The default preset, augmented and with a stage edge after four steps.
QUICK_HANDWRITING = {
    "model.num_layers": 1,
    "model.width": 16,
    "model.num_heads": 2,
    "model.max_length": 100,
    "model.sample_pictures": 0,
    "data.batch_size": 2,
    "data.train_size": 16,
    "data.val_size": 5,
    "data.val_batch_size": 2,
    "data.augment": "true",
    "stages": "[{epochs: 1, lr: 0.01}, {epochs: 2, lr: [0.01, 0], data: {num_words: 2}}]",
}


def item(text):
    return {"text": text, "points": set_word(text).round(4).tolist()}


def write_bank(path="bank.json", words=WORDS):
    Path(path).write_text(json.dumps([item(text) for text in words]), encoding="utf-8")
    return Path(path)


def quick_handwriting(*more):
    """The arguments of a short run on a small bank, after the command's name."""
    bank = f"--data.path={write_bank()}"
    return ["--config=handwriting.yaml", *as_options(QUICK_HANDWRITING), bank, *map(str, more)]


def stroke(count, generator=None):
    """A word of one stroke."""
    steps = np.full((count, 2), 0.01) if generator is None else generator.normal(0, 0.03, (count, 2))
    points = np.column_stack([steps.cumsum(axis=0), np.ones(count)])
    return np.vstack([points, points[-1] * [1, 1, 0]])
