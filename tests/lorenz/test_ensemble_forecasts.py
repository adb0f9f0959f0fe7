"""A surrogate's model error: how it is learnt, and the ensembles, scores and assimilations that use it."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import xarray

import lightning_tasks as lt
from lightning_tasks.lorenz.ensembles import inflation_for
from lightning_tasks.lorenz.model_error import ModelError, crps_of
from tests.lorenz.support import forced_ocean
from tests.processes import start_command

STAGES = [
    {"epochs": 1, "lr": 0.01, "data": {"rollout": 2, "epoch_windows": 8}},
    {
        "epochs": 1,
        "lr": 0.3,
        "data": {"rollout": 2, "epoch_windows": 32},
        "model": {"loss": "crps"},
        "fresh_best": True,
    },
]
ON_OCEAN = ["--config=lorenz-general.yaml", "--data.forcings=co2,wind", "--data.val_fraction=0.25"]
ON_OCEAN += ["--model.network_args={substeps: 1, width: 4}", f"--stages={json.dumps(STAGES)}"]
NOISE = 0.3


class Decay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(0.8))

    def forward(self, states):
        return self.factor * states


def red_noise(times):
    """Eight sites that decay as ``Decay`` does, and all get the same random kick."""
    kicks, states = NOISE * np.random.default_rng(times).normal(size=(times, 1)), np.zeros((times, 8))
    for time in range(1, times):
        states[time] = 0.8 * states[time - 1] + kicks[time]
    return states


@pytest.fixture(scope="module")
def red(tmp_path_factory):
    folder = tmp_path_factory.mktemp("red")
    np.savez(folder / "a.npz", train=red_noise(1000), val=red_noise(600), test=red_noise(800))
    stage = {"epochs": 1, "lr": [0.1, 0], "mode": "cos", "model": {"loss": "crps"}}
    settings = {"data.path": folder / "a.npz", "data.rollout": 3, "data.batch_size": 32, "data.epoch_windows": 3200}
    settings |= {"model.network": {"class_path": f"{__name__}.Decay"}, "data.standardize": False, "stages": [stage]}
    return lt.fit("lorenz-general.yaml", settings | {"trainer.default_root_dir": folder / "run"}).path / "config.yaml"


@pytest.fixture(scope="module")
def ocean(tmp_path_factory):
    from lightning_tasks.cli.main import main

    folder = tmp_path_factory.mktemp("ocean")
    forced_ocean().to_netcdf(folder / "a.nc")
    assert main(["fit", *ON_OCEAN, f"--data.path={folder}/a.nc", f"--trainer.default_root_dir={folder}/run"]) == 0
    return folder


def test_the_noise_has_the_size_the_pattern_and_the_memory_of_the_true_one(red):
    torch.manual_seed(0)
    task = lt.load(red.parent, into=lt.LorenzTask(network=Decay()))
    assert task.network.factor == 0.8
    members = task.ensemble(torch.zeros(1, 8), 40, 1000)[0].detach()
    expected = NOISE * np.sqrt((1 - 0.64 ** np.arange(1, 41)) / 0.36)
    np.testing.assert_allclose(members.std(0).mean(1), expected, rtol=0.15)
    assert np.corrcoef(members[:, 0].T).min() > 0.9
    assert not task.rollout(torch.zeros(1, 8), 2).any()


def test_forecasts_score_ensembles_beside_the_single_forecast(red, capsys):
    lt.forecast(red, "out", leads=5, climate_steps=8)
    scores, said = pandas.read_csv("out/scores.csv"), capsys.readouterr().out
    assert "Scores of 100 ensembles with 10 members" in said and "were scaled" not in said
    assert (scores.crps / scores.mae).to_numpy() == pytest.approx(0.5**0.5, abs=0.06)  # as for any true Gaussian
    assert (scores.spread / scores.ensemble_rmse).to_numpy() == pytest.approx(1, abs=0.2)
    assert "crps" not in lt.forecast(red, leads=2, climate_steps=8, ensemble_size=1).skill.scores.columns


def test_assimilation_takes_the_noise_as_its_model_error(red):
    """The sites move together, so eight observations make an error that the Kalman filter's equations give."""
    variance = 0
    for _ in range(30):
        variance = 1 / (1 / (0.64 * variance + NOISE**2) + 8 / 0.5**2)
    found = lt.assimilate(red, method="etkf", cycles=100, obs_sigma=0.5)
    assert np.sqrt(np.square(found.error[10:]).mean()) == pytest.approx(variance**0.5, rel=0.25)
    assert found.mean_spread == pytest.approx(variance**0.5, rel=0.25)


def test_the_inflation_makes_up_for_larger_errors_and_a_wide_ensemble_gets_no_more():
    assert inflation_for([1, 4, 0], [4, 16, 0]) == pytest.approx(2) and inflation_for([0], [0]) == 1
    error = ModelError({"shape": [500], "variables": 2}, 0, [1.0, 3.0])
    error.inflation.fill_(2)
    factors = error.factors(1.2 * torch.randn(1, 20, 1000), None)[0, 0]
    assert not factors[:500].any() and factors[500:] == pytest.approx(2, abs=0.01)


def test_the_crps_of_two_members_is_the_general_one():
    members, truth = torch.randn(3, 50), torch.randn(50)
    pairs = [crps_of(members[list(pair)], truth) for pair in ((0, 1), (0, 2), (1, 2))]
    torch.testing.assert_close(sum(pairs) / 3, crps_of(members, truth))


