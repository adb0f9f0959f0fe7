"""KataGo's and timm's own training scripts, run unchanged from the user's checkouts."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.gpu_check.jobs import Case, Measured, Skipped, alone
from benchmarks.gpu_check.works import Work
from lightning_tasks.core.machine import available_cores

KATAGO_SCRIPT, TIMM_SCRIPT = "python/benchmark_fresh_model.py", "train.py"


def _lines_of(script: Path, arguments: list[str]) -> Iterator[str]:
    """Yield what a script prints as it prints it. The caller is to stop reading before the script ends."""
    # Lightning sets this on import, and it changes how a rival finds its devices.
    environment = {name: value for name, value in os.environ.items() if name != "PYTORCH_NVML_BASED_CUDA_CHECK"}
    command, printed = [sys.executable, "-u", str(script), *arguments], []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, text=True, errors="replace", env=environment) as process:
        try:
            for line in process.stdout:
                printed.append(line)
                yield line
        finally:
            process.kill()
    error = RuntimeError(f"{script.name} ended without a speed. Its last line: {''.join(printed[-1:]).strip()}")
    error.add_note(f"{shlex.join(command)}\n{''.join(printed[-30:])}")
    raise error


def _first(pattern: str, lines: Iterator[str]) -> re.Match[str]:
    return next(filter(None, (re.search(pattern, line) for line in lines)))


def katago(checkout: Path | None, work: Work, case: Case) -> Measured:
    """Run the benchmark of KataGo's training loop, which compiles and repeats one batch that is on the device.

    Its clock starts a moment before the other jobs are paused, so it is given the speed of its fastest step. It waits
    for the device in each step.
    """
    if checkout is None:
        raise Skipped("give a checkout of github.com/lightvector/KataGo at v1.17.2 as KATAGO=DIR")
    if not case.is_cuda:
        raise Skipped("it needs CUDA")
    warmup, steps = work.steps_on(case)
    flags = f"-mode trainloop -model-kind {work.settings['model.kind']} -optimizer {work.settings['model.optimizer']}"
    flags += f" -batch-size {work.batch_size_on(case)} -use-bf16 -warmup-iters {warmup} -num-iters {steps}"
    flags += f" -gpu {torch.device(case.device).index or 0}"
    data = checkout / "python/testdata/benchmark_data_1024.npz"
    with closing(_lines_of(checkout / KATAGO_SCRIPT, [*flags.split(), "-data", str(data)])) as lines:
        _first("Warmup took", lines)
        with alone(case):
            mean, least = map(float, _first(r"Per-iter: +([\d.]+) ms.* min +([\d.]+) ms", lines).groups())
    speed = 1000 * work.batch_size_on(case) / least
    return Measured(f"{speed:,.0f}/s, and in the mean {speed * least / mean:,.0f}/s; `{flags}`", {"speed": speed})


def timm(checkout: Path | None, work: Work, case: Case) -> Measured:
    """Run timm's train.py on the same JPEGs with as many workers, and without the colour jitter that ours lacks.

    Its own mean speed includes compiling, so its log lines are timed as they arrive. It waits for each step's loss.
    """
    if checkout is None:
        raise Skipped("give a checkout of github.com/huggingface/pytorch-image-models as TIMM=DIR")
    (warmup, steps), batch_size = work.steps_on(case), work.batch_size_on(case)
    flags = f"--model resnet50 --batch-size {batch_size} --channels-last --color-jitter 0 --device {case.device}"
    flags += " --amp --torchcompile" if case.is_full_size else " --img-size 32"
    flags += f" --workers {min(max(available_cores() - 1, 1), 16)} --pin-mem --log-interval {warmup}"
    data = ["--data-dir", work.write_jpegs(case), "--val-split", "", "--epochs", "1"]
    times: dict[int, float] = {}
    with closing(_lines_of(checkout / TIMM_SCRIPT, [*flags.split(), *data])) as lines:
        _first("Train: 0", lines)  # its first step has compiled
        with alone(case):
            while warmup + steps not in times:
                step = int(_first(r"Train: 0 \[ *(\d+)/", lines)[1])
                times[step] = time.perf_counter()
    speed = steps * batch_size / (times[warmup + steps] - times[warmup])
    return Measured(f"{speed:,.0f}/s; `{flags}`", {"speed": speed})
