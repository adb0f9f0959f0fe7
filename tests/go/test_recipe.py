"""KataGo's schedule and three of its recorded runs, through a real Trainer with our callbacks."""

import csv
import json

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from benchmarks.short_runs.inputs import TINY_TRANSFORMER
from lightning_tasks import GoTask
from lightning_tasks.callbacks import AdaptiveWeightDecay, BatchRenormSchedule, Lookahead, StagedLR, SWASnapshots
from lightning_tasks.callbacks.adaptive_weight_decay import half_squared_norm
from lightning_tasks.callbacks.coordinator import Coordinator
from lightning_tasks.datamodules import GoDataModule
from lightning_tasks.datamodules.go import rows
from lightning_tasks.datamodules.go.arrays import GLOBALS
from lightning_tasks.go import recipe
from lightning_tasks.go.commands.train import schedule
from tests.go.support import V117
from tests.support import DATA, quiet_trainer, save_rows

pytestmark = pytest.mark.slow
SCHEDULE = list(csv.DictReader((DATA / "go/schedule.csv").read_text().splitlines()))
KATAGOS_REFRESH = {"refresh_every_n_batches": 50, "refresh_until_samples": 50_000_000}


class WithoutForward(GoTask):
    """Only the settings of the step are of interest."""

    def training_step(self, batch, batch_idx):
        return self.network.linear_global.weight.sum()

    def on_before_optimizer_step(self, optimizer):
        self.groups = {group["name"]: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups}


class OneBatch:
    def __init__(self, batch_size):
        self.batch_size = batch_size

    def __iter__(self):
        yield {GLOBALS: torch.zeros(1, 19)}


@pytest.mark.parametrize("norm_kind", sorted({row["norm_kind"] for row in SCHEDULE}))
def test_schedule(norm_kind):
    for row in (row for row in SCHEDULE if row["norm_kind"] == norm_kind):
        architecture = {"norm_kind": norm_kind, "bnorm_use_gamma": True}
        task = WithoutForward("b1c6nbt", architecture, gnorm_clip_scale=float(row["gnorm_clip_scale"]))
        task.initial_samples = int(row["samples"])
        if row["norm_ratio"]:
            norm = float(half_squared_norm(recipe.parameter_groups(task.network)["normal"].values()))
            task.weight_norm_baselines = {"normal": norm / float(row["norm_ratio"])}
        scale = float(row["lr_scale"])
        if row["lr_scale_auto"] == "1":
            scale = [phase | {"factor": phase["factor"] * scale} for phase in recipe.automatic_scale_phases()]
        callbacks = [
            StagedLR(unit="sample", scale=scale, warmup=recipe.warmup_phases(task.network.arch)),
            AdaptiveWeightDecay(average_over_batches=None if row["norm_ratio"] else 100),
            Lookahead(alpha=float(row["lookahead_alpha"]), scale_lr=True),
        ]
        trainer = quiet_trainer(max_steps=1, callbacks=callbacks, limit_val_batches=0)
        trainer.fit(task, OneBatch(int(row["batch_size"]) * int(row["world_size"])))

        actual = {"pslr": trainer.optimizers[0].param_groups[0]["lr"]}
        actual["gnorm_cap"] = task.train_metrics.line()["gnorm_cap_batch"]
        for name, (rate, decay) in task.groups.items():
            actual |= {f"lr_{name}": rate, f"wd_{name}": decay}
        assert len(actual) == 12
        assert actual == pytest.approx({key: float(row[key]) for key in actual}, rel=1e-9, abs=0), row


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_schedule_of_v117(optimizer):
    table = [
        row for row in csv.DictReader((V117 / "schedule.csv").read_text().splitlines()) if row["optimizer"] == optimizer
    ]
    assert len(table) == 24
    for row in table:
        architecture = TINY_TRANSFORMER | {"norm_kind": row["norm_kind"], "bnorm_use_gamma": True}
        factors = {key: float(value) for key, value in row.items() if key.endswith(("_factor", "clip_scale"))}
        task = WithoutForward("b7c96h3tfrs-meta", architecture, optimizer=optimizer, **factors)
        task.initial_samples = int(row["samples"])
        for group, ratio in {"normal": row["norm_ratio"], "input": row["input_norm_ratio"]}.items():
            norm = float(half_squared_norm(recipe.v117_parameter_groups(task.network)[group].values()))
            task.weight_norm_baselines[group] = norm / float(ratio or 1) ** 2  # which is of L2 norms
        scale = recipe.automatic_scale_phases(of_v117=True) if row["lr_scale_auto"] == "1" else float(row["lr_scale"])
        if row["lr_scale_auto2"]:
            scale = recipe.short_automatic_scale_phases(float(row["lr_scale_auto2"]))
        elif row["lr_schedule"]:
            scale = recipe.scheduled_phases(schedule(row["lr_schedule"]))
        callbacks = [
            StagedLR(unit="sample", scale=scale, warmup=recipe.warmup_phases(task.network.arch)),
            AdaptiveWeightDecay(),
            *([Lookahead(alpha=float(row["lookahead_alpha"]), scale_lr=True)] if row["lookahead_alpha"] else []),
        ]
        trainer = quiet_trainer(max_steps=1, callbacks=callbacks, limit_val_batches=0)
        trainer.fit(task, OneBatch(int(row["batch_size"]) * int(row["world_size"])))

        actual = {"gnorm_cap": task.train_metrics.line()["gnorm_cap_batch"]}
        for name, (rate, decay) in task.groups.items():
            actual |= {f"lr_{name}": rate, f"wd_{name}": decay}
        assert len(actual) == 17
        assert actual == pytest.approx({key: float(row[key]) for key in actual}, rel=1e-9, abs=0), row


