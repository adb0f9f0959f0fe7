"""`tune` beside a plain Optuna loop of 30 full runs, and beside Optuna with its Lightning pruning callback.

    python benchmarks/tuning.py [--results FILE] [--seeds 5] [--workloads go,own] [--methods plain,tune] [--rows N]

Each row is one search on one thread. It is appended to FILE, and a later call goes on with the rows that are missing.
All searches have the same space and begin with the config's own values. `tune` and the pruners get a third of the CPU
time that the plain loop took with that seed. Each winner is then scored on test data, which chose nothing.
The presets are cut down to runs of a few seconds. It needs optuna-integration, and Debian's dataset-fashion-mnist.
"""

import argparse
import gzip
import io
import json
import os
import shutil
import statistics
import struct
import sys
import tempfile
import time
import warnings
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parent.parent))

import optuna
from optuna_integration import PyTorchLightningPruningCallback

import lightning_tasks as lt
from benchmarks.short_runs.inputs import SAMPLE_FILES
from benchmarks.short_runs.results import stub_figures
from benchmarks.tuning_module import Clothes, Perceptron, arrays
from lightning_tasks.api.tuning import budget as study_clock
from lightning_tasks.runtime import counters
from lightning_tasks.settings.options import ConfigSources
from lightning_tasks.settings.search import Search, typed_spaces
from lightning_tasks.settings.settings import Settings

FULL_RUNS, SHARE = 30, 1 / 3
# For each: its preset, the settings on top, the metric's name, its direction, and a space if the preset has none.
WORKLOADS = {
    "own": (
        None,
        {"model": Perceptron, "data": Clothes, "trainer.max_epochs": 18, "trainer.num_sanity_val_steps": 0},
        "loss",
        "minimize",
        {
            "model.lr": "1e-4..1e-1:log",
            "model.weight_decay": "1e-4..1:log",
            "model.dropout": "0..0.7",
            "model.width": "32..256:log",
        },
    ),
    "lorenz": (
        "lorenz-local.yaml",
        {"model.network_args": {"width": 16}, "data.members": 5, "data.snapshots": 26, "data.spinup": 500},
        "loss",
        "minimize",
        None,
    ),
    "vision": (
        "vision.yaml",
        {
            "model.name": "small16",
            "model.network_args": {"width": 8},
            "data.path": "clothes",
            "data.batch_size": 32,
            "data.val_batch_size": 200,
        },
        "top1",
        "maximize",
        None,
    ),
    "go": (
        "go.yaml",
        {
            "length": 0.0175,
            "trainer.max_steps": 7200,
            "model.architecture": {"bnorm_running_avg_momentum": 0.1},
            "data.batch_size": 32,
            "data.path": "games",
            "data.test_path": "test-games",
            "data.samples_per_epoch": 448,
            "data.val_max_rows": 512,
            "data.val_batch_size": 256,
        },
        "loss",
        "minimize",
        None,
    ),
}
PRUNERS = {
    "plain": None,
    "halving": lambda: optuna.pruners.SuccessiveHalvingPruner(reduction_factor=3),
    "median": lambda: optuna.pruners.MedianPruner(n_startup_trials=2),
}
METHODS = ("plain", "tune", "halving", "median")


def write_data() -> None:
    """Write a part of Fashion-MNIST, and the built-in Go games with a fifth of them set apart for the test."""
    Path("clothes").mkdir()
    parts = {"train": ("train", slice(640)), "val": ("train", slice(-600, None)), "test": ("t10k", slice(None))}
    for name, (split, part) in parts.items():
        for kind, array in zip(("images-idx3", "labels-idx1"), arrays(split), strict=True):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array[part].shape)
            Path(f"clothes/{name}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array[part].tobytes(), 1))
    for folder, files in (("games", SAMPLE_FILES[6:]), ("test-games", SAMPLE_FILES[:6])):
        Path(folder).mkdir()
        for file in files:
            shutil.copy(file, folder)


def with_optuna(workload: str, method: str, seed: int, budget: float | None) -> tuple[Path, list[dict]]:
    """Search as a user of Optuna would. No trial starts after the budget, but the last one may end after it."""
    preset, settings, metric, direction, spaces = WORKLOADS[workload]
    settings = settings | {"seed_everything": seed}
    sources = ConfigSources.of([preset] if preset else [], list(settings.items()))
    search = Search(Settings(sources.options), typed_spaces(spaces) if spaces else sources.search)
    pruner, began, trials = PRUNERS[method], time.process_time(), []

    def objective(trial: optuna.Trial) -> float:
        values = {}
        for key, space in search.spaces.items():
            suggest = trial.suggest_int if isinstance(space.low, int) else trial.suggest_float
            values[key] = suggest(key, space.low, space.high, log=space.log)
        callbacks = [PyTorchLightningPruningCallback(trial, f"val/{metric}")] if pruner else []
        run = lt.fit(preset or {}, settings | search.overrides(values), name=f"s/{trial.number}", callbacks=callbacks)
        curve = [line[f"val/{metric}"] for line in run.metrics if f"val/{metric}" in line]
        score = run.best[f"val/{metric}"]
        trials.append({"cpu_s": time.process_time() - began, "val": score, "values": values, "curve": curve})
        return score

    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction=direction, sampler=sampler, pruner=pruner and pruner())
    study.enqueue_trial(search.own_values())
    while len(study.trials) < FULL_RUNS if budget is None else time.process_time() - began < budget:
        study.optimize(objective, n_trials=1, catch=lt.RunFailed)
    return Path(f"runs/s/{study.best_trial.number}"), [{"started": len(study.trials)}, *trials]


