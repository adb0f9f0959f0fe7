"""Cross-validation: each item is held out once, and is scored by weights that have not seen it."""

import csv
import os
import shutil
import signal
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader, Subset

import lightning_tasks as lt
from benchmarks.short_runs.inputs import QUICK_GO, QUICK_LORENZ, SAMPLE_FILES, write_pictures
from benchmarks.short_runs.results import assert_same_run
from lightning_tasks.datamodules import GoDataModule, LorenzDataModule, ObservedLorenzDataModule, VisionDataModule
from lightning_tasks.datamodules.go.row_file import game_lots
from tests.callbacks.user_module import dataset
from tests.lorenz.support import QUICK_OBSERVED, daily_waves, on_file
from tests.own_project.support import Data
from tests.support import as_options, sample_rows
from tests.tuning.support import SPACE, Fragile, config, steps_taken

PROBE = {
    "model.name": "small16",
    "model.pretrained": False,
    "model.network_args": "{width: 4}",
    "data.image_size": 8,
    "data.batch_size": 4,
    "data.path": "images",
    "stages": "[{epochs: 3, lr: 0.01}]",
    "trainer.check_val_every_n_epoch": 2,
}


class Folded(Data):
    def __init__(self, folds: int | None = None, fold: int | None = None):
        super().__init__()
        self.held_out = [] if fold is None else list(range(32))[fold::folds]

    def train_dataloader(self):
        return DataLoader(Subset(dataset(32), [n for n in range(32) if n not in self.held_out]), 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Subset(dataset(32), self.held_out), 16) if self.held_out else []


class Predicting(Fragile):
    def predict_held_out(self, batch, batch_idx):
        return self(batch[0]), batch[1]


class Counting(Callback):
    fits = 0

    def on_fit_start(self, *_):
        self.fits += 1


def folded(**more):
    return config(model=f"{__name__}.Predicting", data=f"{__name__}.Folded", folds=3) | more


def rows_of(path):
    with Path(path).open(encoding="utf-8") as table:
        return list(csv.DictReader(table))


def test_a_probes_folds_predict_each_image_once_and_compute_its_features_once(command, monkeypatch):
    write_pictures("images", per_class=7)
    embed, seen = lt.VisionTask._frozen_embeddings, []
    monkeypatch.setattr(lt.VisionTask, "_frozen_embeddings", lambda self, x: seen.append(len(x)) or embed(self, x))
    options = ["fit", "--config=vision-probe.yaml", *as_options(PROBE), "--folds=3", "--name=r"]
    printed, rows, top1 = command(*options).out, rows_of("runs/r/out-of-fold.csv"), lt.Run("runs/r").folds["val/top1"]
    assert sum(seen) == len({row["path"] for row in rows}) == len(rows) == 21
    assert all(row["true_label"] == Path(row["path"]).parent.name for row in rows)
    assert set(Counter((row["fold"], row["true_label"]) for row in rows).values()) == {2, 3}
    assert top1["mean"] == pytest.approx(np.mean([row["label"] == row["true_label"] for row in rows]))
    assert f"val/top1 {top1['mean']:.4g} ({top1['interval'][0]:.3g} to" in printed and "21 held-out items" in printed
    assert lt.Run("runs/r").latest["samples"] == 3 * 20 and "lightning-tasks predict --from runs/r" in printed
    assert "whose own scores are in runs/r/folds.json" in command("validate", "--from=runs/r", expect=2).out
    # A fold alone is the same run, and its last weights, which were never validated, give the same predictions.
    assert_same_run("runs/r/folds/fold-1", lt.fit("vision-probe.yaml", PROBE | {"folds": 3, "data.fold": 1}))
    model, own = lt.load("runs/r/folds/fold-1/checkpoints/last.ckpt"), [row for row in rows if row["fold"] == "1"]
    model.temperature = 1  # which these images have chosen
    again = [found.probability for found in model.predict(row["path"] for row in own)]
    assert [float(row["probability"]) for row in own] == pytest.approx(again, abs=1e-5) and len(own) == 7
    assert "21 held-out items" in command(*options).out and not Path("runs/r/earlier-results").exists()


