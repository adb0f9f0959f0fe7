"""Check that a change leaves the results alone, by short runs of each task here and in another checkout.

python benchmarks/same_results.py OTHER_CHECKOUT [--tasks go vision] [--ranks 1]

On one rank and on two, the checkpoints and the logged values of fit and test must be equal bit for bit, once the other
checkout's checkpoints have been upgraded to today's format. Differences in how the settings are stored are listed too,
but are no failure.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from lightning_tasks.storage.migrations import upgrade

ROOT = Path(__file__).resolve().parent.parent
SHORT = "--trainer.max_steps=12 --trainer.limit_train_batches=5 --trainer.check_val_every_n_epoch=1"
SHORT += " --trainer.limit_val_batches=2 --trainer.limit_test_batches=2 --trainer.log_every_n_steps=3"
PRESETS = {
    "go": "--data.batch_size=32",
    "memory": "--data.batch_size=4 --data.val_size=9 --data.generations_per_epoch=5 --trainer.max_steps=6",
    "memory-distill": "--model.language_model=demo --model.distill_steps=2 --model.population=3 --data.generated=demo"
    " --data.context_words=70 --data.batch_size=4 --data.val_size=4 --data.generations_per_epoch=2"
    " --trainer.max_steps=4",
    "lorenz-observed": "--data.members=4 --data.val_members=2 --data.snapshots=30 --data.spinup=200"
    " --data.batch_size=16",
    "vision": "--ema.decay=0.9",
    "lorenz": "--data.batch_size=100 --ema.decay=0.9",
    "handwriting": "--data.val_size=33 --model.sample_pictures=0 --ema.decay=0.9",
}
_SETTING = re.compile("/(hyper_parameters/|config/|hparams_name)")
# The ranks of a process each run all of the commands, so that torch is imported once.
SCRIPT = """
import json, sys
from lightning_tasks.cli.main import main
sys.exit(max(main(arguments) for arguments in json.loads(sys.argv[1])))
"""


def run_all(checkout: Path, folder: Path, names: list[str], ranks: int) -> None:
    devices = f"--trainer.accelerator=cpu --trainer.devices={ranks} --trainer.strategy={'ddp' if ranks > 1 else 'auto'}"
    commands = [
        f"{command} --config={name}.yaml --name={name}-{ranks} {SHORT} {devices} {PRESETS[name]}".split()
        for name in names
        for command in ("fit", "validate" if name == "go" else "test")  # the built-in games have no test split
    ]
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", "--no-python"]
    command = [*([sys.executable, *launcher] if ranks > 1 else []), sys.executable, "-c", SCRIPT, json.dumps(commands)]
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    if subprocess.run(command, cwd=folder, env=environment, check=False, stdout=subprocess.DEVNULL).returncode:
        sys.exit(f"A command of {checkout} has failed.")


def leaves(value: Any, path: str = "") -> dict[str, Any]:
    """Return the values by their paths, with tensors as their bytes, and without the clocks."""
    if isinstance(value, torch.Tensor):
        return {path: (value.dtype, value.shape, value.contiguous().numpy().tobytes())}
    if not isinstance(value, dict | list | tuple):
        return {} if path.endswith(("seconds", "/checkpoint")) else {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, part in parts for key, leaf in leaves(part, f"{path}/{name}").items()}


def results_of(run: Path) -> dict[str, Any]:
    found = {name: torch.load(run / f"checkpoints/{name}.ckpt", weights_only=True) for name in ("best", "last")}
    for checkpoint in found.values():
        upgrade(checkpoint)
    return leaves(found | {"metrics": list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="a checkout of another commit")
    parser.add_argument("--tasks", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    given = parser.parse_args()
    other = given.other.resolve()
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=other, capture_output=True, text=True, check=True).stdout
    # The other commit's runs are kept for the next comparison.
    ours, theirs = ROOT / "build/same-results/ours", other / "build/same-results" / commit.strip()
    shutil.rmtree(ours, ignore_errors=True)
    status = 0
    for ranks in given.ranks:
        for checkout, folder in ((other, theirs), (ROOT, ours)):
            folder.mkdir(parents=True, exist_ok=True)
            if due := [name for name in given.tasks if not (folder / f"{name}-{ranks}.done").exists()]:
                for name in due:
                    shutil.rmtree(folder / f"runs/{name}-{ranks}", ignore_errors=True)
                run_all(checkout, folder, due, ranks)
                for name in due:
                    (folder / f"{name}-{ranks}.done").touch()
        for run in (f"{name}-{ranks}" for name in given.tasks):
            expected, found = results_of(theirs / "runs" / run), results_of(ours / "runs" / run)
            changed = sorted(key for key in expected | found if expected.get(key, "absent") != found.get(key, "absent"))
            results = [key for key in changed if not _SETTING.search(key)]
            print(f"{run}: {len(results):,} of {len(expected):,} values differ", *results[:5])
            if settings := [key for key in changed if _SETTING.search(key)]:
                print(f"  {len(settings):,} settings are stored differently:", *settings[:5])
            status |= bool(results)
    return status


if __name__ == "__main__":
    sys.exit(main())
