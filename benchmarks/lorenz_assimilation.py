"""The ensemble methods on DAPPER's standard Lorenz-96 set-up, on one thread: 1,000 cycles after 100, for three seeds.

    python benchmarks/lorenz_assimilation.py [--original PYTHON] [--surrogate RUN] [--sparse]

PYTHON is that of an environment with `pip install dapper`, which takes turns with us. With RUN, a run of
lorenz-local.yaml, ienks is measured with that surrogate and with the equations that it learnt. With --sparse,
esmda and letkf see every fourth site each 0.15 time units, for 1,500 cycles after 100, and with RUN too they use that
surrogate.
"""

import io
import json
import subprocess
import time
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from side_by_side import Metrics, report, start_on_one_thread

import lightning_tasks as lt
from lightning_tasks.lorenz import Ensemble, Problem

# Members, and snapshots between observations.
EXPERIMENTS = {"etkf": (24, 1), "letkf": (7, 1), "ienks": (20, 4), "esmda": (7, 1)}
DAPPERS_METHODS = ("etkf", "letkf", "ienks")
SEEDS, SPINUP, CYCLES = (1, 2, 3), 100, 1000
DAPPERS_STEP = {"time_step": 0.05, "snapshot_steps": 1}


def ours(method: str, seed: int, system: dict[str, Any], source: Path | None = None, cycles: int = CYCLES) -> Metrics:
    """As for DAPPER, the time is that of assimilating and scoring, without making the truth."""
    members, every = EXPERIMENTS[method]
    problem = Problem.cycled_twin(SPINUP + cycles, Ensemble(seed=seed, **system), seed, every)
    return scored(problem, method, members, seed, system, source)


def sparse(method: str, members: int, seed: int, source: Path | None) -> Metrics:
    """A surrogate keeps the system that it learnt, whose snapshots are 0.05 apart."""
    system: dict[str, Any] = {} if source else {"time_step": 0.03, "snapshot_steps": 5}
    twin = Problem.cycled_twin(SPINUP + 1500, Ensemble(seed=seed, **system), seed, 3 if source else 1)
    problem = replace(twin, sites=np.arange(0, 40, 4), obs=twin.obs[:, ::4], obs_sigma=np.ones(()))
    return scored(problem, method, members, seed, system, source)


def scored(
    problem: Problem, method: str, members: int, seed: int, system: dict[str, Any], source: Path | None = None
) -> Metrics:
    options: dict[str, Any] = {"method": method, "members": members, "seed": seed, "device": "cpu"}
    start = time.process_time()
    with redirect_stdout(io.StringIO()):
        found: Any = lt.assimilate(source, problem, overrides={f"data.{k}": v for k, v in system.items()}, **options)
    scores = {"rmse": found.error, "spread": found.spread, "crps": found.site_crps}
    return {name: own[SPINUP:].mean() for name, own in scores.items()} | {"cpu_s": time.process_time() - start}


def dappers(python: Path, method: str, seed: int) -> Metrics:
    command = [python, Path(__file__).parent / "originals/dapper_twin.py", method, str(seed)]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1])


def report_mean(name: str, runs: list[Metrics]) -> None:
    each = {f"rmse_{seed}": run["rmse"] for seed, run in zip(SEEDS, runs, strict=True)}
    report(name, {key: float(np.mean([run[key] for run in runs])) for key in runs[0]} | each)


def main() -> None:
    options = start_on_one_thread(__doc__, surrogate=Path, sparse=False)
    ours("letkf", 0, DAPPERS_STEP, cycles=1)  # for the imports
    if options.sparse:
        for members, method in product((10,) if options.surrogate else (10, 20, 40), ("esmda", "letkf")):
            runs = [sparse(method, members, seed, options.surrogate) for seed in SEEDS]
            report_mean(f"{method} with {members} members", runs)
        return
    if options.surrogate:
        for name, source in {"the equations": None, "the surrogate": options.surrogate}.items():
            report_mean(f"ienks with {name}", [ours("ienks", seed, {}, source) for seed in SEEDS])
        return
    for method in EXPERIMENTS:
        python = options.original if method in DAPPERS_METHODS else None
        pairs = [(ours(method, s, DAPPERS_STEP), python and dappers(python, method, s)) for s in SEEDS]
        report_mean(method, [own for own, _ in pairs])
        if python:
            report_mean(f"DAPPER's {method}", [theirs for _, theirs in pairs])
    for sites in (400, 4000):
        report(f"letkf at {sites} sites, 300 cycles", ours("letkf", 1, DAPPERS_STEP | {"sites": sites}, cycles=200))


if __name__ == "__main__":
    main()
