"""Masks, static fields and forcings, from the file through the network to the output."""

from pathlib import Path

import numpy as np
import pytest
import torch
import xarray
from torch import nn

import lightning_tasks as lt
from lightning_tasks.datamodules import LorenzDataModule
from lightning_tasks.datamodules.lorenz import files
from lightning_tasks.runtime.hooks import connect
from lightning_tasks.storage.migrations import upgrade
from tests.lorenz.support import daily_waves, forced_ocean
from tests.processes import start_command

OCEAN = forced_ocean()
IS_SEA = OCEAN.heat[0].notnull().to_numpy().ravel()
STAGES = "--stages=[{epochs: 30, lr: [0.02, 0], mode: cos, data: {rollout: 2}}]"
FIT = ["fit", "--config=lorenz-general.yaml", "--data.path=a.nc", "--data.val_fraction=0.25", STAGES]
FIT += ["--trainer.check_val_every_n_epoch=30", "--model.network_args={reach: 1, width: 8}"]
FORCED = "--data.forcings=co2,wind"


class Recorder(nn.Conv2d):
    def forward(self, x):
        self.seen = x
        return super().forward(x)


def connected(network=None, path="a.nc", **settings):
    task, data = lt.LorenzTask(network=network), LorenzDataModule(path, rollout=2, **settings)
    connect(task, data, "fit")
    return task, data


def test_a_gridded_module_gets_each_input_as_a_standardised_channel():
    OCEAN.to_netcdf("a.nc")
    task, data = connected(Recorder(7, 1, 1), forcings="co2,wind", val_fraction=0, shuffle=False, batch_size=3)
    batch = next(iter(data.train_dataloader()))
    following = task.rollout(batch["states"][:, 0], 2, forcings=batch["forcings"])
    assert np.array_equal(following.isfinite()[2, 1], IS_SEA)
    scaled = ((OCEAN - OCEAN.mean()) / OCEAN.std()).fillna(0).broadcast_like(OCEAN.heat).transpose("time", ...)
    mask = ((IS_SEA - IS_SEA.mean()) / IS_SEA.std()).reshape(4, 6)
    expected = [scaled.depth[0], mask, scaled.co2[3], scaled.co2[4], scaled.wind[3], scaled.wind[4]]
    assert (
        np.allclose(task.network.seen[2, 1:].detach(), expected, atol=1e-4) and not task.network.seen[:, 0, 1, 2].any()
    )
    with pytest.raises(lt.InputError, match=r"forced by co2, wind.*\(N, 1 \+ leads, 25\)"):
        task(batch["states"][:, 0])


def test_a_module_gets_what_it_can_take(capsys):
    daily_waves().assign(height=lambda d: d.lat * d.lon).to_netcdf("a.nc")
    for network, channels in [(nn.Conv2d(7, 2, 1), 7), (nn.Conv2d(2, 2, 1), 2), (nn.Linear(36, 36), None)]:
        inputs = connected(network)[0].inputs
        assert (inputs.channels if inputs.is_gridded else None) == channels
        assert ("no channels for the static height" in capsys.readouterr().err) == (channels != 7)
    with pytest.raises(lt.InputError, match=r"from \(N, 7, 3, 6\) to \(N, 2, 3, 6\).* 4 for the time.* 1 for static"):
        connected(nn.Conv2d(3, 2, 1))
    with pytest.raises(lt.InputError, match="forcings: this network takes the state alone"):
        connected(nn.Linear(18, 18), forcings="p")