def count_cpu_time() -> None:
    """Have tune's clocks count CPU time, as the rivals' do, so that other work on the machine shortens no study."""
    study_clock.now, counters.time = time.process_time, SimpleNamespace(monotonic=time.process_time)


def with_tune(workload: str, seed: int, budget: float) -> tuple[Path, list[dict]]:
    count_cpu_time()
    preset, settings, _, _, spaces = WORKLOADS[workload]
    study = lt.tune(preset or {}, settings | {"seed_everything": seed}, search=spaces, time_limit=budget, name="s")
    finished = [row for row in study.trials if row["state"] == "finished"]
    trials = [{"cpu_s": row["at_seconds"], "val": row["score"], "trial": row["trial"]} for row in finished]
    return study.path, [{"started": len(study.trials)}, *sorted(trials, key=lambda trial: trial["cpu_s"])]


def measure(workload: str, method: str, seed: int, budget: float | None) -> dict:
    _, settings, metric, _, _ = WORKLOADS[workload]
    with (
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        write_data()
        lt.fit(WORKLOADS[workload][0] or {}, settings | {"length": 0.01}, name="imports")
        began = time.process_time()
        if method == "tune":
            winner, (counts, *trials) = with_tune(workload, seed, budget)
        else:
            winner, (counts, *trials) = with_optuna(workload, method, seed, budget)
        seconds, val = time.process_time() - began, lt.Run(winner).best[f"val/{metric}"]
        test = lt.test(winner / "config.yaml", {"ckpt_path": winner / "checkpoints/best.ckpt"})[f"test/{metric}"]
    row = {"workload": workload, "method": method, "seed": seed, "cpu_s": seconds, "val": val, "test": test}
    return row | counts | {"finished": trials}


def summarise(rows: dict[tuple[str, str, int], dict]) -> None:
    print("| Workload | Search | Seeds | CPU time | Trials | Validation | Test | Reaches plain | Ahead of it |")
    for workload, (_, _, _, direction, _) in WORKLOADS.items():
        sign = 1 if direction == "minimize" else -1
        for method in METHODS:
            if not (own := [row for key, row in rows.items() if key[:2] == (workload, method)]):
                continue
            plain = [rows[workload, "plain", row["seed"]] for row in own]
            tuned = [(rows.get((workload, "tune", row["seed"])), row) for row in own]
            share = statistics.mean(row["cpu_s"] / other["cpu_s"] for row, other in zip(own, plain, strict=True))
            reached = sum(sign * row["val"] <= sign * other["val"] for row, other in zip(own, plain, strict=True))
            ahead = sum(ours is not None and sign * ours["test"] < sign * row["test"] for ours, row in tuned)
            scores = [spread([row[key] for row in own]) for key in ("val", "test")]
            trials = f"{statistics.mean(row['started'] for row in own):.0f}"
            cells = [workload, method, len(own), f"{share:.2f}", trials, *scores, reached, ahead]
            print(f"| {' | '.join(map(str, cells))} |")
    print("Scores are means, with their standard errors. The last two columns count seeds: those in which a search has")
    print("the plain loop's validation score or a better one, and those in which tune's test score is better than its.")


def spread(values: list[float]) -> str:
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else float("nan")
    return f"{statistics.mean(values):.4g} ± {error:.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path("tuning.jsonl"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--methods", default=",".join(METHODS))
    parser.add_argument("--rows", type=int, help="Stop after this many new rows.")
    given, rows = parser.parse_args(), {}
    results = given.results.absolute()
    for line in results.read_text().splitlines() if results.exists() else []:
        with suppress(ValueError):  # a line that a kill has cut short
            row = json.loads(line)
            rows[row["workload"], row["method"], row["seed"]] = row
    warnings.simplefilter("ignore")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    stub_figures(setattr)  # only tune could know which run is worth drawing
    wanted = [
        (workload, method, seed)
        for seed in range(given.first_seed, given.first_seed + given.seeds)
        for workload in given.workloads.split(",")
        for method in METHODS
        if method in ("plain", *given.methods.split(","))
    ]
    for workload, method, seed in [key for key in wanted if key not in rows][: given.rows]:
        budget = None if method == "plain" else SHARE * rows[workload, "plain", seed]["cpu_s"]
        row = rows[workload, method, seed] = measure(workload, method, seed, budget)
        with results.open("a") as file:
            file.write(json.dumps(row) + "\n")
        print({key: value for key, value in row.items() if key != "finished"}, flush=True)
    summarise(rows)


if __name__ == "__main__":
    main()
