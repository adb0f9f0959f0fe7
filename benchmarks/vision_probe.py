"""vision-probe.yaml beside vision-finetune.yaml on 20 photographs of each class, and how well it finds swapped labels.

    python benchmarks/vision_probe.py --data FOLDER

FOLDER has train/ and test/ with class folders. The pictures and the swaps are drawn with a fixed seed.
"""

import csv
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from side_by_side import report, start_on_one_thread

import lightning_tasks as lt

PER_CLASS, SWAPPED = 20, 0.05


def main() -> None:
    data, draws = start_on_one_thread(__doc__, data=Path).data.resolve(), np.random.default_rng(0)
    classes = sorted(folder.name for folder in (data / "train").iterdir())
    chosen = [
        file for name in classes for file in draws.permutation(sorted((data / "train" / name).iterdir()))[:PER_CLASS]
    ]
    swapped = {chosen[n].name for n in draws.permutation(len(chosen))[: round(SWAPPED * len(chosen))]}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for file in chosen:
            other = draws.choice([name for name in classes if name != file.parent.name])
            for folder in (
                root / "right" / file.parent.name,
                root / "swapped" / (other if file.name in swapped else file.parent.name),
            ):
                folder.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, folder)

        def fit(preset: str, folder: str) -> Path:
            return lt.fit(
                preset, {"data.path": str(root / folder), "trainer.default_root_dir": str(root / f"{preset}-{folder}")}
            ).path

        for preset in ("vision-probe.yaml", "vision-finetune.yaml"):
            start = time.process_time()
            run, seconds = fit(preset, "right"), time.process_time() - start
            report(
                preset, {"cpu_s": seconds, "top1": lt.test(run, {"data.test_path": str(data / "test")})["test/top1"]}
            )
        with (fit("vision-probe.yaml", "swapped") / "all-doubtful-labels.csv").open() as table:
            names = [Path(row["path"]).name for row in csv.DictReader(table)]
        report(
            "swapped labels",
            {"swapped": len(swapped), "in_the_first_tenth": len(swapped & {*names[: len(names) // 10]})},
        )


if __name__ == "__main__":
    main()
