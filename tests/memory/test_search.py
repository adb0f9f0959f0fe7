"""The networks' options, the selection rules and CMA-ES, beyond what the reference values hold."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lightning_tasks import InputError
from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.memory import Design, FullCache, MemoryPolicy, evicting
from lightning_tasks.memory.cache.attention import use_our_attention
from lightning_tasks.memory.cache.measures import RunningStats, over_layers
from lightning_tasks.memory.cma import CMA, Constants
from lightning_tasks.memory.evaluator import shard_of
from lightning_tasks.memory.evolved.network import Layout, Scorer, recency_features
from lightning_tasks.memory.rollout import Request, Runner
from tests.memory.support import random_model, random_policy, random_tokens


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, 4172),
        ({"scorer": "mlp"}, 676),
        ({"bam_multiplies": False}, 4172 - 33 * 25),
        ({"bam_bias": False, "mlp_bias": False}, 2400 + 1600 + 25),
        ({"learned_ema": True, "selection": "learned_threshold"}, 4174),
        ({"scorer": "mlp", "sharing": "per_layer"}, 3 * 676),
        ({"scorer": "mlp", "sharing": "per_head", "learned_ema": True, "shared_parts": ["features"]}, 6 * 676 + 1),
    ],
)
def test_sizes(settings, size):
    assert Layout(Design(**settings), 3, 2).size == size


def test_unshared_blocks_are_by_layer_then_head_and_the_shared_parts_come_last():
    settings = {"scorer": "mlp", "mlp_depth": 1, "learned_ema": True, "selection": "learned_threshold"}
    layout = Layout(Design(**settings, sharing="per_head", shared_parts=["selection"]), 3, 2)
    weights = layout.weights(torch.arange(layout.size)[None], 1)
    assert weights["ema"].flatten().tolist() == [2 * 27, 3 * 27]
    assert weights["mlp0"][0, 1].flatten().tolist() == list(range(3 * 27 + 1, 3 * 27 + 26))
    assert weights["threshold"].item() == 6 * 27
    start = layout.weights(layout.initial()[None], 2)
    assert (start["ema"].sigmoid()[0, 1].item(), start["threshold"].exp().item()) == pytest.approx((0.99, 2**-11))


def test_every_layer_of_a_deep_mlp_counts():
    vector, x = torch.randn(2 * 650 + 26) / 5, torch.randn(1, 7, 25)
    hidden = x
    for block in vector[:1300].view(2, 650):
        hidden = hidden + (hidden @ block[:625].view(25, 25) + block[625:]).tanh()
    scorer = Scorer(Layout(Design(scorer="mlp", mlp_depth=3, mlp_activation="tanh")), vector)
    assert_close(scorer(x), hidden @ vector[1300:-1] + vector[-1])


@pytest.mark.parametrize(("mask", "moved"), [("backward", [0, 1, 2]), ("forward", [2, 3, 4]), ("none", range(5))])
def test_whom_a_token_is_seen_by(mask, moved):
    scorer, x = Scorer(Layout(Design(bam_mask=mask, bam_heads=2)), torch.randn(4172) / 10), torch.randn(1, 5, 25)
    changed = x.index_add(1, torch.tensor([2]), torch.ones(1, 1, 25))
    assert (scorer(x) != scorer(changed))[0].nonzero().flatten().tolist() == list(moved)


def test_ages_have_no_upper_limit():
    assert recency_features(torch.tensor([100_000]), 8)[0, 4].item() == pytest.approx(np.cos(100_000), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "bias", "share"),
    [
        ({"selection": "probabilistic", "temperature": 2.0}, -2.0, 1 / (1 + np.e)),
        ({"threshold_shift": 0.1}, 0.0, 1 / 2048),
        ({"threshold_shift": -0.1}, -0.05, 1),
        ({"selection": "learned_threshold"}, 2**-12, 1 / 2048),
        ({"selection": "learned_threshold"}, 2**-10, 1),
    ],
)
def test_the_share_that_passes(settings, bias, share):
    design, model, updates = Design(interval=2048, scorer="mlp", mlp_depth=1, **settings), random_model("llama"), []
    parameters = Layout(design).initial().index_fill(0, torch.tensor(25), bias)
    with evicting(model, MemoryPolicy(design, parameters), on_update=updates.append):
        model(random_tokens(1, 2048))
    assert np.mean([update.passing / 2048 for update in updates]) == pytest.approx(share, rel=0.07)


def runner(policy, **options):
    model = random_model("llama")
    use_our_attention(model)
    return Runner(model, policy, **options)


@pytest.mark.parametrize(
    "settings",
    [{}, {"selection": "top_k", "cache_size": 20}, {"learned_ema": True, "sharing": "per_head", "scorer": "mlp"}],
)
def test_no_rollout_depends_on_its_neighbours(settings):
    policy = random_policy(3, **settings)
    requests = [Request(random_tokens(length, seed=n).tolist(), 12) for n, length in enumerate([60, 60, 41, 5])]
    requests.append(Request(requests[0].tokens, forced=[3, 4, 5, 6, 7, 8]))
    together = runner(policy, stop_tokens=range(8)).run(requests, range(3))
    for individual, rollouts in enumerate(together):
        alone = runner(
            MemoryPolicy(policy.design, policy.parameters[individual], policy.mean, policy.var), stop_tokens=range(8)
        )
        for request, rollout in zip(requests, rollouts, strict=True):
            expected = alone.run([request])[0][0]
            assert (rollout.tokens, rollout.likelihood) == (
                expected.tokens,
                pytest.approx(expected.likelihood, rel=1e-4),
            )
            np.testing.assert_allclose(rollout.usage, expected.usage, rtol=1e-6)
    assert len({len(rollout.tokens) for rollouts in together for rollout in rollouts[:4]}) > 2
    assert len({rollouts[-1].likelihood for rollouts in together}) == 3


@torch.no_grad()
def test_the_likelihood_is_the_stock_models():
    tokens = random_tokens(1, 140)
    expected = (-random_model("llama")(tokens, labels=tokens.where(torch.arange(140) >= 125, -100)).loss).exp()
    request = Request(tokens[0, :125].tolist(), forced=tokens[0, 125:].tolist())
    assert runner(FullCache()).run([request])[0][0].likelihood == pytest.approx(float(expected), rel=1e-5)


def test_usage_counts_short_prompts_and_the_tokens_since_the_last_update():
    policy = random_policy(selection="top_k", cache_size=4)
    short, long = runner(policy).run([Request([1] * 10), Request([1] * 35, 3)])[0]
    sizes = ("cache_size", "final_cache_size", "peak_cache_size", "passing", "peak_bytes")
    assert [over_layers(short.usage)[key] for key in sizes] == [10, 10, 10, 10, 10 * 256]
    assert [over_layers(long.usage)[key] for key in sizes] == [4, 9, 20, (4 + 4 + 9) / 3, 20 * 256]


def test_a_memory_of_another_size_is_refused():
    with (
        pytest.raises(InputError, match="676 parameters"),
        evicting(random_model("llama"), MemoryPolicy(None, torch.zeros(676))),
    ):
        pass


@given(st.integers(1, 9), st.integers(1, 8), st.lists(st.sampled_from("abc"), min_size=1, max_size=9))
def test_each_member_meets_each_prompt_on_one_rank(individuals, world_size, tasks):
    prompts, pairs = [Prompt(task, 0, "", (), None) for task in tasks], []
    for rank in range(world_size):
        passes, places = shard_of(individuals, prompts, rank, world_size)
        pairs += [(individual, place) for block in passes for individual in block for place in places]
    assert sorted(pairs) == [(individual, place) for individual in range(individuals) for place in range(len(tasks))]


def test_slices_are_passes_of_each_rank():
    assert shard_of(8, [], 1, 2, slices=4)[0] == [[4, 5], [6, 7]]


@given(st.lists(st.lists(st.floats(-9, 9, width=32), min_size=1, max_size=5), min_size=1, max_size=5))
def test_merged_spreads_are_that_of_all_values(groups):
    def stats(values):
        return RunningStats.of(torch.tensor(values).view(1, 1, -1, 1), torch.ones(1, 1, len(values), dtype=torch.bool))

    assert_close(
        RunningStats.merged(map(stats, groups)), stats([x for group in groups for x in group]), atol=1e-4, rtol=1e-5
    )


def evolve(cma, generations):
    """In a narrow valley that lies askew, with its lowest point at 1."""
    size = len(cma.mean)
    scales, constants = torch.logspace(0, 2, size), Constants.of(size, 16)
    for _ in range(generations):
        steps = cma.ask(16, np.random.default_rng(cma.generation), constants.decomposition_interval(size))
        cma.tell(steps, -((cma.mean + cma.sigma * steps - 1).cumsum(1) * scales).square().sum(1), constants)
    return cma


def test_cma_learns_a_narrow_valley():
    assert (evolve(CMA(torch.zeros(8), 0.3), 160).mean - 1).abs().max() < 1e-3


def test_cma_resumes_between_two_decompositions():
    first, resumed = evolve(CMA(torch.zeros(400), 0.3), 6), CMA(torch.zeros(400), 9)
    assert first.decomposed_at == 4
    resumed.load_state_dict(first.state_dict())
    assert_close(evolve(resumed, 9).state_dict(), evolve(first, 9).state_dict(), rtol=0, atol=0)


def test_the_released_size_is_decomposed_every_25_generations():
    assert Constants.of(4172, 32).decomposition_interval(4172, wanted=99) == 25
    assert Constants.of(4172, 32, rates={"c_1": 0.01}).decomposition_interval(4172) == 1
