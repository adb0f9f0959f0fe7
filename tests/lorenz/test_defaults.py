"""What happens when nothing is asked for, and that nothing that was asked for is ignored."""

from pathlib import Path

import numpy as np
import pytest
import torch
import xarray

import lightning_tasks as lt
from benchmarks.short_runs.results import checkpoint_of
from lightning_tasks.datamodules import LorenzDataModule
from lightning_tasks.lorenz import Ensemble, LorenzTask, Problem
from lightning_tasks.lorenz.assimilation.filters import EnsembleAnalysis
from lightning_tasks.runtime.hooks import connect
from lightning_tasks.storage.migrations import upgrade
from tests.lorenz.support import QUICK_OBSERVED, WEIGHTS, daily_waves, quick_lorenz
from tests.support import as_options, quiet_trainer

SERIES = np.random.default_rng(0).normal(size=(120, 8))
SMALL = {"data.sites": 8, "data.time_step": 0.05, "data.snapshot_steps": 1}


def write_observations(values):
    times, sites = np.indices(values.shape).reshape(2, -1)
    rows = np.column_stack([(times + 1) * 0.05, sites, values.ravel()])
    np.savetxt("o.csv", rows, "%g", ",", header="time,site,value", comments="")
    return {"observations": "o.csv", "obs_sigma": 0.1, "overrides": SMALL}


@pytest.mark.parametrize("settings", [{}, {"name": "bilinear"}, {"name": "unet"}, {"init_from": WEIGHTS}])
def test_a_file_is_scaled_unless_the_weights_know_it_unscaled(settings):
    np.save("a.npy", SERIES + 280)
    connect(task := LorenzTask(**settings), LorenzDataModule("a.npy"), "fit")
    assert task.config.name == settings.get("name", "unet" if settings else "multiscale")
    assert task.spec.mean == (None if "init_from" in settings else pytest.approx([280], abs=0.1))


def test_each_system_gets_what_it_needs():
    assert Ensemble(system="two_scale").forcing == 10 and Ensemble().forcing == 8
    data = LorenzDataModule(system="kuramoto_sivashinsky", members=1, val_members=1, snapshots=2, spinup=0)
    connect(task := LorenzTask("general"), data, "fit")
    assert task.network.reach == 8


def test_the_test_split_is_not_the_validation_split():
    data = LorenzDataModule(members=2, val_members=2, sites=8)
    starts = [data.trajectories(stage).states[:, 0] for stage in ("fit", "validate", "test")]
    assert len(np.unique(np.concatenate(starts), axis=0)) == 6
    np.save("a.npy", SERIES)
    with pytest.raises(lt.InputError, match="there is no test split"):
        LorenzDataModule("a.npy").check_input("test")


def test_splits_may_share_a_snapshot_and_no_stretch():
    np.savez("a.npz", train=SERIES[:91], val=SERIES[90:])
    LorenzDataModule("a.npz").check_splits("fit")
    np.save("a.npy", SERIES[:100]), np.save("b.npy", SERIES[80:])
    with pytest.raises(lt.InputError, match=r"b\.npy: has a stretch of snapshots that is training data too"):
        LorenzDataModule("a.npy", "b.npy").check_splits("fit")


def test_a_forecast_from_one_state_is_that_from_a_series(command):
    waves = daily_waves().isel(time=slice(None, None, 2)).assign_coords(cycle=("time", np.arange(48)))
    waves.to_netcdf("a.nc"), waves.isel(time=[-1]).to_netcdf("one.nc"), waves.isel(time=-1).to_netcdf("scalar.nc")
    stages = "--stages=[{epochs: 1, lr: 0.01, data: {rollout: 2}}]"
    command("fit", "--config=lorenz-general.yaml", "--data.path=a.nc", stages, "--name=a")
    for name in ("a", "one", "scalar"):
        command("predict", "--from=runs/a", f"--data.path={name}.nc", f"--out={name}-ahead.nc")
        ahead = xarray.load_dataset(f"{name}-ahead.nc", decode_timedelta=True).isel(time=-1)
        assert (ahead.lead / np.timedelta64(1, "h")).to_numpy().tolist() == [2, 4]
        of_series = xarray.load_dataset("a-ahead.nc", decode_timedelta=True).isel(time=-1)
        xarray.testing.assert_allclose(ahead.drop_vars("cycle", errors="ignore"), of_series)
    for words, message in [
        (["predict", "--data.members=10"], "data.members: has no effect"),
        (["lorenz", "forecast", "--data.batch_size=10"], "data.batch_size: has no effect"),
        (["lorenz", "assimilate", "--model.lr=0.5"], "model.lr: has no effect"),
        (["lorenz", "assimilate", "--trainer.precision=64-true"], "trainer.precision: has no effect"),
    ]:
        assert message in command(*words, "--from=runs/a", expect=2).err


