"""The error of ten-step rollouts on four systems, after ten CPU minutes on one thread, beside FNO and a U-Net.

    python benchmarks/lorenz_pdes.py FOLDER [--models ours fno unet] [--systems turbulence ...] [--trial_minutes 10]

It needs neuraloperator and torch-harmonics. The folder keeps the data. A rival tries three learning rates for
--trial_minutes each, and the one that is best on the validation part gets the whole time.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))

import lightning_tasks as lt
from benchmarks.pdes import rivals
from benchmarks.pdes.data import Data, file_of, is_sphere
from benchmarks.pdes.systems import SYSTEMS

MINUTES = 10
LENGTHS = {"kuramoto_sivashinsky": 6}  # on so small a grid the preset is over in a minute and a half


def ours(data: Data) -> tuple[Callable[[Tensor], Tensor], dict[str, object]]:
    """Train the preset as it is. Its time includes reading the files, validation, the spread and the closing figure."""
    files = {
        f"data.{key}": file_of(data.folder, data.system, part) for key, part in (("path", "train"), ("val_path", "val"))
    }
    wraps = {} if is_sphere(data.system) else {"data.periodic": True}
    folder, start = data.folder / "runs" / data.system, time.process_time()
    lt.fit(
        "lorenz-general.yaml",
        files | wraps | {"length": LENGTHS.get(data.system, 1), "trainer.default_root_dir": folder},
        fresh=True,
    )
    minutes, task = (time.process_time() - start) / 60, lt.load(folder)

    def step(states: Tensor) -> Tensor:
        return (task((states * data.std + data.mean).flatten(1)).view_as(states) - data.mean) / data.std

    return step, {"minutes": minutes}


def rival(name: str, data: Data, trial_minutes: float) -> tuple[Callable[[Tensor], Tensor], dict[str, object]]:
    tried = {rate: rivals.trained(name, data, rate, 60 * trial_minutes) for rate in rivals.RATES}
    errors = {rate: data.rollout_error(model, "val") for rate, model in tried.items()}
    best = min(errors, key=errors.__getitem__)
    model = tried[best] if trial_minutes == MINUTES else rivals.trained(name, data, best, 60 * MINUTES)
    return model, {"trials": errors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=("ours", "fno", "unet"), default=("ours", "fno", "unet"))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--trial_minutes", type=float, default=MINUTES)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for system in options.systems:
        data = Data(options.folder, system)
        for name in options.models:
            model, notes = ours(data) if name == "ours" else rival(name, data, options.trial_minutes)
            errors = {part: data.rollout_error(model, part) for part in ("val", "test")}
            errors["persistence"] = data.rollout_error(lambda states: states, "test")
            print(system, name, json.dumps(errors | data.long_run(model) | notes), flush=True)


if __name__ == "__main__":
    main()
