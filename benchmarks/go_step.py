"""A Go training step at batch 32 on one thread, through ``fit`` with the SGD, lookahead and averaging of train.py.

    python benchmarks/go_step.py [--rows ROWS.npz] [--kind b2c16] [--compile] [--original CHECKOUT] [--rounds 3]

A step includes reading its batch, the forward and backward passes, clipping, the optimiser, callbacks and logging.
CHECKOUT is a copy of github.com/lightvector/KataGo, of December 2024 or v1.17. With it, ROWS must be 19x19, as its
python/testdata/benchmark_data_1024.npz is. Without --rows they are the built-in 9x9 ones.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from side_by_side import Metrics, compare, original, start_on_one_thread
from timed_fit import timed_fit

BATCH, WARMUP = 32, 3


def ours(options) -> Metrics:
    settings = {"model.kind": options.kind, "model.compile": options.compile, "data.batch_size": BATCH}
    settings |= {"staged_lr.scale": 1, "brenorm": None, "adaptive_weight_decay": None, "trainer.accelerator": "cpu"}
    settings |= {"trainer.max_steps": WARMUP + options.steps, "trainer.limit_val_batches": 0}
    with tempfile.TemporaryDirectory() as folder:
        if options.rows:  # as files that each last the timed steps, so that reading one is among them
            with np.load(options.rows) as file:
                rows = {name: array[: options.steps * BATCH] for name, array in file.items()}
            for number in range(2):
                np.savez_compressed(Path(folder, f"{number}.npz"), **rows)
            settings |= {"data.path": folder, "data.val_fraction": 0, "data.shuffle_rows": options.steps * BATCH}
        figures = timed_fit("go-sgd.yaml", WARMUP, settings)
    return {key: figures[key] for key in ("step_ms", "forward_backward_percent", "data_percent")}


def theirs(options) -> Metrics:
    flags = [
        "--data",
        options.rows,
        "--model",
        options.kind,
        "--steps",
        options.steps,
        *["--compile"] * options.compile,
    ]
    figures = original("go.py", options.original, *flags)
    return {"step_ms": figures["cpu_ms_per_step"]}


if __name__ == "__main__":
    given = start_on_one_thread(__doc__, kind="b2c16", steps=32, rows=Path, compile=False)
    if given.original and given.rows is None:
        sys.exit("With --original, give 19x19 rows as --rows, or to make as GO_ROWS.")
    compare(partial(ours, given), given.original and partial(theirs, given), given.rounds)
