"""What the benchmarks share: timing steps through a Trainer, and taking turns with an original."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from lightning_tasks.api.lightning_context import quiet_lightning
from lightning_tasks.core.machine import keeping_freed_memory

Metrics = Mapping[str, float]


class Clock(Callback):
    """The CPU time at the end of each step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.times.append(time.process_time())


def use_one_thread() -> None:
    """Here, and in the processes that are started from here."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def start_on_one_thread(description: str | None, **defaults: Any) -> argparse.Namespace:
    """Read ``--original``, ``--rounds``, and further options, each given by its default or its type."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in ({"original": Path, "rounds": 3} | defaults).items():
        how: dict[str, Any] = (
            {"type": default} if isinstance(default, type) else {"type": type(default), "default": default}
        )
        parser.add_argument(f"--{name.replace('_', '-')}", **({"action": "store_true"} if default is False else how))
    use_one_thread()
    return parser.parse_args()


def report(name: str, figures: Metrics) -> None:
    print(json.dumps({"figure": name} | {key: float(f"{value:.3g}") for key, value in figures.items()}), flush=True)


def step_seconds(task: Any, data: Any, steps: int, warmup: int, callbacks: Any = (), **settings: Any) -> list[float]:
    """Each step's CPU time after the warm-up, with reading its batch and without validation."""
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    clock, settings = Clock(), {"accelerator": "cpu", "limit_val_batches": 0} | quiet | settings
    with quiet_lightning(), keeping_freed_memory():  # as fit does
        Trainer(max_steps=warmup + steps, callbacks=[*callbacks, clock], **settings).fit(task, data)
    return [end - start for start, end in pairwise(clock.times[warmup - 1 :])]


def original(script: str, *options: object) -> Metrics:
    """What a script in originals/ measures, in a process of its own."""
    command = [sys.executable, Path(__file__).parent / "originals" / script, *options]
    # Lightning sets this on import, and it changes how an original finds its devices.
    environment = {name: value for name, value in os.environ.items() if name != "PYTORCH_NVML_BASED_CUDA_CHECK"}
    if packages := os.environ.get("ORIGINAL_PYTHONPATH"):  # for an original that needs older ones
        environment["PYTHONPATH"] = packages
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def compare(ours: Callable[[], Metrics], theirs: Callable[[], Metrics] | None, rounds: int) -> None:
    """Print a line for each of our figures. The two take turns, because a machine's speed drifts.

    A figure whose name ends in ``per_s`` is a speed, and any other a cost, so that a ratio above 1 is in our favour.
    """
    pairs = []
    for _ in range(rounds):
        pairs.append((ours(), theirs() if theirs else {}))
        print("round:", json.dumps(pairs[-1]), file=sys.stderr, flush=True)
    for name in pairs[0][0]:
        line = {"ours": statistics.median(mine[name] for mine, _ in pairs)}
        if name in pairs[0][1]:
            ratios = [
                mine[name] / other[name] if name.endswith("per_s") else other[name] / mine[name]
                for mine, other in pairs
            ]
            line["original"] = statistics.median(other[name] for _, other in pairs)
            line |= {"times_better": statistics.median(ratios), "lowest": min(ratios), "highest": max(ratios)}
        report(name, line)
