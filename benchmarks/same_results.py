"""Whether a change leaves the results alone: short runs of each default preset, here and in another checkout.

python benchmarks/same_results.py OTHER_CHECKOUT

On one rank and on two, the checkpoints and the logged values of fit and test must be equal bit for bit. Only
settings may be added.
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

ROOT = Path(__file__).resolve().parent.parent
SHORT = "--trainer.max_steps=12 --trainer.limit_train_batches=5 --trainer.check_val_every_n_epoch=1"
SHORT += " --trainer.limit_val_batches=2 --trainer.limit_test_batches=2 --trainer.log_every_n_steps=3"
OWN_OPTIONS = {
    "go": "--data.batch_size=32",
    "memory": "--data.batch_size=4 --data.val_size=9 --data.generations_per_epoch=5 --trainer.max_steps=6",
    "vision": "--ema.decay=0.9",
    "lorenz": "--data.batch_size=100 --ema.decay=0.9",
    "handwriting": "--data.val_size=33 --model.sample_pictures=0 --ema.decay=0.9",
}
_SETTING = re.compile("/(hyper_parameters|config)/")
# The ranks of a process each run all of the commands, so that torch is imported once.
SCRIPT = """
import json, sys
from lightning_tasks.cli.main import main
sys.exit(max(main(arguments) for arguments in json.loads(sys.argv[1])))
"""


def run_all(checkout: Path, folder: Path, ranks: int) -> None:
    devices = f"--trainer.accelerator=cpu --trainer.devices={ranks} --trainer.strategy={'ddp' if ranks > 1 else 'auto'}"
    commands = [
        f"{command} --config={name}.yaml --name={name}-{ranks} {SHORT} {devices} {options}".split()
        for name, options in OWN_OPTIONS.items()
        for command in ("fit", "test")
    ]
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", "--no-python"]
    command = [*([sys.executable, *launcher] if ranks > 1 else []), sys.executable, "-c", SCRIPT, json.dumps(commands)]
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)


def leaves(value: Any, path: str = "") -> dict[str, Any]:
    """By their paths, tensors as their bytes, and without the clocks."""
    if isinstance(value, torch.Tensor):
        return {path: (value.dtype, value.shape, value.contiguous().numpy().tobytes())}
    if not isinstance(value, dict | list | tuple):
        return {} if path.endswith(("seconds", "/checkpoint")) else {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, part in parts for key, leaf in leaves(part, f"{path}/{name}").items()}


def results_of(run: Path) -> dict[str, Any]:
    found = {name: torch.load(run / f"checkpoints/{name}.ckpt", weights_only=True) for name in ("best", "last")}
    return leaves(found | {"metrics": list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="a checkout of another commit")
    other = parser.parse_args().other.resolve()
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=other, capture_output=True, text=True, check=True).stdout
    ours, theirs = (ROOT / "build/same-results" / name for name in ("ours", commit.strip()))
    shutil.rmtree(ours, ignore_errors=True)
    for checkout, folder in ((other, theirs), (ROOT, ours)):
        if not (folder / "done").exists():  # a commit's runs are kept for the next comparison
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            for ranks in (1, 2):
                run_all(checkout, folder, ranks)
            (folder / "done").touch()
    status = 0
    for run in sorted((theirs / "runs").iterdir()):
        expected, found = results_of(run), results_of(ours / "runs" / run.name)
        found = {key: value for key, value in found.items() if key in expected or not _SETTING.search(key)}
        changed = sorted(key for key in expected | found if expected.get(key, "absent") != found.get(key, "absent"))
        print(f"{run.name}: {len(changed):,} of {len(expected):,} values differ", *changed[:5])
        status |= bool(changed)
    return status


if __name__ == "__main__":
    sys.exit(main())
