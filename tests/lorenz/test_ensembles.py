"""The ensemble methods, against the Kalman filter's formulas and DAPPER's published errors."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_tasks as lt
from lightning_tasks.datamodules.lorenz.grid import Grid
from lightning_tasks.lorenz import Ensemble, Problem
from lightning_tasks.lorenz.assimilation import cycles as cycling
from lightning_tasks.lorenz.assimilation.esmda import signal_fraction
from lightning_tasks.lorenz.assimilation.transform import Taper, Transform, anomalies, evidence, gaspari_cohn, rotated
from lightning_tasks.lorenz.model_error import crps_of

DAPPERS_STEP = {"data.time_step": 0.05, "data.snapshot_steps": 1}
SYSTEM = Ensemble(time_step=0.05, snapshot_steps=1)


def assimilate(source=None, **options):
    return lt.assimilate(source, overrides=DAPPERS_STEP, **options)


def test_the_taper_has_the_values_of_gaspari_and_cohn():
    assert gaspari_cohn(np.array([0, 0.5, 1, 1.5, 2, 3])) == pytest.approx([1, 263 / 384, 5 / 24, 19 / 1152, 0, 0])


@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=2),
    periodic=st.booleans(),
    variables=st.integers(1, 2),
    radius=st.sampled_from([None, 0.7, 1.5, 4]),
)
def test_each_point_gets_the_kalman_filters_analysis_of_its_tapered_observations(shape, periodic, variables, radius):
    grid, draws = Grid(shape, periodic, variables), np.random.default_rng(0)
    members, sites, obs = draws.normal(size=(5, grid.sites)), draws.integers(grid.sites, size=4), draws.normal(size=4)
    tensor, taper = torch.tensor(members), radius and Taper(grid, 5, radius, "cpu")
    found = evidence(
        anomalies(tensor[:, sites]),
        torch.tensor(obs) - tensor[:, sites].mean(0),
        torch.ones(4).double(),
        taper,
        torch.tensor(sites),
    )
    analysis = rotated(Transform.of(found)(tensor), draws).numpy()
    covariance, places = np.atleast_2d(np.cov(members.T)), np.indices([variables, *shape])[1:].reshape(len(shape), -1).T
    for site, place in enumerate(places):
        distances = abs(places[sites] - place)
        distances = np.minimum(distances, shape - distances) if periodic else distances
        weights = gaspari_cohn(distances / radius).prod(axis=1) if radius else np.ones(4)
        gain = (
            covariance[site, sites]
            @ np.linalg.inv(np.eye(4) + weights[:, None] * covariance[sites][:, sites])
            * weights
        )
        assert analysis[:, site].mean() == pytest.approx(
            members[:, site].mean() + gain @ (obs - members[:, sites].mean(0))
        )
        assert analysis[:, site].var(ddof=1) == pytest.approx(covariance[site, site] - gain @ covariance[sites, site])


def test_two_halves_of_the_evidence_make_the_whole_analysis():
    def analysed(members, share):
        predicted = members[:, :3]
        found = evidence(anomalies(predicted), 1 - predicted.mean(0), torch.tensor([0.5, 1, 3]))
        return Transform.of(found, share=share)(members)

    members = torch.tensor(np.random.default_rng(0).normal(size=(6, 5)))
    whole, halves = analysed(members, 1), analysed(analysed(members, 0.5), 0.5)
    assert torch.allclose(halves.mean(0), whole.mean(0)) and torch.allclose(halves.T.cov(), whole.T.cov())


def test_the_crps_of_few_members_is_that_of_their_distribution():
    members = torch.tensor(np.random.default_rng(0).normal(size=(4, 50_000)))
    assert crps_of(members, torch.zeros(50_000)).mean() == pytest.approx((2**0.5 - 1) / np.pi**0.5, abs=0.003)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "members", "every", "cycles", "limit"),
    [
        ("etkf", 24, 1, 1100, 0.19),
        ("letkf", 7, 1, 1100, 0.23),
        ("esmda", 7, 1, 1100, 0.23),
        ("ienks", 20, 4, 400, 0.31),
        ("hybrid", 10, 4, 70, 0.37),
    ],
)
def test_the_published_errors_are_reached_with_honest_error_bars(method, members, every, cycles, limit):
    found = assimilate(method=method, members=members, obs_every=every, cycles=cycles)
    assert found.mean_error <= limit and found.mean_spread == pytest.approx(found.mean_error, rel=0.2)
    assert found.mean_crps < 0.6 * found.mean_error and not found.diverged.any()
    assert found.rank_histogram.max() < 2 * found.rank_histogram.min()


def test_unrelated_values_get_no_weight_and_related_ones_nearly_all():
    first, noise = torch.tensor(np.random.default_rng(0).normal(size=(2, 20_000, 10, 1)))
    first, second = (anomalies(values) for values in (first, first * torch.tensor([0, 5]) + noise))
    found = signal_fraction(torch.cosine_similarity(first, second, dim=1).square().mean(0), 10)
    assert found.tolist() == pytest.approx([0, 1], abs=0.03)


@pytest.mark.slow
def test_esmda_is_well_ahead_of_a_tuned_letkf_where_observations_are_sparse():
    twin = Problem.cycled_twin(600, SYSTEM, every=3)
    problem = replace(twin, sites=twin.sites[::4], obs=twin.obs[:, ::4], obs_sigma=1.0)
    found = assimilate(problem=problem, method="esmda", members=10)
    assert found.mean_error < 0.9 * 2.02 and found.mean_spread == pytest.approx(found.mean_error, rel=0.2)


def test_esmda_refuses_two_members_and_too_many_pairs():
    with pytest.raises(lt.InputError, match="members: two members"):
        assimilate(method="esmda", members=2, cycles=1)
    problem = Problem(np.arange(5001), np.zeros((1, 5001)), 1, None, np.zeros(5001), ensemble=np.eye(2, 5001))
    with pytest.raises(lt.InputError, match="limit of 25,000,000"):
        assimilate(problem=problem, method="esmda")


def test_divergence_is_told_without_the_truth(capsys):
    problem = replace(Problem.cycled_twin(150, SYSTEM, every=1), truth=None)
    good = assimilate(problem=problem, method="letkf", members=7)
    assert "diverged" not in capsys.readouterr().err and good.rank_histogram.max() < 1.3 * good.rank_histogram.min()
    assert good.mean_crps == pytest.approx(1.03 / np.pi**0.5, rel=0.05)
    with pytest.raises(lt.RunFailed, match="diverged"):
        assimilate(problem=problem, method="etkf", members=4, out="out")
    assert np.load("out/analysis.npz")["innovation_ratio"][-1] > 2


def test_inflation_takes_up_a_wrong_model():
    problem = Problem.cycled_twin(400, replace(SYSTEM, forcing=10), every=1)
    found = assimilate(problem=problem, method="letkf", members=10)
    assert found.inflation[-1] > 1.2 and found.error[200:].mean() < 1  # that of the observations


@pytest.mark.parametrize(("method", "members"), [("etkf", 24), ("letkf", 7), ("esmda", 7)])
def test_sparse_and_precise_observations_do_not_blow_up_a_start_from_the_climate(method, members):
    climate, twin = SYSTEM.attractor(200, 1)[1:, 0], Problem.cycled_twin(200, SYSTEM, every=1, sigma=0.3, fraction=0.2)
    problem = replace(twin, background=climate.mean(axis=0), ensemble=climate)
    assert assimilate(problem=problem, method=method, members=members).error[150:].mean() < 0.3


@pytest.mark.parametrize("method", ["etkf", "esmda"])
def test_a_surrogates_errors_are_scaled_up_where_new_data_is_harder(method):
    steps = np.random.default_rng(0).normal(size=(400, 8)) * np.repeat([0.1, 0.3], 200)[:, None]
    np.save("walk.npy", steps.cumsum(axis=0))
    settings = {"data.path": "walk.npy", "data.val_fraction": 0.5}
    found = lt.assimilate(torch.nn.Identity(), method=method, obs_sigma=0.3, overrides=settings)
    assert found.mean_spread == pytest.approx(found.mean_error, rel=0.15) and found.mean_error < 0.27


def test_where_nothing_is_observed_the_spread_stays():
    twin = Problem.cycled_twin(100, SYSTEM, every=1)
    sigma = np.where((np.arange(40) < 3) | (np.arange(100)[:, None] < 20), 0.1, np.inf)
    found = assimilate(torch.nn.Identity(), problem=replace(twin, obs_sigma=sigma), method="letkf", members=5, radius=1)
    assert found.x_std[-1, 10:30] == pytest.approx(found.x_std[20, 10:30])


@pytest.mark.parametrize("method", ["lbfgs", "etkf", "letkf", "ienks", "esmda"])
def test_any_differentiable_operator(method):
    def operator(states):
        return torch.cat([states + states.roll(1, -1), (states / 4).tanh()], dim=1)

    twin = Problem.cycled_twin(15, SYSTEM, every=1)
    obs = operator(torch.tensor(twin.truth[1:])).numpy() + 0.1 * np.random.default_rng(0).normal(size=(15, 80))
    problem = replace(twin, sites=np.arange(80) % 40, obs=obs, obs_sigma=0.1, operator=operator)
    options = {"cycles": 15} if method == "lbfgs" else {"members": 41}
    assert assimilate(problem=problem, method=method, **options).error[-1] < 0.15
    with pytest.raises(lt.InputError, match=r"operator: turns \(1, 40\) into \(1, 40\)"):
        assimilate(problem=replace(problem, operator=torch.tanh), method=method, out="out", **options)


@pytest.mark.parametrize(
    "options", [{"method": "letkf", "members": 4}, {"method": "ienks"}, {"method": "esmda"}, {"iterations": 2}], ids=str
)
def test_a_stopped_cycle_resumes_to_the_same_bits(options, monkeypatch, capsys):
    def stop(done):
        if done == 6:
            raise error

    unbroken = assimilate(cycles=9, **options)
    for error in (KeyboardInterrupt, SystemExit):  # the second stands for a kill, which leaves the last save
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(cycling, "Heartbeat", lambda *_: stop)
            patch.setattr(cycling, "SECONDS_BETWEEN_SAVES", 0 if error is SystemExit else 99)
            assimilate(cycles=9, out="out", **options)
        assimilate(cycles=9, out="out", seed=1, **options)
        assert "Resuming" not in capsys.readouterr().out
        assert np.array_equal(assimilate(cycles=9, out="out", **options).x, unbroken.x)
        assert f"after cycle {5 if error is SystemExit else 6}." in capsys.readouterr().out
        assert not list(Path("out").glob("progress*"))


def test_a_model_that_blows_up_fails_the_run():
    twin = Problem.cycled_twin(20, SYSTEM)
    with pytest.raises(lt.RunFailed, match="blows up in cycle"):
        assimilate(problem=replace(twin, obs=twin.obs * 1e4), method="etkf")
