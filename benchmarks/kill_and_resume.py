"""Kill a whole preset run at random moments, and compare its end with that of an unbroken run.

    python benchmarks/kill_and_resume.py [--ranks 2] [--kills 20] [--config go.yaml] [--section.key VALUE ...]

The test suite has a short version. This one runs the real command at full length.
"""

import argparse
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.support import assert_same_run, checkpoint_of, metric_lines


def saved_step(run: Path) -> int:
    return checkpoint_of(run)["global_step"] if (run / "checkpoints/last.ckpt").exists() else 0


def kill_once(command: list[str], run: Path, delay: float) -> str:
    """Let the run save again, kill all of its processes ``delay`` seconds later, and return what it printed."""
    before = saved_step(run)
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    while saved_step(run) == before and process.poll() is None:
        time.sleep(0.2)
    time.sleep(delay)
    if process.poll() is not None:
        sys.exit(f"The run ended by itself with status {process.returncode}.")
    os.killpg(process.pid, signal.SIGKILL)
    return process.communicate()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="go.yaml")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--kills", type=int, default=20)
    options, settings = parser.parse_known_args()
    command = [sys.executable, "-m", "lightning_tasks", "fit", f"--config={options.config}", *settings]
    command += ["--checkpoint.every_n_steps=5"]
    command += [f"--trainer.devices={options.ranks}", "--trainer.strategy=ddp"] if options.ranks > 1 else []

    with tempfile.TemporaryDirectory() as folder:
        unbroken, killed = Path(folder, "unbroken"), Path(folder, "killed")
        started = time.monotonic()
        subprocess.run([*command, f"--trainer.default_root_dir={unbroken}"], check=True, stdout=subprocess.DEVNULL)
        longest_delay = 1.2 * (time.monotonic() - started) / options.kills
        command.append(f"--trainer.default_root_dir={killed}")
        resumed_at, outputs, expected = [], [], []
        for _ in range(options.kills):
            outputs.append(kill_once(command, killed, random.uniform(0, longest_delay)))
            expected.append(saved_step(killed))
        outputs.append(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)
        for output in outputs[1:]:
            resumed_at += [
                int(step.replace(",", "")) for step in re.findall(r"Resuming from .* step ([\d,]+)\.", output)
            ]
        if resumed_at != expected:
            sys.exit(f"Saved at steps {expected}, but resumed at {resumed_at}.")
        assert_same_run(killed, unbroken)
        print(f"Resumed at steps {resumed_at}.")
        print(f"At step {saved_step(killed):,} the state and all {len(metric_lines(killed))} metric lines are equal.")


if __name__ == "__main__":
    main()
