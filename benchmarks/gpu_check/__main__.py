"""The options, the order of the rows, and running those that are left."""

import time

STARTED = time.monotonic()  # the imports count too

# ruff: noqa: E402
import argparse
import math
import os
import platform
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import gpu_check
from benchmarks.gpu_check import checks, rivals, serving, speed, works
from benchmarks.gpu_check.jobs import FAILED, PROCESSES, TO_DO, Case, Job, Row, run_jobs
from benchmarks.gpu_check.ledger import Ledger
from benchmarks.gpu_check.report import Rows, count_outcomes, report_of
from benchmarks.gpu_check.works import DEFAULTS, EVOLUTION, FASHION, LARGE, PLAIN_LOOP, SMALL, Work
from benchmarks.short_runs.inputs import WORKLOADS
from lightning_tasks.core.checks import usable_device
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.machine import available_cores

_CLOSING_SECONDS = 10
_REOPENS = "Its checkpoint on a CPU"
# cuBLAS repeats itself only if it hears of this before its first call.
_ENVIRONMENT = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


def _folder_with(name: str) -> Callable[[str], Path]:
    def checked(text: str) -> Path:
        if not (folder := Path(text).expanduser().resolve()).joinpath(name).exists():
            raise argparse.ArgumentTypeError(f"{folder / name} does not exist.")
        return folder

    return checked


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=gpu_check.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--device", default="auto", help="cuda, cuda:N, mps or cpu; auto is the GPU that there is")
    add("--report", type=Path, default="gpu-check.md", help="the finished rows are kept beside it, as .jsonl")
    add("--katago", type=_folder_with(rivals.KATAGO_SCRIPT), help="a checkout of KataGo v1.17.2")
    add("--timm", type=_folder_with(rivals.TIMM_SCRIPT), help="a checkout of pytorch-image-models")
    add("--fashion-mnist", type=_folder_with(""), default=Path("/usr/share/datasets/fashion-mnist"))
    add("--only", type=lambda text: text.lower().split(","), default=[""], help="words of workloads or of rows")
    add("--minutes", type=float, default=8, help="it ends by then")
    add("--fastest-kernels", action="store_true", help="also time ours with --trainer.deterministic false")
    add("--full-size", action="store_true", help="also on a CPU, for one step of a small batch")
    return parser


def chosen_device(name: str) -> str:
    if name != "auto":
        usable_device("--device", name)
        return name
    if (found := torch.accelerator.current_accelerator(check_available=True)) is None:
        raise InputError(f"torch {torch.__version__} finds no GPU. DEVICE=cpu tries the checks without one.")
    return found.type


