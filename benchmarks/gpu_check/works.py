"""What is timed, against what, and the made-up data that it is timed on."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.gpu_check.jobs import Case
from benchmarks.made_up_data import make_go_rows, make_language_model, make_photos
from benchmarks.short_runs.commands import shortened, workload_of

PLAIN_LOOP, KATAGO, TIMM = "the plain loop", "KataGo's loop", "timm's train.py"
MEMORY_TOKENS = 256
_FULL_BATCH_BYTES = 64e9
_READ_AHEAD_STEPS = 50  # more than 16 workers hold, so that they are still reading during the last timed step


class Work(NamedTuple):
    """A network at its recipe's size. The targets are for an H100."""

    name: str
    preset: str
    settings: dict[str, Any]
    batch_size: int
    warmup_steps: int
    timed_steps: int
    rival: str = PLAIN_LOOP
    target_ratio: float | None = None
    target_speed: float = 0
    gigabytes: tuple[float, float] = (3, 3)  # the most device memory that ours and the rival take, at the full batch

    @property
    def workload(self) -> str:
        return workload_of(self.preset)

    def title(self, runner: str) -> str:
        return f"{self.name}, {runner}"

    def steps_on(self, case: Case) -> tuple[int, int]:
        """Return the numbers of warm-up steps and of timed steps."""
        return (self.warmup_steps, self.timed_steps) if case.is_full_size and case.device != "cpu" else (1, 1)

    def batch_size_on(self, case: Case) -> int:
        """Return the recipe's batch size, halved as often as the device's memory asks for."""
        if not case.is_full_size:
            return 4
        device = torch.device(case.device)
        room = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 2e9
        return max(int(self.batch_size * min(2 ** math.floor(math.log2(room / _FULL_BATCH_BYTES)), 1)), 2)

    def prepare(self, case: Case) -> dict[str, Any]:
        """Write the data into the working folder, and return the settings that train on it without validating."""
        settings: dict[str, Any] = {"device": case.device, "trainer.devices": 1, "trainer.limit_val_batches": 0}
        settings |= {"trainer.precision": 32} if case.device == "cpu" else {}
        if not case.is_full_size:
            return shortened(self.preset) | settings | {"trainer.limit_train_batches": 9}
        settings |= self.settings | {"data.batch_size": self.batch_size_on(case)}
        if self.rival == KATAGO:
            make_go_rows(Path("rows.npz"))
            for number in range(math.ceil(self._samples_on(case) / 1000)):
                _link(Path("rows.npz"), Path(f"rows/{number}.npz"))
            settings |= {"data.path": "rows", "data.val_fraction": 0, "data.shuffle_rows": 5000}
        elif self.rival == TIMM:
            settings |= {"data.path": self.write_jpegs(case), "data.val_fraction": 0}
        elif self.workload == "memory":
            make_language_model(Path("model"))
            settings["model.language_model"] = "model"
        return settings

    def write_jpegs(self, case: Case) -> str:
        """Write a folder with ImageNet's 1,000 classes and size of file, and return its name."""
        make_photos(Path("photos"), count=32)
        photos = sorted(Path("photos").rglob("*.jpg"))
        for number in range(max(self._samples_on(case), 1000)):
            _link(photos[number % len(photos)], Path(f"images/{number % 1000}/{number}.jpg"))
        return "images"

    def _samples_on(self, case: Case) -> int:
        return (sum(self.steps_on(case)) + _READ_AHEAD_STEPS) * self.batch_size_on(case)


def _link(file: Path, name: Path) -> None:
    name.parent.mkdir(parents=True, exist_ok=True)
    os.link(file, name)


# Every run is planned at a real one's length, since that decides whether it compiles.
_B6 = {"model.kind": "b6c96-fbrng", "trainer.max_steps": 1_000_000}
_B18 = {"model.kind": "b18c384nbt-fson-mish-rvgl-bnh", "model.optimizer": "sgd"}
_TRANSFORMER = {"model.kind": "b10c384h6nbttflrs-fson-silu-rsnh", "model.optimizer": "muon"}
_RESNET = {"stages": [{"epochs": 1500, "lr": [0.001, 1.0]}]}
_EVOLUTION = {"model.cache_size": 64, "data.context_words": MEMORY_TOKENS}
SMALL = (
    Work("The Lorenz paper's U-Net", "lorenz-paper.yaml", {}, 250, 100, 600, target_ratio=3),
    Work("The handwriting paper's model", "handwriting-paper.yaml", {}, 32, 100, 400, target_ratio=3),
    Work("b6c96 at 9x9", "go.yaml", _B6, 128, 100, 600, target_ratio=3),
)
LARGE = (
    Work("ResNet-50 from JPEGs", "vision-imagenet-resnet50.yaml", _RESNET, 256, 60, 180, TIMM, 1.2, 5500, (16, 15)),
    Work("b18c384nbt", "go-b18c384nbt.yaml", _B18, 256, 10, 100, KATAGO, 1.25, 0, (28, 14)),
    Work(
        "The transformer b10c384h6nbttflrs", "go-b18c384nbt.yaml", _TRANSFORMER, 256, 10, 100, KATAGO, 1.25, 0, (40, 24)
    ),
)
EVOLUTION = Work("Evolution", "memory.yaml", _EVOLUTION, 16, 1, 2)

FASHION = Work("Fashion-MNIST", "vision-fashion-mnist.yaml", {}, 128, 0, 0)  # it is timed as a whole
FASHION_TARGET_SECONDS, FASHION_TARGET_TOP1 = 20, 0.945

DEFAULTS, FASTEST_KERNELS = "ours", "ours with the fastest kernels"
REPLAYED, GRAPHS = "ours replayed", "ours compiled and replayed"
VARIANTS = {DEFAULTS: {}, FASTEST_KERNELS: {"trainer.deterministic": False}}
VARIANTS |= {REPLAYED: {"model.compile": "replay"}, GRAPHS: {"model.compile": "graphs"}}
