"""A real ``fit`` of a preset, with its callbacks and logging, and a clock on each part of its steps.

    python benchmarks/timed_fit.py PRESET WARMUP_STEPS '{"trainer.max_steps": 50}' [--folder DIR]

The clock is CPU time, or on a GPU or with several ranks the wall's. Validation and checkpoints count only in wall_s.
"""

import argparse
import contextlib
import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

IMPORTED_AT = time.monotonic()


def peak_mb() -> float:
    """On Linux getrusage would report the parent's peak, if that was higher."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


class Stopwatch(Callback):
    """Sums each part's time over the steps after the warm-up. On a GPU it waits for the device at each reading."""

    def __init__(self, warmup: int) -> None:
        self.warmup, self.parts, self.steps, self.samples = warmup, Counter[str](), 0, 0
        self.began = self.ended = self.first_step_at = 0.0
        self._since: float | None = None

    def now(self) -> float:
        if self.trainer.strategy.root_device.type != "cpu":
            torch.accelerator.synchronize()
        elif self.trainer.world_size == 1:
            return time.process_time()
        return time.perf_counter()

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = self.now()
            try:
                return function(*args, **kwargs)
            finally:
                if self._since is not None and self.trainer.training:
                    self.parts[part] += self.now() - start

        return call

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        from lightning_tasks.callbacks.coordinator import Coordinator

        self.trainer, self.began = trainer, time.monotonic()
        strategy, batches = trainer.strategy, trainer.train_dataloader.batches
        parts = [("data", batches, "make"), ("data", strategy, "batch_to_device")]
        parts += [("forward", strategy, "training_step"), ("backward", strategy, "backward")]
        if module.automatic_optimization:  # there the step calls the two, and otherwise the first calls the step
            parts.append(("update", strategy, "optimizer_step"))
        if loop := Coordinator.find(trainer):
            parts += [("callbacks", member, name) for member in loop.members for name in ("before_batch", "after_step")]
            parts += [("callbacks_in_update", member, "before_step") for member in loop.members]
        for part, owner, name in parts:
            setattr(owner, name, self.timed(part, getattr(owner, name)))

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.first_step_at = self.first_step_at or time.monotonic()
        self.on_train_epoch_start(trainer)

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._since is None and trainer.global_step >= self.warmup:
            self._since = self.now()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        from lightning_tasks.runtime.counters import Counters

        if self._since is not None:
            self.parts["step"] += (now := self.now()) - self._since
            self.steps, self.samples = self.steps + 1, self.samples + Counters.of(trainer).step_samples
            self._since = now

    def on_validation_start(self, *_: Any) -> None:
        self._since = None

    on_train_epoch_end = on_validation_start

    def on_train_end(self, *_: Any) -> None:
        self.ended = time.monotonic()

    def figures(self) -> dict[str, float]:
        parts, step = self.parts, self.parts["step"]
        passes = parts["forward"] + parts["backward"]
        model = max(parts["update"] - parts["callbacks_in_update"], passes)
        shares = {"data": parts["data"], "forward_backward": passes, "optimizer": model - passes}
        shares["callbacks"] = parts["callbacks"] + parts["callbacks_in_update"]
        shares["framework"] = step - sum(shares.values())
        figures = {"step_ms": 1000 * step / self.steps, "samples_per_s": self.samples / step}
        figures |= {f"{name}_percent": 100 * seconds / step for name, seconds in shares.items()}
        figures |= {"start_s": self.first_step_at - IMPORTED_AT, "wall_s": self.ended - self.began}
        on_gpu = {"peak_gpu_mb": torch.cuda.max_memory_allocated() / 2**20} if torch.cuda.is_initialized() else {}
        return figures | {"peak_mb": peak_mb()} | on_gpu


def timed_fit(preset: str, warmup: int, overrides: Mapping[str, Any]) -> dict[str, float]:
    """In a process of its own, so that its start and its peak memory are its own."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            __file__,
            preset,
            str(warmup),
            json.dumps(overrides, default=str),
            "--folder",
            folder,
        ]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, kind in (("preset", str), ("warmup", int), ("overrides", json.loads)):
        parser.add_argument(name, type=kind)
    parser.add_argument("--folder", default="runs/timed")
    options = parser.parse_args()

    import lightning_tasks as lt

    stopwatch = Stopwatch(options.warmup)
    overrides = {"trainer.devices": 1, "trainer.default_root_dir": options.folder} | options.overrides
    with contextlib.redirect_stdout(io.StringIO()):
        lt.fit(options.preset, overrides, callbacks=[stopwatch])
    if stopwatch.trainer.is_global_zero:
        print(json.dumps(stopwatch.figures()))


if __name__ == "__main__":
    main()
