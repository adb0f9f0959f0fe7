"""Against what evo-memory computed. The tolerances are those stated with the files."""


import pytest
import torch
from torch.testing import assert_close

from lightning_tasks.memory import Design, MemoryPolicy, evicting
from lightning_tasks.memory.attention import use_our_attention
from lightning_tasks.memory.layer_cache import CacheOptions, LayerCache
from lightning_tasks.memory.rollout import Request, Runner
from lightning_tasks.memory.spread import Spread
from tests.memory.support import arrays, tiny_llama


def updates_for(case, policy, chunk, **options):
    """Feed a file's attention to one layer, so many queries at a time."""
    updates = []
    cache = LayerCache(policy, 0, CacheOptions(on_update=updates.append, **options))
    while (attention := case.get(f"u{len(updates)}_attention")) is not None:
        interval, tokens = attention.shape[1:]
        for start in range(0, interval, chunk):
            part = attention[None, :, start : start + chunk, : tokens - interval + start + chunk]
            cache.append(*[torch.zeros(1, 2, part.shape[2], 1)] * 2)
            cache.observe(part.unflatten(1, (2, -1)))
        cache.update()
    return cache, updates


def assert_statistics(spread, case):
    assert_close(spread.mean.float(), case["mean"].flatten().float(), rtol=1e-5, atol=0)
    assert_close(spread.var.float(), case["var"].flatten().float(), rtol=1e-5, atol=0)
    assert set(spread.size.tolist()) == set(case["count"].flatten().tolist())


@pytest.mark.parametrize("chunk", [48, 1, 20])
@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        ("policy_bam_threshold", {}, 3),
        ("policy_bam_capped", {"cache_size": 40}, 2),
        ("policy_mlp_topk", {"scorer": "mlp", "selection": "top_k", "cache_size": 32}, 3),
    ],
)
def test_policy_updates(name, settings, count, chunk):
    case = arrays(name)
    policy = MemoryPolicy(Design(interval=48, **settings), case["params"], case["mean"], case["var"])
    _, updates = updates_for(case, policy, chunk)
    assert len(updates) == count
    for index, update in enumerate(updates):
        expected = {key.partition("_")[2]: value for key, value in case.items() if key.startswith(f"u{index}_")}
        assert_close(update.verdict.spectrum[0], expected["ema"], rtol=0, atol=1e-6)
        assert_close(update.verdict.features[0], expected["features"], rtol=0, atol=1e-4)
        assert_close(update.verdict.scores[0], expected["scores"], rtol=0, atol=1e-4)
        assert update.kept[0].tolist() == expected["kept"].tolist()
        assert update.positions[0].tolist() == expected["kept_positions"].tolist()
        assert update.passing[0].tolist() == expected["passing"].tolist()


def test_statistics():
    case = arrays("normalisation")
    interval = case["u0_attention"].shape[1]
    cache, updates = updates_for(case, MemoryPolicy(Design(interval=interval)), interval, gathers=("spectrum",))
    assert_close(updates[1].verdict.spectrum[0], case["u1_ema"], rtol=0, atol=1e-6)
    assert_statistics(cache.spreads["spectrum"].at(0), case)


def policy_of(case):
    return MemoryPolicy(Design(interval=int(case["interval"])), case["params"], case["mean"], case["var"])


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 24}])
@pytest.mark.parametrize("name", ["generate_short", "generate_released"])
def test_generation_through_model_generate(name, options):
    case, model, updates = arrays(name), tiny_llama(), []
    prompt = case["input_ids"].reshape(1, -1).long()

    def assert_generates(prefix):
        output = model.generate(prompt, max_new_tokens=12, output_logits=True, return_dict_in_generate=True, **options)
        assert output.sequences[0, -12:].tolist() == case[f"{prefix}tokens"].tolist()
        assert_close(torch.cat(output.logits), case[f"{prefix}logits"], rtol=0, atol=1e-4)

    with evicting(model, policy_of(case), on_update=updates.append):
        assert_generates("")
    assert len(updates) == len([key for key in case if key.endswith("_scores")])
    for update in updates:
        prefix = f"u{update.seen // int(case['interval']) - 1}_l{update.layer}"
        assert_close(update.verdict.scores[0], case[f"{prefix}_scores"], rtol=0, atol=2e-3)
        assert update.positions[0].tolist() == case[f"{prefix}_kept_positions"].tolist()
    assert_generates("full_")
    with evicting(model, MemoryPolicy(policy_of(case).design)):
        assert_generates("full_")


@pytest.mark.parametrize("name", ["generate_short", "generate_released"])
def test_generation_as_evolution_runs_it(name):
    case, model = arrays(name), tiny_llama()
    use_our_attention(model)
    policy, request = policy_of(case), Request(case["input_ids"].flatten().tolist(), 12)
    policy.parameters = torch.stack([case["params"], torch.zeros_like(case["params"])])
    (evicted,), (full,) = Runner(model, policy, CacheOptions(gathers=("spectrum",))).run([request], [0, 1])
    assert (evicted.tokens, full.tokens) == (case["tokens"].tolist(), case["full_tokens"].tolist())
    assert_statistics(Spread.merged(full.spreads["spectrum"].at(layer) for layer in range(2)), case)


@pytest.mark.parametrize("name", ["cma_a", "cma_b", "cma_stall"])
def test_cma(name):
    case = arrays(name)
    print({k: tuple(v.shape) for k, v in case.items()})
    raise SystemError
