"""CPU time of a Go training step on one thread, through a real Trainer with KataGo's lookahead and schedule.

    python benchmarks/go_step.py [--kind b2c16] [--batch-size 32] [--steps 100] [--rows ROWS.npz]

A step includes reading its batch, the forward and backward passes, clipping, the optimiser, callbacks and metrics.
"""

import argparse
import json
import statistics

import torch
from side_by_side import step_seconds

from lightning_tasks import GoTask
from lightning_tasks.callbacks import Lookahead, StagedLR
from lightning_tasks.datamodules import GoDataModule
from lightning_tasks.go.recipe import warmup_phases

WARMUP_STEPS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kind", default="b2c16")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rows", help="default: the built-in 9x9 sample")
    options = parser.parse_args()

    torch.set_num_threads(1)
    task = GoTask(options.kind)
    schedule = StagedLR(unit="sample", warmup=warmup_phases(task.network.arch))
    callbacks = [schedule, Lookahead(scale_lr=True, reset_at_epoch_end=True)]
    data = GoDataModule(options.rows, batch_size=options.batch_size)
    steps = [1000 * seconds for seconds in step_seconds(task, data, options.steps, WARMUP_STEPS, callbacks)]
    times = {"mean_cpu_ms": statistics.mean(steps), "median_cpu_ms": statistics.median(steps)}
    print(json.dumps(vars(options) | {name: round(value, 1) for name, value in times.items()}))


if __name__ == "__main__":
    main()