def test_a_probes_trials_share_features_only_if_their_backbones_are_equal():
    write_pictures("images")
    for name, search in {"a": {"seed_everything": [0, 1]}, "b": {"model.flip_average": [False, True]}}.items():
        study = lt.tune("vision-probe.yaml", PROBE, search=search, trials=2, name=name)
        alone = lt.fit("vision-probe.yaml", PROBE | {key: values[1] for key, values in search.items()})
        assert study.trials[1]["score"] == alone.best["val/loss"] != study.trials[0]["score"]


def test_groups_and_copies_stay_in_one_fold():
    files = sorted(write_pictures("images").rglob("*.png"))
    shutil.copy(files[0], files[5])
    lines = [f"{file.relative_to('images')},{file.parent.name},{number // 2}" for number, file in enumerate(files)]
    Path("labels.csv").write_text("\n".join(["file,label,patient_id", *lines]))
    fold_of = {}
    for fold in range(4):
        data = VisionDataModule(path="images", labels_path="labels.csv", folds=4, fold=fold)
        train, val = (
            [Path(name).parts[-2:] for name in data.names_at(stage, range(len(data._splits(stage)[0])))]
            for stage in ("fit", "validate")
        )
        assert sorted(train + val) == [file.parts[-2:] for file in files] and fold_of.keys().isdisjoint(val)
        fold_of |= dict.fromkeys(val, fold)
    folds = [fold_of[file.parts[-2:]] for file in files]
    assert folds[::2] == folds[1::2] and folds[0] == folds[5]
    with pytest.raises(lt.InputError, match="9 folds need as many groups, and the data has 8"):
        VisionDataModule(path="images", labels_path="labels.csv", folds=9, fold=0).check_input("fit")


def test_given_validation_data_is_in_no_fold_and_validates_the_last_run():
    write_pictures("images"), write_pictures("other", per_class=2, seed=1)
    run = lt.fit("vision-probe.yaml", PROBE | {"folds": 2, "data.val_path": "other"})
    assert len(rows_of(run.path / "out-of-fold.csv")) == 18 and "val/top1" in run.latest
    lt.validate(run.path / "folds/fold-0", {"data.path": write_pictures("third", per_class=5, seed=2)})
    assert len(rows_of(run.path / "folds/fold-0/val-doubtful-labels.csv")) == 15


def test_small_images_that_stay_on_the_device_are_not_shared_between_folds():
    pixels = np.random.default_rng(0).integers(256, size=(12, 8, 8), dtype=np.uint8)
    Path("idx").mkdir()
    for name, array in {"images-idx3": pixels, "labels-idx1": np.arange(12, dtype=np.uint8) % 2}.items():
        header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        Path(f"idx/train-{name}-ubyte").write_bytes(header + array.tobytes())
    settings = PROBE | {"data.path": "idx", "model.cache_features": False, "folds": 2}
    run = lt.fit("vision-probe.yaml", settings)
    assert_same_run(run.path / "folds/fold-1", lt.fit("vision-probe.yaml", settings | {"data.fold": 1}))


def test_go_holds_out_whole_games():
    settings = QUICK_GO | {"trainer.max_steps": 2, "data.val_max_rows": None, "data.val_batch_size": 200, "folds": 2}
    run, rows = lt.fit("go.yaml", settings), sample_rows()["globalTargetsNC"]
    with np.load(run.path / "out-of-fold.npz") as found:
        lots, folds = game_lots(found["globalTargetsNC"]), found["fold"]
        assert sorted(lots) == sorted(game_lots(rows)) and {len(found[name]) for name in found} == {len(rows)}
    for fold in range(2):
        data = GoDataModule(path=SAMPLE_FILES[0], folds=2, fold=fold)
        assert set(data._required("fit").rows.games()) == {*lots[folds != fold]} == {*lots} - {*lots[folds == fold]}
    assert list(run.folds) == ["val/loss", "val/p0loss", "val/vloss", "val/pacc1"] and "val/loss" not in run.latest