def test_observations_get_letkf_and_an_earlier_analysis_is_kept():
    truth = Ensemble(sites=8, time_step=0.05, snapshot_steps=1).attractor(1, 20)[0]
    found = lt.assimilate(out="out", **write_observations(truth + 0.1 * SERIES[:20]))
    assert isinstance(found, EnsembleAnalysis) and np.std(found.x[10:] - truth[10:]) < 0.08
    lt.assimilate(out="out", cycles=3, overrides=SMALL)
    assert np.array_equal(np.load("out/earlier-results/1/analysis.npz")["x"], found.x)
    Path("forecast.npz").write_text("mine")
    with pytest.raises(lt.InputError, match=r"would overwrite forecast\.npz"):
        lt.forecast(torch.nn.Identity(), ".")


def test_observations_in_other_units_are_refused():
    with pytest.raises(lt.InputError, match=r"about 28\d.*the model's are about"):
        lt.assimilate(**write_observations(SERIES[:3] + 283))


def test_4dvar_fails_if_it_cannot_follow_the_observations():
    guess = {"background": SERIES[0], "b_inverse": np.eye(8)}
    with pytest.raises(lt.RunFailed, match="has diverged"):
        lt.assimilate(problem=guess, method="lbfgs", iterations=3, **write_observations(3 * SERIES[:40]))


def test_updates_do_not_ruin_a_briefly_trained_surrogate():
    losses = lt.assimilate(WEIGHTS, iterations=3, update_every=1, method="line-search").update_loss
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"update_lr": 1e-4}, "update_lr: is the learning rate of the updates"),
        ({"method": "etkf", "window": 4}, "window: is for the methods"),
        ({"weights": "live"}, "weights: chooses among"),
        ({"problem": {}, "seed": 1}, "seed: nothing is drawn"),
    ],
)
def test_an_argument_without_an_effect_is_refused(options, message):
    with pytest.raises(lt.InputError, match=message):
        lt.assimilate(**options)


def test_a_misspelt_key_of_a_problem_is_refused():
    arrays = {"sites": [0], "obs": [[1.0]], "obs_sigma": 1, "b_inverse": None, "background": [0.0], "obs_evry": 4}
    with pytest.raises(lt.InputError, match="has obs_evry, which would be ignored"):
        Problem.of(arrays, "p.npz")


def test_a_checkpoint_holds_no_analysis(command):
    command("fit", "--config=lorenz-observed.yaml", *as_options(QUICK_OBSERVED), "--trainer.max_steps=1", "--name=a")
    saved = checkpoint_of("runs/a")
    made_by = saved["lightning_tasks"]["lorenz"]["analysed_by"]
    assert made_by.keys() == {"weights", "noise"} and len(made_by["weights"]) == len(saved["state_dict"])


def test_settings_of_generated_data_are_refused_beside_a_file(command):
    np.save("a.npy", SERIES)
    assert "has no effect, as it is for generated" in command("fit", *quick_lorenz("--data.path=a.npy"), expect=2).err


@pytest.mark.parametrize(
    ("trained", "kept"),
    [
        ({"sites": 4, "layout": {"columns": [*"abcd"]}}, {"state_shape": [1, 4]}),
        (
            {"layout": {"variables": "p in Pa, t in K"}, "network_args": {"shape": [3, 6], "periodic": [False, False]}},
            {"dimensions": "by_place", "variables": ["p", "t"], "periodic": [False, False], "phases": False},
        ),
    ],
)
def test_a_run_of_the_first_format_reads_its_file_as_it_did(trained, kept):
    data = {"path": "a", "phases": True}
    entry = {"format_version": 1, "task": "LorenzTask", "config": {"data": {"init_args": data}}}
    upgrade({"lightning_tasks": entry, "hyper_parameters": trained})
    assert {key: data[key] for key in kept} == kept


def test_a_task_that_is_given_as_into_gets_the_scaling_too():
    np.save("a.npy", SERIES + 280)
    sites, states = SERIES.shape[1], torch.tensor(SERIES[:3] + 280)
    trained, given = (LorenzTask(network=torch.nn.Linear(sites, sites)) for _ in range(2))
    (trainer := quiet_trainer(max_steps=1)).fit(trained, LorenzDataModule("a.npy"))
    trainer.save_checkpoint("a.ckpt")
    assert torch.equal(lt.load("a.ckpt", into=given)(states), trained(states))


@pytest.mark.parametrize(("every", "method"), [(1, "letkf"), (4, "esmda")])
def test_the_default_method_suits_how_dense_the_observations_are(every, method):
    rows = [f"{time / 20},{site},{SERIES[time, 0] + 2},1" for time in range(4) for site in range(0, 8, every)]
    Path("a.csv").write_text("\n".join(["time,site,value,error", *rows]))
    default, named = (
        lt.assimilate(observations="a.csv", method=each, overrides={"data.sites": 8}).x for each in (None, method)
    )
    assert np.array_equal(default, named)