def test_predict_writes_members_that_do_not_depend_on_the_batch(ocean, command):
    for name, size in (("a", 100), ("b", 7)):
        command("predict", f"--from={ocean}/run", "--members=3", f"--data.val_batch_size={size}", f"--out={name}.nc")
    first, second = (xarray.load_dataset(f"{name}.nc").heat for name in "ab")
    assert first.sizes == {"time": 60, "member": 3, "lead": 2, "lat": 4, "lon": 6}
    xarray.testing.assert_allclose(first, second, rtol=1e-6)
    spread = first.isel(time=0).std("member", skipna=False)
    assert (spread.isnull() == forced_ocean().heat[0].isnull()).all() and spread.min() > 0
    assert first.isel(time=-1).isnull().all()  # the forcings end there
    assert "has no effect" in command("validate", f"--from={ocean}/run", "--model.members=3", expect=2).err


@pytest.mark.parametrize("method", ["letkf", "ienks"])
def test_a_forecast_starts_from_the_members_of_an_analysis(method, red, command):
    found = lt.assimilate(red, out="analysis", method=method, cycles=6, members=4, obs_sigma=0.01)
    np.testing.assert_allclose(found.newest.mean(0), found.x[-1], atol=1e-6)
    np.savez("wide.npz", train=np.load("analysis/ensemble.npz")["train"] + 100 * np.arange(4)[:, None, None])
    command("predict", f"--config={red}", "--data.path=wide.npz", "--members=6", "--out=a.npz")
    (forecast,) = np.load("a.npz")["forecast"]
    assert forecast[:, 0].mean(1) == pytest.approx([0, 80, 160, 240, 0, 80], abs=3)


def test_an_analysis_of_a_file_is_a_file_for_predict(ocean, command):
    lt.assimilate(ocean / "run", out="analysis", cycles=3, members=4)
    forced_ocean()[["co2", "wind"]].to_netcdf("forcings.nc")
    paths = "--data.path=[analysis/ensemble.nc, forcings.nc]"
    command("predict", f"--from={ocean}/run", paths, "--members=5", "--out=a.nc")
    heat = xarray.load_dataset("a.nc").heat
    assert heat.sizes == {"time": 1, "member": 5, "lead": 2, "lat": 4, "lon": 6} and heat[..., 0, 0].notnull().all()
    assert heat.time == xarray.load_dataset("analysis/analysis.nc").time[-1]


def test_a_surrogate_without_noise_gives_no_ensemble_until_it_has_learnt_one(command):
    np.save("a.npy", red_noise(60))
    fit = ["fit", "--config=lorenz-general.yaml", "--data.path=a.npy", "--data.rollout=2"]
    command(*fit, "--model.name=general", "--trainer.max_steps=2", "--name=a")
    assert "--stages spread" in command("predict", "--from=runs/a", "--members=3", expect=2).err
    assert not Path("runs/a/predictions.npz").exists()
    command(*fit, "--model.init_from=runs/a", "--stages=spread", "--data.epoch_windows=4", "--name=b")
    command("predict", "--from=runs/b", "--members=3")
    assert np.load("runs/b/predictions.npz")["forecast"].shape == (60, 3, 2, 8)
    torch.testing.assert_close(*(lt.load(f"runs/{name}").network.state_dict() for name in "ab"), rtol=0, atol=0)
    assert "Give one as model.init_from" in command(*fit, "--stages=spread", expect=2).err
    assert "Give model.stochastic true" in command(*fit, "--model.stochastic=false", expect=2).err


@pytest.mark.long
def test_both_stages_resume_exactly_and_are_the_same_on_two_ranks(ocean, command):
    fit = ["fit", *ON_OCEAN, f"--data.path={ocean}/a.nc"]
    for steps in (1, 2, 5, 10):
        command(*fit, "--name=resumed", f"--trainer.max_steps={steps}")
    # In float64, since SOAP's first bases hang on the rounding of sums, whose order the ranks change.
    command(*fit, "--name=one", "--trainer.precision=64-true")
    start_command(*fit, "--name=two", "--trainer.precision=64-true", "--data.batch_size=2", ranks=2).finish()
    runs = (ocean / "run", "runs/resumed", "runs/one", "runs/two")
    whole, resumed, one, two = (lt.load(f"{run}/checkpoints/last.ckpt").state_dict() for run in runs)
    assert whole["model_error.log_size"].any() and whole["model_error.inflation"] != 1
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    torch.testing.assert_close(two, one, rtol=0, atol=1e-4)


def test_each_variables_noise_starts_with_the_size_and_the_smoothness_of_its_errors():
    torch.manual_seed(0)
    smooth, rough = 1e-3 * torch.randn(200, 1).expand(-1, 32), 2 * torch.randn(200, 32)
    error = ModelError({"shape": [32], "variables": 2}, 0, [1.0, 1.0])
    error.start_like(torch.cat([smooth, rough], dim=1))
    smooth, rough = error(torch.randn(500, *error.shape), torch.zeros(500, 64), None).detach().chunk(2, dim=1)
    assert 3e-4 < smooth.std() < 1.3e-3 and rough.std() == pytest.approx(2, rel=0.1)
    assert smooth.diff().std() < 0.1 * smooth.std() and rough.diff().std() == pytest.approx(2 * 2**0.5, rel=0.1)
