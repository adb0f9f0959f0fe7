"""The five callbacks' share of a step of ResNet-18, which has 11 million parameters, on one thread or a GPU.

    python benchmarks/callbacks_cost.py [--image-size 64] [--batch-size 32] [--steps 24]

Its batch norms are turned into renorm layers, and the average takes a snapshot at each of lookahead's synchronisations.
"""

import torch
from lightning.pytorch import Trainer
from side_by_side import report, start_on_one_thread
from timed_fit import Stopwatch

from lightning_tasks import ResumableLoader, VisionTask, callbacks
from lightning_tasks.api.lightning_context import quiet_lightning


def main() -> None:
    options = start_on_one_thread(__doc__, image_size=64, batch_size=32, steps=24)
    task, stopwatch, size = (
        VisionTask("resnet18", num_classes=1000, lr=0.01, momentum=0.9),
        Stopwatch(6),
        options.image_size,
    )
    callbacks.convert_batch_norm(task.network)
    five = [
        callbacks.StagedLR(),
        callbacks.AdaptiveWeightDecay(),
        callbacks.BatchRenormSchedule(),
        callbacks.Lookahead(),
    ]
    five.append(callbacks.SWASnapshots(period_samples=1))
    items = [(torch.randn(3, size, size), 0)] * (options.batch_size * (6 + options.steps))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with quiet_lightning():
        trainer = Trainer(max_epochs=1, devices=1, callbacks=[*five, stopwatch], limit_val_batches=0, **quiet)
        trainer.fit(task, ResumableLoader.from_dataset(items, options.batch_size))
    figures = stopwatch.figures()
    share, step = figures["callbacks_percent"], figures["step_ms"]
    report("five callbacks", {"step_ms": step, "callbacks_ms": step * share / 100, "callbacks_percent": share})


if __name__ == "__main__":
    main()
