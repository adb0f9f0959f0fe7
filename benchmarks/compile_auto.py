"""The wall time of a preset's whole run under `compile: auto`, with an empty and a filled cache, against an eager one.

    python benchmarks/compile_auto.py [--preset lorenz-local.yaml] [--rounds 3] [--options='--data.path FILE']
        [--original PYTHON]

Each run is a process of its own, timed from start to exit. `--original` names the Python of another version of ours,
which then runs the preset too.
"""

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

from side_by_side import report, start_on_one_thread


def seconds_of(python: object, options: list[str], cache: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command, started = [str(python), "-m", "lightning_tasks", "fit", *options], time.monotonic()
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - started


def main() -> None:
    given = start_on_one_thread(__doc__, preset="lorenz-local.yaml", options="")
    options, seconds = ["--config", given.preset, *shlex.split(given.options)], defaultdict(list)
    for _ in range(given.rounds):
        with tempfile.TemporaryDirectory() as cache:
            if given.original:
                seconds["other_version"].append(seconds_of(given.original, options, cache))
            seconds["eager"].append(seconds_of(sys.executable, [*options, "--compile", "false"], cache))
            for name in ("empty_cache", "filled_cache"):
                seconds[name].append(seconds_of(sys.executable, options, cache))
    report(given.preset, {f"{name}_s": statistics.median(own) for name, own in seconds.items()})


if __name__ == "__main__":
    main()
