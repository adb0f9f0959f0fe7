"""CPU seconds of training, on one thread, until ``val/p0loss`` is 2.05 on the built-in 9x9 games.

    python benchmarks/go_quality.py [--original CHECKOUT] [--lr-scale 64] [--rounds 3]

Each round has another seed. Both sides train and validate on the same games, are validated after each pass,
and are timed without validation and checkpoints. CHECKOUT is a copy of KataGo, whose b2c16 trains at that lr scale.
A side that has not got there after 16 passes stops, so look at p0loss too. Each round is printed on stderr.
"""

import contextlib
import io
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from lightning.pytorch.callbacks import EarlyStopping
from side_by_side import Metrics, compare, original, start_on_one_thread
from timed_fit import Stopwatch

import lightning_tasks as lt
from lightning_tasks.datamodules import GoDataModule

TARGET, MOST_EPOCHS = 2.05, 16


def ours(seeds: count) -> Metrics:
    stopwatch, stop = Stopwatch(0), EarlyStopping("val/p0loss", patience=MOST_EPOCHS, stopping_threshold=TARGET)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = {"trainer.default_root_dir": folder, "trainer.accelerator": "cpu", "seed_everything": next(seeds)}
        last = lt.fit("go.yaml", settings, callbacks=[stopwatch, stop]).latest
    return {
        "seconds": stopwatch.parts["step"],
        "p0loss": last["val/p0loss"],
    }


def theirs(checkout: Path, lr_scale: float) -> Metrics:
    data = GoDataModule(val_fraction=0.1)
    with tempfile.TemporaryDirectory() as folder:
        for split, loader in (("train", data.train_dataloader()), ("val", data.val_dataloader())):
            Path(folder, split).mkdir()
            np.savez(
                Path(folder, split, "rows.npz"), **loader.batches.stream.read(range(loader.batches.stream.pass_length))
            )
        flags = ("--epochs", MOST_EPOCHS, "--until", TARGET, "--", "-lr-scale", lr_scale)
        last = original("go_quality.py", checkout, f"{folder}/train", f"{folder}/val", *flags)
    return {"seconds": last["cpu_s"], "p0loss": last["p0loss"]}


if __name__ == "__main__":
    given = start_on_one_thread(__doc__, lr_scale=64.0)
    compare(partial(ours, count()), given.original and partial(theirs, given.original, given.lr_scale), given.rounds)