class RecordedDraws(GoDataModule):
    """Our loader over the recorded run's files, with its symmetries and history lengths in place of our draws."""

    def __init__(self, steps, val_batches, **settings):
        super().__init__(shuffle=False, val_fraction=0, **settings)
        self.draws = {True: iter(steps), False: iter(val_batches)}

    def on_before_batch_transfer(self, batch, dataloader_idx):
        draw = next(self.draws[self.trainer.training])
        return batch | {rows.SYMMETRY: draw["symmetry"], rows.HISTORY_KEPT: torch.tensor(draw["history_kept"])}


class Recorder(Callback):
    def __init__(self, swa):
        self.steps, self.swa, self.swa_steps = [], swa, []

    def on_train_start(self, trainer, task):
        add_step = task.train_metrics.add_step

        def spy(gradient_norm, settings, *rest):
            self.steps[-1] |= {"gnorm": float(gradient_norm), "pslr": settings[0], "gnorm_cap": settings[2]}
            add_step(gradient_norm, settings, *rest)

        task.train_metrics.add_step = spy

    def on_before_optimizer_step(self, trainer, task, optimizer):
        norm = (
            task.network.blocks[0]
            .get_submodule("normactconvp" if hasattr(task.network.blocks[0], "normactconvp") else "normactconv1")
            .norm
        )
        self.steps.append({key: [group[key] for group in optimizer.param_groups] for key in ("lr", "weight_decay")})
        self.steps[-1] |= {key: getattr(norm, key) for key in ("rmax", "dmax") if hasattr(norm, key)}
        self.steps[-1]["norm_normal"] = float(task.train_metrics.weight_norms()[0])
        self.steps[-1]["seki_weight_scale"] = 0.04 / (0.005 + float(task.seki.total) / task.seki.weight)

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx):
        self.steps[-1]["loss_sum"] = float(outputs["loss"])
        self.swa_steps += [trainer.global_step] * (self.swa.updates - len(self.swa_steps))


class Lines(Logger):
    name = version = "lines"

    def __init__(self):
        self.lines = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.lines.append(metrics)

    def of(self, split):
        lines = [{k.removeprefix(split): v for k, v in line.items() if k.startswith(split)} for line in self.lines]
        return [line for line in lines if line]


