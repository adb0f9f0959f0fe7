"""The error of ten-step rollouts on four systems, after ten CPU minutes on one thread, beside FNO and a U-Net.

    python benchmarks/lorenz_pdes.py FOLDER [--models ours fno unet] [--systems turbulence ...] [--trial_minutes 10]

It needs neuraloperator and torch-harmonics. The folder keeps the data. A rival tries three learning rates for
--trial_minutes each, and the one that is best on the validation part gets the whole time.
"""

import argparse
import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.pdes import rivals
from benchmarks.pdes.data import Data
from benchmarks.pdes.systems import SYSTEMS

MINUTES = 10


def rival(name: str, data: Data, trial_minutes: float) -> tuple[torch.nn.Module, dict[str, object]]:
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
            model, notes = rival(name, data, options.trial_minutes)
            errors = {part: data.rollout_error(model, part) for part in ("val", "test")}
            errors["persistence"] = data.rollout_error(lambda states: states, "test")
            print(system, name, json.dumps(errors | data.long_run(model) | notes), flush=True)


if __name__ == "__main__":
    main()
