"""The other systems, and the network that knows none of them."""

import numpy as np
import pytest
import torch

import lightning_tasks as lt
from lightning_tasks.datamodules.lorenz import dynamics as equations
from lightning_tasks.lorenz import Ensemble
from lightning_tasks.lorenz.general import General
from lightning_tasks.lorenz.physical import Physical
from lightning_tasks.lorenz.skill import lyapunov_exponents
from tests.lorenz.support import QUICK_OBSERVED

pytestmark = pytest.mark.slow


def tendency_of(step, state, forcing=8):
    return ((step(torch.tensor(state), forcing, 1e-8) - torch.tensor(state)) / 1e-8).numpy()


def test_the_tendencies_are_the_published_ones():
    assert tendency_of(equations.lorenz63, np.array([1.0, 2, 3])) == pytest.approx([10, 23, -6], rel=1e-5)
    x, y = np.split(state := np.random.default_rng(0).normal(size=44), [4])
    slow = [x[k - 1] * (x[(k + 1) % 4] - x[k - 2]) - x[k] + 8 - y[10 * k : 10 * k + 10].sum() for k in range(4)]
    fast = [-100 * y[(j + 1) % 40] * (y[(j + 2) % 40] - y[j - 1]) - 10 * y[j] + x[j // 10] for j in range(40)]
    assert tendency_of(equations.two_scale, state) == pytest.approx(slow + fast, abs=2e-3)
    angles = np.arange(40) * 2 * np.pi / 40
    wanted = -2 * np.sin(2 * angles) * np.cos(2 * angles) + (4 - 16 * (2 * np.pi / 22) ** 2) * np.sin(2 * angles)
    assert tendency_of(equations.kuramoto_sivashinsky, np.sin(2 * angles)) == pytest.approx(wanted, abs=1e-5)


def test_lorenz63_has_its_known_exponents():
    system = Ensemble(system="lorenz63")
    exponents = lyapunov_exponents(Physical(system), system.attractor(40, 300)) / system.interval
    assert exponents == pytest.approx([0.906, 0, -14.57], abs=0.05)


@pytest.mark.parametrize("system", ["lorenz63", "kuramoto_sivashinsky"])
def test_a_filter_follows_them(system):
    found = lt.assimilate(method="etkf", cycles=60, obs_every=2, overrides={"data.system": system})
    assert found.mean_error < 0.5 and not found.diverged.any()


@pytest.mark.parametrize("periodic", [True, [False, True]])
def test_the_general_network_is_alike_along_a_periodic_dimension(periodic):
    torch.manual_seed(0)
    network, states = General(shape=[4, 6], periodic=periodic, variables=2), torch.randn(3, 2, 4, 6)
    assert torch.equal(network(states.flatten(1)), states.flatten(1))
    torch.nn.init.normal_(network.head.weight, std=0.1)

    def is_alike(dimension):
        first, second = (network(own.flatten(1)).view_as(states) for own in (states, states.roll(1, dimension)))
        return torch.allclose(first.roll(1, dimension), second, atol=1e-5)

    assert is_alike(3) and is_alike(2) == (periodic is True)


def test_it_learns_lorenz63_well_enough_to_assimilate(command):
    settings = {"data.system": "lorenz63", "data.members": 20, "data.snapshots": 30, "data.spinup": 1000}
    settings |= {"data.batch_size": 64, "stages": "[{epochs: 30, lr: [0.02, 0], mode: cos, data: {rollout: 1}}]"}
    run = lt.fit("lorenz-general.yaml", settings | {"trainer.check_val_every_n_epoch": 30})
    printed = command("lorenz", "assimilate", f"--from={run.path}", "--method=etkf", "--cycles=80").out
    assert np.load(run.path / "analysis/analysis.npz")["error"][8:].mean() < 0.6 and "Analysis of z: RMSE" in printed


def test_of_two_scales_only_the_slow_one_is_learnt():
    settings = {"data.system": "two_scale", "data.sites": 4, "data.members": 2, "data.val_members": 1, "data.spinup": 0}
    run = lt.fit("lorenz-general.yaml", settings | {"data.snapshots": 12, "trainer.max_steps": 1})
    assert lt.load(run.path).spec.sites == 4 and lt.load(run.path)(torch.zeros(1, 4)).shape == (1, 4)


def test_observations_alone_teach_a_surrogate():
    settings = {"data.sites": 10, "data.members": 30, "data.snapshots": 30, "data.val_members": 2, "data.spinup": 300}
    stages = "[{epochs: 7, lr: 0.01, data: {rollout: 1, passes: 3}}]"
    run = lt.fit(
        "lorenz-observed.yaml",
        QUICK_OBSERVED | settings | {"data.filter_members": 8, "data.batch_size": 64, "stages": stages},
    )
    truth = torch.tensor(Ensemble(sites=10).attractor(50, 5))
    error, persistence = (
        (own - truth[:, 4]).square().mean() for own in (lt.load(run.path).rollout(truth[:, 0], 4)[:, 3], truth[:, 0])
    )
    assert error < persistence / 16