@pytest.mark.parametrize(("members", "fold"), [(1, 0), (2, 1), (2, 2), (4, 1)])
def test_no_training_window_touches_its_fold(members, fold):
    np.save("series.npy", np.arange(members * 31.0).reshape(members, 31, 1) + np.zeros(4))
    data = LorenzDataModule(path="series.npy", time_axis=-2, folds=3, fold=fold, rollout=2, batch_size=1)
    train, val = (torch.cat(list(each()))[..., 0] for each in (data.train_dataloader, data.val_dataloader))
    seen, held_out = ({*windows.flatten().tolist()} for windows in (train, val))
    assert seen | held_out == set(range(members * 31)) and not seen & held_out and (train.diff() == 1).all()
    assert {*data.trajectories("fit").climate()[:, 0]} == seen == {*data.known_steps().states.flatten()}
    places = data.places_in_validation(torch.arange(len(val)))
    assert (31 * places["member"] + places["snapshot"]).tolist() == val[:, 0].tolist()


def test_no_series_of_observations_touches_its_fold():
    lines = [f"{time},{site},{time},1" for time in range(62) for site in range(4)]
    Path("o.csv").write_text("\n".join(["time,site,value,error", *lines]))
    for fold in range(3):
        data = ObservedLorenzDataModule(path="o.csv", folds=3, fold=fold, rollout=2)
        train, val = (data.series(stage)[:, :, 0, 0] for stage in ("fit", "validate"))
        assert len(train) == 2 and (train.diff() == 1).all() and not torch.isin(train, val).any()
    assert lt.fit("lorenz-observed.yaml", QUICK_OBSERVED | {"folds": 2}).folds["val/forecast_rmse"]["interval"]


def test_lorenz_forecasts_each_fold_in_its_last_stage():
    states = np.random.default_rng(0).normal(size=(24, 8)).cumsum(axis=0)
    np.save("series.npy", states)
    run = lt.fit("lorenz.yaml", on_file(QUICK_LORENZ, "series.npy") | {"folds": 2, "data.time_axis": -2})
    with np.load(run.path / "out-of-fold.npz") as found:
        assert found["snapshot"].tolist() == [*range(9), *range(12, 21)] and found["forecast"].shape == (18, 3, 8)
        np.testing.assert_allclose(found["truth"][:, 0], states[found["snapshot"] + 1], rtol=1e-6)
    with pytest.raises(lt.InputError, match="folds: a fold's stretches of time are too short for a rollout of 3"):
        lt.fit("lorenz.yaml", on_file(QUICK_LORENZ, "series.npy") | {"folds": 8, "data.time_axis": -2})


def test_a_netcdf_windows_phase_is_that_of_its_time():
    daily_waves(72).to_netcdf("waves.nc")
    whole, part = (
        LorenzDataModule(path="waves.nc", folds=4, fold=fold, rollout=1, shuffle=False, batch_size=1)
        for fold in (None, 1)
    )
    phases = [[float(phase) for _, phase in data.train_dataloader()] for data in (whole, part)]
    assert phases[1] == phases[0][:17] + phases[0][36:]


@pytest.mark.parametrize("folds", [2, 4])
def test_a_large_netcdf_file_has_the_folds_of_a_small_one(folds, monkeypatch):
    import xarray

    waves = daily_waves(24)
    xarray.concat([waves, waves + 1, waves + 2], "member").to_netcdf("waves.nc")

    def windows():
        data = LorenzDataModule(path="waves.nc", folds=folds, fold=1, rollout=2, seed=0, phases=False)
        return [torch.cat(list(each())) for each in (data.train_dataloader, data.val_dataloader)], data

    loaded, _ = windows()
    monkeypatch.setattr("lightning_tasks.datamodules.lorenz.files.MOST_LOADED_VALUES", 1000)
    stored, data = windows()
    assert not isinstance(data.trajectories("fit").states, np.ndarray) and all(map(torch.equal, loaded, stored))