def katagos_callbacks(task, options):
    callbacks = [
        SWASnapshots(options.get("swa_period_samples", options["samples_per_epoch"] // 2), options.get("swa_scale", 8)),
        Lookahead(
            options.get("lookahead_k", 6), options.get("lookahead_alpha", 0.5), scale_lr=True, reset_at_epoch_end=True
        ),
        AdaptiveWeightDecay(average_over_batches=100, **KATAGOS_REFRESH),
        StagedLR(
            unit="sample",
            scale=options.get("lr_scale", 1),
            warmup=recipe.warmup_phases(task.network.arch),
            **KATAGOS_REFRESH,
        ),
    ]
    if "brenorm_avg_momentum" in options:
        names = ("target_rmax", "target_dmax", "adjustment_scale", "avg_momentum")
        callbacks.append(BatchRenormSchedule(*(options[f"brenorm_{n}"] for n in names), refresh_every_n_batches=500))
    return callbacks


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore:.*stands aside")
@pytest.mark.parametrize("name", ["fixup", "brenorm", "cadence"])
def test_recorded_run_step_by_step(reference, tmp_path, name):
    folder = reference / "go/trajectories" / name
    run = json.loads((folder / "run.json").read_text())
    steps = [json.loads(line) for line in (folder / "steps.jsonl").read_text().splitlines()]
    options, benchmark = run["options"], dict(np.load(reference / "go/benchmark_data_1024.npz"))
    files = {f"train/data{index}.npz": span for index, span in enumerate(run["train_files_rows"])}
    for file, span in (files | ({"val/data.npz": run["val_rows"]} if run["val_rows"] else {})).items():
        save_rows(tmp_path / "rows" / file, {key: array[slice(*span)] for key, array in benchmark.items()})
    (tmp_path / "rows/train.json").write_text('{"range": [0, 1024]}')

    clip_scale = options.get("gnorm_clip_scale", 1)
    task = GoTask(init_from=folder / "initial.ckpt", init_counters=True, gnorm_clip_scale=clip_scale)
    sizes = {key: options[key] for key in ("batch_size", "samples_per_epoch")}
    data = RecordedDraws(steps, run["val_batches"], path=tmp_path / "rows", val_max_rows=32, **sizes)
    callbacks, log = katagos_callbacks(task, options), Lines()
    swa, recorder = callbacks[0], Recorder(callbacks[0])
    epochs = options["max_epochs_this_instance"]
    trainer = quiet_trainer(max_epochs=epochs, callbacks=[*callbacks, recorder], logger=log, log_every_n_steps=100)
    trainer.fit(task, data)

    tolerances = {"lr": 1e-9, "pslr": 1e-9, "gnorm_cap": 1e-9, "rmax": 1e-9, "dmax": 1e-9, "weight_decay": 1e-5}
    for actual, expected in zip(recorder.steps, steps, strict=True):
        for key in expected.keys() - {"step", "first_row", "symmetry", "history_kept"}:
            assert actual[key] == pytest.approx(expected[key], rel=tolerances.get(key, 1e-4), abs=0), (
                expected["step"],
                key,
            )
    assert recorder.swa_steps == run["swa_updates_after_steps"]
    assert Coordinator.of(trainer).counters.samples == run["final"]["train_state"]["global_step_samples"]
    # We also log a run's last step.
    for split, lines in (("train", log.of("train/")[:-1]), ("val", log.of("val/"))):
        for actual, expected in zip(lines, run[f"logged_{split}"], strict=True):
            assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)

    final = torch.load(folder / "final.ckpt", weights_only=True)
    averaged = {key.removeprefix("network."): value for key, value in swa.averaged_state_dict(task).items()}
    expected_average = {k.removeprefix("module."): v for k, v in final["swa_model"].items() if k != "n_averaged"}
    torch.testing.assert_close(dict(task.network.state_dict()), dict(final["model"]), rtol=0, atol=1e-5)
    torch.testing.assert_close(averaged, expected_average, rtol=0, atol=1e-5)