class Spectral(nn.Module):
    """As neuraloperator's models are: with complex weights, and with its arguments in its state dict."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4, 4), 0.5 + 0.2j))

    def forward(self, x):
        spectrum = torch.einsum("ncij,ij->nij", torch.fft.rfft2(x[:, :1]), self.weight)
        return torch.fft.irfft2(spectrum[:, None] @ torch.eye(4, dtype=torch.cfloat), x.shape[2:])

    def state_dict(self, **options):
        state = super().state_dict(**options)
        state["_metadata"] = {"non_linearity": nn.functional.gelu}
        return state


def test_a_fourier_operator_is_saved_safely_and_assimilates():
    OCEAN.heat.to_netcdf("a.nc")
    task = connected(Spectral())[0]
    assert [*task.state_dict()] == ["network.weight"]
    torch.save(task.exportable().weights, "a.pth"), lt.LorenzTask(network=Spectral(), init_from="a.pth")
    analysis = lt.assimilate(task, cycles=2, members=6, overrides={"data.path": "a.nc"})
    assert analysis.error[-1] < analysis.forecast_error[-1]


def test_the_loss_and_the_statistics_are_of_the_sea_and_the_loss_goes_by_area():
    OCEAN.heat.fillna(1e20).to_netcdf("a.nc")
    task, data = connected(nn.Identity(), val_fraction=0.25)
    training, held_out = OCEAN.heat[:45], OCEAN.heat[45:]
    assert (*task.spec.mean, *task.spec.std) == pytest.approx((float(training.mean()), float(training.std())))
    misses = (held_out.diff("time")[:-1] / training.std()) ** 2
    sums, count = task.score_batch(next(iter(data.val_dataloader())))
    by_area = misses.weighted(np.cos(np.radians(OCEAN.lat))).mean()
    assert float(sums["mse_lead_1"]) / count == pytest.approx(float(by_area), rel=1e-4)


def test_forcings_come_from_other_files_and_from_the_disk_alike(monkeypatch):
    OCEAN.to_netcdf("a.nc"), Path("out").mkdir()
    OCEAN[["heat", "wind", "depth"]].to_netcdf("out/ocean.nc")
    forced_ocean().co2.resample(time="12h").ffill().to_netcdf("out/co2.nc")

    def served(path):
        data = LorenzDataModule(path, forcings=["co2", "wind"], rollout=2, seed=0, phases=False)
        loaders = data.train_dataloader(), data.val_dataloader(), data.predict_dataloader()
        return torch.cat([batch[key].flatten() for each in loaders for batch in each for key in ("states", "forcings")])

    expected = served("a.nc")
    monkeypatch.setattr(files, "MOST_LOADED_VALUES", 1000)
    torch.testing.assert_close(served("out"), expected, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"forcings": "co"}, "Did you mean co2"),
        ({}, "co2 in out is not along.*data.forcings|has heat at other times"),
        ({"forcings": "co2"}, "has no co2 at the state's time number 50"),
        ({"forcings": "co2", "static": "dept"}, "Did you mean depth"),
        ({"forcings": "co2", "variables": "co2"}, "among the variables too"),
    ],
)
def test_inputs_that_cannot_be_had_are_named(settings, message):
    Path("out").mkdir(), OCEAN[["heat", "depth"]].to_netcdf("out/a.nc"), OCEAN.co2[:50].to_netcdf("out/b.nc")
    with pytest.raises(lt.InputError, match=message):
        connected(path="out", **settings)


def test_one_state_that_is_cut_from_the_file_keeps_its_static_field_apart():
    OCEAN[["heat", "depth"]].to_netcdf("a.nc"), OCEAN[["heat", "depth"]].isel(time=9).to_netcdf("today.nc")
    task, today = connected()[0], LorenzDataModule("today.nc")
    connect(task, today, "predict")
    assert list(today.trajectories("predict").layout.static) == ["depth"]


def test_observations_alone_come_with_static_fields_and_no_mask():
    OCEAN[["heat", "depth"]].isel(time=slice(20)).to_netcdf("a.nc")
    settings = {"data.path": "a.nc", "data.obs_sigma": 0.1, "data.val_fraction": 0.3, "data.filter_members": 4}
    run = lt.fit("lorenz-observed.yaml", settings | {"stages": None, "data.rollout": 2, "trainer.max_steps": 2})
    task = lt.load(run.path)
    assert task.inputs.static_names == ["depth"] and task.inputs.has_value is None and task.network.head.weight.any()


def test_a_tables_column_may_be_a_forcing():
    values = np.random.default_rng(0).normal(size=(30, 3)).round(3)
    np.savetxt("a.csv", values, "%g", ",", header="prey,rain (mm),hunters", comments="")
    task, data = connected(path="a.csv", forcings="rain", shuffle=False)
    batch = next(iter(data.train_dataloader()))
    assert np.allclose(batch["states"][1], values[1:4, ::2]) and np.allclose(batch["forcings"][1], values[1:4, 1:2])
    assert task.network.inputs == 2


def test_a_stored_run_keeps_its_rectangle_and_gets_no_static_fields():
    data = {"path": "a.nc", "variables": ["heat"]}
    entry = {
        "format_version": 2,
        "task": "LorenzTask",
        "config": {"data": {"init_args": data}, "model": {"init_args": {}}},
    }
    upgrade({"lightning_tasks": entry, "hyper_parameters": {"layout": {"variables": "heat in K"}}})
    OCEAN.fillna(280).to_netcdf("a.nc")
    connect(task := lt.LorenzTask("general"), LorenzDataModule(**data), "fit")
    assert task.spec.network_inputs is None and task.spec.network_args.keys() == {
        "bound",
        "shape",
        "periodic",
        "variables",
    }


@pytest.mark.slow
def test_a_forced_ocean_goes_through_every_command(command):
    OCEAN.to_netcdf("a.nc")
    command(*FIT, FORCED, "--name=a")
    scores = lt.forecast("runs/a", leads=3, climate_steps=8).skill.scores.columns
    # Without its forcings no forecast could err by less than their part of a step, which is 0.71.
    assert scores["rmse"].max() < 0.71 / 2 and scores["acc"].min() > 0.9

    OCEAN.isel(time=slice(50, 54)).assign(heat=OCEAN.heat[50:51]).drop_vars("depth").to_netcdf("today.nc")
    said = command("predict", "--from=runs/a", "--data.path=today.nc", "--data.rollout=4", "--out=next.nc").err
    following = xarray.load_dataset("next.nc", decode_timedelta=False).heat.to_numpy()[0]
    assert "past the forcings' last time" in said and "blow up" not in said and np.isnan(following[3]).all()
    assert np.array_equal(np.isnan(following[:3]), OCEAN.heat[51:54].isnull())
    assert np.nanstd(following[:3] - OCEAN.heat[51:54]) < 0.71 / 2
    OCEAN.assign(depth=-OCEAN.depth).to_netcdf("b.nc")
    assert "its static field depth" in command("predict", "--from=runs/a", "--data.path=b.nc", expect=2).err

    OCEAN.heat[45:].fillna(280).isel(lon=[0, 2, 4]).to_netcdf("seen.nc")
    options = ["--from=runs/a", "--observations=seen.nc", "--obs-sigma=0.1", "--members=8", "--radius-km=3000"]
    assert "15 observations where the model has no value" in command("lorenz", "assimilate", *options).err
    analysis = xarray.load_dataset("runs/a/analysis/analysis.nc")
    assert (
        analysis.heat_spread.isnull().equals(OCEAN.heat[45:].isnull()) and (analysis.heat - OCEAN.heat)[5:].std() < 0.3
    )
    for method in ("letkf", "esmda", "hybrid", "lbfgs"):
        twin = lt.assimilate("runs/a", method=method, cycles=3, iterations=None if method in ("letkf", "esmda") else 3)
        misses = (twin.x - OCEAN.heat[46:49].to_numpy().reshape(3, -1))[:, IS_SEA]
        assert np.isnan(twin.x[:, ~IS_SEA]).all() and twin.error == pytest.approx(np.square(misses).mean(axis=1) ** 0.5)


@pytest.mark.long
def test_an_export_takes_the_forcings_and_knows_the_rest(command):
    OCEAN.to_netcdf("a.nc")
    command(*FIT, FORCED, "--name=a", "--trainer.max_steps=3")
    batch = next(iter(LorenzDataModule("a.nc", forcings="co2,wind", rollout=1, batch_size=3).train_dataloader()))
    states, forcings = batch["states"][:, 0], batch["forcings"]
    expected = lt.load("runs/a")(states, forcings=forcings)
    exported = torch.export.load(lt.export("runs/a", "a.pt2")).module()
    again = lt.LorenzTask(init_from=lt.export("runs/a", "a.safetensors")).eval()
    for found in (exported(states, forcings), again(states, forcings=forcings)):
        torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.long
def test_a_forced_ocean_resumes_exactly_and_is_the_same_on_two_ranks_and_compiled(command):
    OCEAN.to_netcdf("a.nc")
    fit = [*FIT, FORCED, "--model.name=general"]
    command(*fit, "--name=whole", "--trainer.max_steps=5")
    for steps in (2, 5):
        command(*fit, "--name=resumed", f"--trainer.max_steps={steps}")
    start_command(*fit, "--name=ranks", "--trainer.max_steps=5", "--data.batch_size=2", ranks=2).finish()
    assert "Step: compiled" in " ".join(
        command(*fit, "--name=compiled", "--trainer.max_steps=5", "--compile=true").out.split()
    )
    whole, resumed, *others = (
        lt.load(f"runs/{name}/checkpoints/last.ckpt").state_dict() for name in ("whole", "resumed", "ranks", "compiled")
    )
    assert whole["network.head.weight"].any()
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    for other in others:  # whose sums are in another order
        torch.testing.assert_close(other, whole, rtol=0, atol=1e-4)
