"""CPU time and peak memory of ``go shuffle`` on copies of the built-in rows, with one thread. Linux or macOS.

python benchmarks/go_shuffle.py [--copies 10]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from lightning_tasks.datamodules.samples import SAMPLES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--copies", type=int, default=10)
    copies = parser.parse_args().copies
    with tempfile.TemporaryDirectory() as scratch:
        rows, out = Path(scratch, "rows"), Path(scratch, "out")
        rows.mkdir()
        for index, path in enumerate(sorted((SAMPLES / "go").glob("*.npz")) * copies):
            (rows / f"{index}.npz").symlink_to(path)
        options = ["--min-rows=1", "--expand-window-per-row=2", "--keep-target-rows=all", "--num-processes=1"]
        command = [sys.executable, "-m", "lightning_tasks", "go", "shuffle", str(rows), f"--out-dir={out}", *options]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("The shuffle failed.")
        result = {
            "rows": sum(json.loads(path.read_text())["num_rows"] for path in out.glob("*.json")),
            "cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
            "peak_mb": round(usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)),
            "output_mb": round(sum(path.stat().st_size for path in out.glob("*.npz")) / 1e6, 1),
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
