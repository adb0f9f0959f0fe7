"""4D-Var's options, and problems that users bring."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_tasks as lt
from lightning_tasks.lorenz import Ensemble, Problem
from lightning_tasks.lorenz.assimilation.fourdvar import Cost, golden_step
from lightning_tasks.lorenz.physical import Physical
from tests.lorenz.support import WEIGHTS, quick_lorenz, reference
from tests.support import quick_go

pytestmark = pytest.mark.slow
PROBLEM = reference("fourdvar_physical")


def test_the_twin_that_the_command_writes_is_a_problem_file(command):
    assert "to 43.424 in" in command("lorenz", "assimilate", "--physical", "--out=a b").out
    command("lorenz", "assimilate", "--physical", "--problem=a b/twin-problem.npz", "--out=again")
    first, second = np.load("a b/analysis.npz"), np.load("again/analysis.npz")
    assert first["x"].shape == (40,) and np.array_equal(first["x"], second["x"]) and (np.diff(first["cost"]) < 0).all()
    assert Path("again/analysis.png").is_file()


@pytest.mark.long
def test_cycling_reaches_the_published_error():
    analysis = lt.assimilate(cycles=300, out="out")
    assert analysis.mean_error <= 0.40 and np.load("out/analysis.npz")["x"].shape == (300, 40)


def test_a_users_observations_are_cycled_without_a_truth():
    twin = Problem.cycled_twin(8)
    analysis = lt.assimilate(problem=replace(twin, truth=None), cycles=8, window=2, out="out")
    assert analysis.error is None and np.std(analysis.x - twin.truth[1:]) < np.std(twin.obs - twin.truth[1:])


@pytest.mark.parametrize(("method", "iterations", "factor"), [("lbfgs", 1000, 1e-8), ("line-search", 5, 0.3)])
def test_the_noise_free_variant(method, iterations, factor):
    analysis, system = lt.assimilate(noise_free=True, method=method, iterations=iterations), Ensemble()
    twin = Problem.twin(noise_free=True)
    errors = system.trajectories(twin.background[None], 11)[0, 1:] - twin.truth[1:]
    assert analysis.cost[0] == pytest.approx(np.square(errors).mean(axis=1).sum())
    assert analysis.cost[-1] < factor * analysis.cost[0]


def test_updates_help_a_poor_surrogate_under_lbfgs():
    plain, updated = (lt.assimilate(WEIGHTS, iterations=12, update_every=every) for every in (None, 3))
    assert updated.physical_cost[-1] < plain.physical_cost[-1] and len(updated.update_loss) == 4


def test_an_infinite_sigma_leaves_an_observation_out():
    def cost(problem):
        return Cost(problem, Physical(Ensemble())).at(torch.tensor(problem.background))

    twin = Problem.twin()
    fewer = replace(twin, sites=twin.sites[1:], obs=twin.obs[:, 1:], obs_sigma=0.1)
    assert cost(replace(twin, obs_sigma=[math.inf] + [0.1] * 9)) == pytest.approx(cost(fewer))


def test_a_masked_observation_is_left_out():
    obs, sigma = PROBLEM["obs"].copy(), np.full(PROBLEM["obs"].shape, 0.1)
    obs[3, 2], sigma[3, 2] = -999, math.inf
    masked, told = ({"obs": np.ma.masked_equal(obs, -999)}, {"obs_sigma": sigma})
    assert np.array_equal(*(lt.assimilate(problem=PROBLEM | own, iterations=3).x for own in (masked, told)))
    with pytest.raises(lt.InputError, match="background: is not finite, or is masked"):
        Problem.of(PROBLEM | {"background": np.ma.masked_greater(PROBLEM["background"], 0)}, "p")


@given(st.floats(-3, 3), st.floats(-6, 3), st.floats(0.5, 3))
def test_a_line_search_never_raises_the_cost(minimum, log_trial, wall):
    def cost(step):
        return (step - minimum) ** 2 if step < wall else math.inf

    step = golden_step(cost, 10**log_trial)
    assert cost(step) <= cost(0) and (not 0.01 < minimum < wall or step == pytest.approx(minimum, rel=1e-5))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sites": PROBLEM["sites"] + 8}, "sites: 40 is not one of"),
        ({"sites": PROBLEM["sites"] - 3}, "sites: -1 is not one of"),
        ({"b_inverse": -PROBLEM["b_inverse"]}, "b_inverse: is not positive definite"),
        ({"b_inverse": np.triu(PROBLEM["b_inverse"])}, "b_inverse: is not symmetric"),
        ({"b_inverse": np.eye(8)}, "b_inverse: has shape (8, 8)"),
        ({"obs": PROBLEM["obs"] * np.nan}, "obs: is not finite"),
        ({"obs": PROBLEM["obs"][:, :3]}, "obs: has shape (10, 3)"),
        ({"obs": np.where(PROBLEM["obs"] > 5, -999, PROBLEM["obs"])}, "obs: holds -999, which is a fill value"),
        ({"obs_sigma": 0}, "obs_sigma: holds 0"),
        ({"truth": np.zeros(3)}, "truth: has shape"),
        ({"background": None}, "has no background"),
    ],
)
def test_a_bad_problem_is_named(command, changes, message):
    np.savez("p.npz", **{key: value for key, value in (PROBLEM | changes).items() if value is not None})
    assert f"p.npz: {message}" in command("lorenz", "assimilate", "--physical", "--problem=p.npz", expect=2).err
    assert not Path("analysis").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "either --from RUN or --physical"),
        (["--physical", "--update-every=3"], "--update-every: needs a surrogate"),
        (["--physical", "--members=5"], "--members: is for the methods"),
        (["--physical", "--data.system=two_scale"], "need its fast variables too"),
        (["--physical", "--cycles=0"], "--cycles: got 0"),
        (["--physical", "--data.time_step=1"], "data.time_step: the integration blows up"),
        ([f"--from={WEIGHTS}", "--data.sites=20"], "data.sites: the U-Net halves"),
    ],
)
def test_options_that_do_not_fit(command, options, message):
    assert message in command("lorenz", "assimilate", *options, expect=2).err


def test_another_workloads_run_is_refused(command):
    command("fit", *quick_go("--name=a", steps=1))
    assert "is a run of GoTask" in command("lorenz", "forecast", "--from=runs/a", expect=2).err


def test_weights_without_their_config_keep_their_system(command):
    command("fit", *quick_lorenz("--data.forcing=6", "--name=a"))
    expected = lt.assimilate("runs/a", iterations=2, update_every=2, update_lr=1e-30, out="first")
    for source in (lt.load("runs/a"), "first/updated.pth"):
        np.testing.assert_allclose(lt.assimilate(source, iterations=2).x, expected.x, rtol=1e-6)
    arrays = dict(np.load("first/twin-problem.npz"))
    np.testing.assert_allclose(lt.assimilate("runs/a", problem=arrays, iterations=2).x, expected.x, rtol=1e-6)

    np.savez("first/analysis.npz", **arrays)
    options = ["--from=runs/a", "--problem=first/analysis.npz", "--out=first"]
    assert "would overwrite" in command("lorenz", "assimilate", *options, expect=2).err
