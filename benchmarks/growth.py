"""How wall time and peak memory grow with ten times the data, and with ten times the epochs.

    python benchmarks/growth.py [--only go,memory]

The time runs from the start of training to its end, with validation and checkpoints.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from side_by_side import report, use_one_thread
from timed_fit import timed_fit
from vision_loader import make_photos

from lightning_tasks.datamodules.samples import SAMPLES

WORKLOADS = ("go", "memory", "vision", "lorenz", "handwriting")


def data_of(workload: str, size: int, scratch: Path) -> dict[str, Any]:
    """Settings for an epoch of about ``size`` times two seconds."""
    folder, files = scratch / f"{workload}-{size}", sorted((SAMPLES / "go").glob("*.npz"))
    if workload == "go":
        folder.mkdir(exist_ok=True)
        for index, file in enumerate(files[1:7] * size):
            (folder / f"{index}.npz").write_bytes(file.read_bytes())
        return {"data.path": folder, "data.val_path": files[0], "data.shuffle_rows": 4000}
    if workload == "vision":
        make_photos(folder, 384 * size, 96, 128)
        return {"data.path": folder, "stages": None}
    return {
        "memory": {"data.batch_size": 8 * size, "data.val_size": 16 * size, "data.generations_per_epoch": 4},
        "lorenz": {"data.members": 1000 * size, "data.rollout": 10, "stages": None},
        "handwriting": {
            "data.train_size": 320 * size,
            "data.val_size": 16 * size,
            "model.sample_pictures": 0,
            "stages": None,
        },
    }[workload]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(WORKLOADS))
    use_one_thread()
    with tempfile.TemporaryDirectory() as scratch:
        for name in parser.parse_args().only.split(","):
            small, large = (data_of(name, size, Path(scratch)) for size in (1, 10))
            cases = {"base": (small, 1), "data": (large, 1), "epochs": (small, 10)}
            runs = {
                case: timed_fit(
                    f"{name}.yaml", 0, data | {"trainer.max_epochs": epochs, "trainer.check_val_every_n_epoch": 1}
                )
                for case, (data, epochs) in cases.items()
            }
            base = runs.pop("base")
            ratios = {
                f"{case}_times_{key}": run[key] / base[key]
                for case, run in runs.items()
                for key in ("wall_s", "peak_mb")
            }
            report(name, {"wall_s": base["wall_s"], "peak_mb": base["peak_mb"]} | ratios)


if __name__ == "__main__":
    main()