def describe_machine(options: argparse.Namespace) -> str:
    """Return all that must be the same for a finished row to count in a later call."""
    device = torch.device(options.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    packages = [f"{name} {version(name)}" for name in ("torch", "lightning", "timm", "transformers") if find_spec(name)]
    host = f"{available_cores()} cores, {platform.system()}, Python {platform.python_version()}"
    return ", ".join([name, host, *packages, "full size" if options.full_size else "tiny sizes"])


def plan_of(options: argparse.Namespace, folder: Path) -> list[Job]:
    """Plan every row. The quick ones come first, and the slowest to compile start beside them."""

    def timed(work: Work, runner: str) -> Job:
        case, title = Case(work.workload, options.device, options.full_size), work.title(runner)
        job = partial(Job, case, Path(tempfile.mkdtemp(dir=folder)))
        ours, of_rival = (size * work.batch_size_on(case) / work.batch_size for size in work.gigabytes)
        if runner == PLAIN_LOOP:
            return job({title: partial(speed.plain_loop, work)}, gigabytes=ours)
        if runner in works.VARIANTS:
            whole, steps = partial(speed.fashion_mnist, options.fashion_mnist), partial(speed.ours, work)
            return job({title: partial(whole if work is FASHION else steps, runner)}, gigabytes=ours)
        run, checkout, code = {
            works.KATAGO: (rivals.katago, options.katago, ["python"]),
            works.TIMM: (rivals.timm, options.timm, [rivals.TIMM_SCRIPT, "timm"]),
        }[runner]
        # A change to our own code leaves a rival's figure valid.
        sources = (Path(rivals.__file__), *(checkout / part for part in code if checkout))
        return job({title: partial(run, checkout, work)}, sources=sources, gigabytes=of_rival)

    checked, reopened, resumed = [], [], []
    for workload in WORKLOADS:
        case, own = Case(workload, options.device), folder / workload
        checked.append(Job(case, own / "checks", checks.checks_of(workload), _ENVIRONMENT, gigabytes=1))
        opens = {_REOPENS: partial(checks.opens_without_the_gpu, own / "checks")}
        hidden = _ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
        reopened.append(Job(case, own / "reopened", opens, hidden, after=own / "checks"))
        for title, mode in checks.RESUMES_UNDER_GRAPHS.items() if workload != "memory" else ():  # which is not traced
            resumes = {title: partial(checks.resumes_under_graphs, mode)}
            resumed.append(Job(case, own / mode, resumes, _ENVIRONMENT, gigabytes=1))
    served = {
        comparison.title(runner): partial(serving.tokens_per_second, comparison, runner)
        for comparison in serving.COMPARISONS
        for runner in (serving.OURS, serving.STOCK)
    }
    return [
        *checked,
        *(timed(work, runner) for work in LARGE for runner in (DEFAULTS, work.rival)),
        *reopened,
        *(timed(work, runner) for work in (*SMALL, EVOLUTION) for runner in (DEFAULTS, PLAIN_LOOP)),
        timed(FASHION, DEFAULTS),
        *(timed(work, runner) for runner in (works.REPLAYED, works.GRAPHS) for work in (*SMALL, FASHION)),
        *resumed,
        Job(Case("memory", options.device, options.full_size), folder / "serving", served, gigabytes=serving.GIGABYTES),
        *(timed(work, runner) for runner in (PLAIN_LOOP, works.GRAPHS) for work in LARGE),
        *(timed(work, works.FASTEST_KERNELS) for work in (*SMALL, FASHION, *LARGE) if options.fastest_kernels),
    ]


def _room_on(device: str) -> float:
    """Return the gigabytes that the jobs may share. On MPS they take turns, as it shares the machine's memory."""
    if device.startswith("cuda"):
        return torch.cuda.get_device_properties(device).total_memory / 1e9
    return math.inf if device == "cpu" else 0


def rows_of(plan: list[Job], ledger: Ledger) -> Rows:
    def row(job: Job, title: str) -> Row:
        note = f"{ledger.path.name} has it only for other code or another machine"
        return ledger.find(job, title) or Row(title, TO_DO, note if ledger.has_other(job, title) else "")

    return {(job.case.workload, title): row(job, title) for job in plan for title in job.checks}


def narrowed(plan: list[Job], names: set[tuple[str, str]]) -> list[Job]:
    """Keep the rows of these workloads and titles, and those that train a checkpoint for them."""
    names = names | {(workload, checks.AGREES) for workload, title in names if title == _REOPENS}

    def cut(job: Job) -> Job:
        return replace(job, checks={key: run for key, run in job.checks.items() if (job.case.workload, key) in names})

    return [job for job in map(cut, plan) if job.checks]


def check(options: argparse.Namespace, ledger: Ledger, folder: Path) -> Rows:
    """Run the rows that are left, and then once more those that failed in an earlier call."""
    plan, seconds = plan_of(options, folder), 60 * options.minutes - _CLOSING_SECONDS

    def write_report() -> None:
        options.report.write_text(report_of(rows_of(plan, ledger), ledger.machine, options.full_size), encoding="utf-8")

    def record(job: Job) -> None:
        for row in job.rows():
            ledger.add(job, row)
            print(f"{row.outcome:8}{job.case.workload}: {row.title}: {row.finding}", flush=True)
        write_report()

    asked = {}
    for word in options.only:
        if not (found := {key: row for key, row in rows_of(plan, ledger).items() if word in " ".join(key).lower()}):
            raise InputError(f"--only: no row's workload or title has {word!r}. Give one of {','.join(WORKLOADS)}.")
        asked |= found
    write_report()
    print(f"At the start: {count_outcomes(asked)}.", flush=True)
    if stale := sum(row.outcome == TO_DO and bool(row.finding) for row in asked.values()):
        print(f"{ledger.path} has {stale} of them only for other code or another machine, so they run again.")
    for outcome in (TO_DO, FAILED):
        names = {key for key, row in asked.items() if row.outcome == outcome}
        jobs = narrowed(plan_of(options, Path(tempfile.mkdtemp(dir=folder))), names)
        at_once = max(available_cores() * 7 // 8, 2)  # the compiler has helpers of its own
        run_jobs(jobs, at_once, STARTED + seconds, record, 0.9 * seconds, _room_on(options.device))
    return {key: row for key, row in rows_of(plan, ledger).items() if key in asked}


def main() -> int:
    options = (parser := create_parser()).parse_args()
    os.environ |= {"MPLBACKEND": "agg", "HF_HUB_OFFLINE": "1"}
    PROCESSES.set_forkserver_preload([speed.__name__, rivals.__name__, "benchmarks.short_runs.imports"])
    try:
        options.device = chosen_device(options.device)
        options.full_size |= options.device != "cpu"
        ledger = Ledger(options.report.with_suffix(".jsonl"), describe_machine(options))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            rows = check(options, ledger, Path(folder))
    except (InputError, OSError) as error:
        parser.error(str(error))
    outcomes = {row.outcome for row in rows.values()}
    print(f"Wrote {options.report}: {count_outcomes(rows)}.")
    if TO_DO in outcomes:
        print(f"The same command continues. To continue on another machine, take {ledger.path} along.")
    return int(FAILED in outcomes)


if __name__ == "__main__":
    sys.exit(main())
