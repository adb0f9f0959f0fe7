"""Kill runs at random moments, and compare their ends with those of unbroken runs.

    python benchmarks/kill_and_resume.py [CONFIG ...] [--ranks 2] [--kills 20] [--section.key=VALUE ...]

Without a config it takes the five default presets. The test suite has a short version; this one runs at full length, on
the CPU. Each start is a new process, forked from one that has imported torch, and draws no figures.
"""

import argparse
import random
import re
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from benchmarks.short_runs.inputs import WORKLOADS
from benchmarks.short_runs.results import assert_same_run, checkpoint_of, metric_lines
from tests.processes import Job, start_command

_SAVES = 300  # in a run, so that some kills fall into one


def saved_step(run: Path) -> int:
    return checkpoint_of(run)["global_step"] if (run / "checkpoints/last.ckpt").exists() else 0


def to_its_end(job: Job) -> str:
    for process in job.processes:
        process.join()
    return job.finish()


def killed_after(job: Job, run: Path, step: int, delay: float) -> str:
    """Let it save past ``step``, kill it ``delay`` seconds later, and return what it printed."""
    job.wait_until(lambda: saved_step(run) > step, every=0.2)
    time.sleep(delay)
    if not job.is_running:
        sys.exit(f"The run ended before its kills were done. Give fewer --kills.\n{job.output}")
    job.kill()
    return job.output


def check(config: str, settings: list[str], ranks: int, kills: int, folder: Path) -> str:
    def start(run: Path, *more: str) -> Job:
        with chdir(folder):  # for its log
            return start_command(*fit, f"--trainer.default_root_dir={run}", *more, ranks=ranks)

    fit = ["fit", f"--config={Path(config).resolve() if Path(config).exists() else config}", *settings]
    unbroken, killed = folder / "unbroken", folder / "killed"
    job, started = start(unbroken), time.monotonic()
    to_its_end(job)
    seconds, steps = time.monotonic() - started, saved_step(unbroken)
    often = f"--checkpoint.every_n_steps={max(steps // _SAVES, 1)}"

    saved, outputs = [0], []
    for left in range(kills, 0, -1):
        # The kills share what is left of the run, with two shares to spare.
        delay = random.uniform(0, 1.5 * seconds * (1 - saved[-1] / steps) / (left + 2))
        outputs.append(killed_after(start(killed, often), killed, saved[-1], delay))
        saved.append(saved_step(killed))
    outputs.append(to_its_end(start(killed, often)))
    resumed = [int(step.replace(",", "")) for step in re.findall(r"Resuming from .* step ([\d,]+)\.", "".join(outputs))]
    assert resumed == saved[1:], f"saved at steps {saved[1:]}, but resumed at {resumed}"
    assert_same_run(killed, unbroken)
    lines = len(metric_lines(killed))
    return f"resumed at steps {resumed}. At step {steps:,} the state and all {lines} metric lines are equal."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", default=[f"{workload}.yaml" for workload in WORKLOADS])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--kills", type=int, default=20)
    options, settings = parser.parse_known_args()
    for config in options.configs:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{config}: {check(config, settings, options.ranks, options.kills, Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