def test_a_users_folds_are_scored_by_their_last_weights_with_callbacks_of_their_own():
    run = lt.fit(folded(**{"model.lr": 0.3}), callbacks=[counting := Counting()])
    folds = [lt.Run(run.path / f"folds/fold-{fold}") for fold in range(3)]
    assert run.folds["val_loss"]["by_fold"] == [fold.latest["val_loss"] for fold in folds] and counting.fits == 1
    assert any(fold.best["val_loss"] < fold.latest["val_loss"] for fold in folds)
    pairs = [pair for fold in folds for pair in torch.load(fold.path / "out-of-fold.pt", weights_only=True)]
    errors = torch.cat([(predicted - truth).square() for predicted, truth in pairs])
    assert len(errors) == 32 and run.folds["val_loss"]["mean"] == pytest.approx(errors.mean().item())


@pytest.mark.parametrize("step", [25, 60])
def test_folds_resume_after_an_interrupt(step, monkeypatch):
    training_step = Fragile.training_step

    def interrupted(self, *arguments):
        if len(steps_taken()) == step:
            os.kill(os.getpid(), signal.SIGINT)
        return training_step(self, *arguments)

    Path("steps.txt").touch()
    monkeypatch.setattr(Fragile, "training_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lt.fit(folded(), name="broken")
    run = lt.fit(folded(), name="broken")
    assert len(steps_taken()) == len(set(steps_taken())) == 4 * 18
    assert_same_run(run, unbroken := lt.fit(folded(), name="unbroken"))
    assert run.folds == unbroken.folds


def test_the_time_limit_is_for_all_folds_and_fresh_moves_them_aside(command):
    options = ["fit", *as_options(folded(length=0.2)), "--name=r"]
    assert "Stopped by the time limit in fold 0" in command(*options, "--time_limit=0.001").out
    assert "Over 3 folds" in command(*options).out and len(steps_taken()) == 4 * 4
    assert "holds a run that was not made with 2" in command(*options, "--folds=2", expect=2).err
    command(*options, "--folds=2", "--fresh")
    assert [len(lt.Run(run).folds["val_loss"]["by_fold"]) for run in ("runs/r", "runs/r.old-1")] == [2, 3]
    assert len(list(Path("runs/r/folds").iterdir())) == 2


def test_a_study_compares_the_means_over_folds_and_ends_on_all_the_data(command):
    options = [*as_options(folded(folds=2)), f"--search=model.lr={SPACE['model.lr']}", "--trials=3", "--name=s"]
    printed, study = command("tune", *options).out, lt.Study("runs/s")
    best = min(row["score"] for row in study.trials if row["state"] == "finished")
    assert study.folds["val_loss"]["mean"] == pytest.approx(best) and "Over 2 folds and 32 held-out" in printed
    assert "pruned" in {row["state"] for row in study.trials}
    assert len(steps_taken()) == sum(round(2 * 9 * row["progress"]) for row in study.trials) + 18
    assert_same_run(study, again := lt.fit("runs/s/best.yaml"))
    assert again.folds == study.folds


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--config=handwriting.yaml", "--folds=5"], "folds: HandwritingDataModule cannot split its data"),
        (["--config=go.yaml", "--folds=1"], "folds: got '1'; give a whole number from 2"),
        (["--config=go.yaml", "--data.fold=1"], "data.fold: is one of the folds, and there are none"),
        (["--config=go.yaml", "--folds=2", "--data.fold=2"], "data.fold: got 2; give a number from 0 to 1"),
        (["--config=go.yaml", "--folds=2", "--trainer.devices=2"], "by one process on one device"),
        (["--config=go.yaml", "--folds=2", "--ckpt_path=last"], "each fold starts anew"),
        (["--config=go.yaml", "--folds=2", "--data.val_fraction=0.3"], "as each of the folds is held out in turn"),
        (["--config=go.yaml", "--folds=50", f"--data.path={SAMPLE_FILES[0]}"], "50 folds need as many games"),
    ],
)
def test_what_cannot_be_cross_validated_is_refused(options, problem, command):
    assert problem in command("fit", *options, expect=2).err and not Path("runs").exists()
