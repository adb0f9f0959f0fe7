"""A grid's waves, the network that reads them, and its optimiser."""

import copy

import numpy as np
import pytest
import torch

import lightning_tasks as lt
from lightning_tasks.components.soap import Soap
from lightning_tasks.datamodules import LorenzDataModule
from lightning_tasks.datamodules.lorenz.grid import Grid
from lightning_tasks.lorenz.general import General
from lightning_tasks.lorenz.waves import Waves
from lightning_tasks.runtime.hooks import connect
from lightning_tasks.runtime.loader import Slot
from tests.lorenz.support import forced_ocean
from tests.support import quiet_trainer


def kinds_of(waves, field):
    """The field and its slopes, as the waves give them back."""
    found = waves.analyse(torch.tensor(field, dtype=torch.float32).reshape(1, 1, -1))
    return [waves.synthesise(found, kind).view(field.shape).numpy() for kind in range(waves.kinds)]


@pytest.mark.parametrize("seed", range(12))
def test_all_waves_together_give_back_any_field(seed):
    draws = np.random.default_rng(seed)
    shape = draws.integers(1, 9, size=1 + seed % 2).tolist()
    field = draws.normal(size=shape)
    waves = Waves(Grid(shape, (draws.random(len(shape)) < 0.5).tolist()), 4)
    np.testing.assert_allclose(kinds_of(waves, field)[0], field, atol=1e-5)


def test_slopes_are_per_point_and_short_waves_are_cut():
    y, x = np.ogrid[:6, :10]
    along_y, along_x = np.pi * (y + 0.5) / 3, np.pi * x / 5 + 1
    field = np.cos(along_y) * np.sin(along_x)
    expected = field, np.cos(along_y) * np.cos(along_x) * np.pi / 5, -np.sin(along_y) * np.sin(along_x) * np.pi / 3
    found = kinds_of(Waves(Grid([6, 10], [False, True]), 2), field + np.cos(3 * along_x))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("latitudes", [np.linspace(90, -90, 9), np.arange(-78.75, 90, 22.5)])
def test_on_a_globe_the_slopes_point_east_and_north_also_at_the_poles(latitudes, axis):
    north, east = np.radians(latitudes)[:, None], np.arange(16) * np.pi / 8
    field = np.cos(north) * np.cos(east) * np.sin(north)
    slopes = -np.sin(east) * np.sin(north), np.cos(east) * np.cos(2 * north)
    field, *slopes = (each.swapaxes(0, axis) for each in (field, *slopes))
    grid = Grid(field.shape, [bool(axis), not axis], 1, latitudes.tolist(), axis)
    found = kinds_of(Waves(grid, 64), np.ascontiguousarray(field))
    np.testing.assert_allclose(found, [field, *np.multiply(slopes, np.pi / 8)], atol=2e-4)


def test_the_multiscale_network_starts_as_the_identity_and_is_alike_all_over_a_torus():
    torch.manual_seed(0)
    network, states = General(shape=[6, 7], variables=2, reach=1, modes=3), torch.randn(3, 2, 6, 7)
    assert torch.equal(network(states.flatten(1)), states.flatten(1))
    for name, weight in network.named_parameters():
        torch.nn.init.normal_(weight, std=0.1 * (name != "source"))
    moved, still = (network(each.flatten(1)).view_as(states) for each in (states.roll((2, 3), (2, 3)), states))
    assert (still - states).abs().mean() > 0.01
    torch.testing.assert_close(moved, still.roll((2, 3), (2, 3)))


def test_it_learns_what_no_neighbour_can_tell():
    """Each site takes on the value that lies half-way round the ring."""
    states = [np.random.default_rng(0).normal(size=(60, 16))]
    np.save("a.npy", np.stack([*states, 0.8 * states[0] + 0.2 * np.roll(states[0], 8, 1)], axis=1))
    errors = {}
    for name in ("multiscale", "general"):
        torch.manual_seed(0)
        task = lt.LorenzTask(name, {"substeps": 1}, lr=0.01)
        trainer = quiet_trainer(max_epochs=40, check_val_every_n_epoch=40)
        trainer.fit(task, LorenzDataModule("a.npy", rollout=1, batch_size=18))
        errors[name] = trainer.callback_metrics["val/loss"]
    assert errors["multiscale"] < 0.1 * errors["general"]


