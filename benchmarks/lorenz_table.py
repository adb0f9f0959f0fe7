"""Time and peak memory of reading a large table of observations, in a fresh process. It needs Linux or macOS.

python benchmarks/lorenz_table.py [--rows 2000000] [--times numbers|dates|irregular-dates]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SITES = 40


def write_table(path: Path, rows: int, times: str) -> None:
    """Write hourly observations of every site, a block at a time."""
    draws = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("time,site,value,error\n")
        for start in range(0, rows, 10_000):
            hours, sites = np.divmod(np.arange(start, min(start + 10_000, rows)), SITES)
            seconds = 3600 * hours - (draws.integers(3600, size=len(hours)) if times == "irregular-dates" else 0)
            stamps = seconds if times == "numbers" else (seconds + 10**9).astype("M8[s]").astype(str)
            cells = zip(stamps.tolist(), sites.tolist(), draws.normal(size=len(hours)).tolist(), strict=True)
            file.writelines(f"{stamp},{site},{value:.5f},0.5\n" for stamp, site, value in cells)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(path: Path, times: str) -> None:
    import pandas  # noqa: F401 - the reader imports it when it is first used

    from lightning_tasks.datamodules.lorenz.clock import UNIX, Clock
    from lightning_tasks.datamodules.lorenz.grid import Grid
    from lightning_tasks.datamodules.lorenz.layout import Layout
    from lightning_tasks.datamodules.lorenz.observations import Observations
    from lightning_tasks.datamodules.lorenz.readings import read_readings

    layout = Layout(Grid([SITES]), Clock(0, 3600) if times == "numbers" else Clock(10**9, 3600, UNIX))
    imports, start = peak_megabytes(), time.process_time()
    readings = read_readings(path, layout)
    parsed = time.process_time() - start
    Observations.of(readings, layout, None)
    print(
        f"{len(readings.values):,} observations with {times} in {path.stat().st_size / 1e6:.0f} MB: "
        f"{time.process_time() - start:.1f} s of CPU time, of which {parsed:.1f} s parse the file; "
        f"{peak_megabytes():.0f} MB at the peak, of which {imports:.0f} MB are imports"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--times", choices=("numbers", "dates", "irregular-dates"), default="dates")
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        measure(options.read, options.times)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_table(path := Path(folder, "observations.csv"), options.rows, options.times)
        subprocess.run([sys.executable, __file__, f"--times={options.times}", f"--read={path}"], check=True)


if __name__ == "__main__":
    main()