def test_its_size_and_its_units_follow_the_data():
    draws = np.random.default_rng(0)
    slow = np.cumsum(draws.normal(size=(400, 1, 4)) / 30, axis=0)
    np.save("a.npy", np.concatenate([slow, draws.normal(size=(400, 5, 4))], axis=1).reshape(400, -1))
    connect(task := lt.LorenzTask(), LorenzDataModule("a.npy", state_shape=[6, 4]), "fit")
    assert task.spec.network_args["width"] == 24
    expected = [1 / 30 / slow[:360].std(), *[2**0.5] * 5]
    assert task.spec.network_args["changes"] == pytest.approx(expected, rel=0.15)


@pytest.mark.long
def test_its_exports_step_as_it_does(command):
    onnxruntime = pytest.importorskip("onnxruntime")
    forced_ocean().drop_vars(["co2", "wind"]).to_netcdf("a.nc")
    run = lt.fit("lorenz-general.yaml", {"data.path": "a.nc", "data.rollout": 2, "trainer.max_steps": 3})
    task, states = lt.load(run.path), 280 + torch.randn(5, 24)
    for suffix in ("pt2", "onnx"):
        command("export", f"--from={run.path}", f"--out=a.{suffix}")
    (found,) = onnxruntime.InferenceSession("a.onnx").run(None, {"states": states.numpy()})
    for each in (torch.tensor(found), torch.export.load("a.pt2").module()(states)):
        torch.testing.assert_close(each, task(states), equal_nan=True)


@pytest.mark.parametrize("count", [7, 50])
def test_an_epoch_of_a_given_length_draws_its_windows_anew_and_alike_on_two_ranks(count):
    np.save("a.npy", np.arange(21.0)[:, None] + np.arange(4) / 10)

    def starts(epoch, ranks):
        data = LorenzDataModule("a.npy", rollout=1, val_fraction=0, batch_size=4 // ranks, epoch_windows=count, seed=0)
        batches = data.train_dataloader().batches
        slots = [Slot(epoch, index, rank, ranks) for index in range(batches.count(ranks)) for rank in range(ranks)]
        return torch.cat([batches.make(slot)[:, 0, 0] for slot in slots]).tolist()

    first = starts(0, 1)
    assert len(first) == count + -count % 4 and len(set(first)) == min(len(first), 20)
    assert first == starts(0, 2) != starts(1, 1)


def fitted(create, steps, state=None):
    """Solve for a matrix through inputs whose sizes span three orders of magnitude, along no axis."""
    torch.manual_seed(0)
    inputs = torch.logspace(0, -3, 8)[:, None] * torch.linalg.qr(torch.randn(8, 8)).Q
    truth, weight = torch.randn(8, 3), torch.zeros(8, 3, requires_grad=True)
    optimizer = create([weight], 0.1)
    if state is not None:
        weight.data, _ = state[0].clone(), optimizer.load_state_dict(copy.deepcopy(state[1]))
    for step in steps:
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 300)
        optimizer.zero_grad()
        (inputs @ (weight - truth)).square().sum().backward()
        optimizer.step()
    return float((weight.detach() - truth).norm()), (weight.detach(), optimizer.state_dict())


def test_soap_is_not_held_back_by_conditioning_and_resumes_exactly():
    error, (weight, _) = fitted(Soap, range(300))
    assert error < 0.1 * fitted(torch.optim.Adam, range(300))[0]
    assert torch.equal(fitted(Soap, range(33, 300), fitted(Soap, range(33))[1])[1][0], weight)
