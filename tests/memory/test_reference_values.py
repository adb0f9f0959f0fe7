"""Against what evo-memory computed. The tolerances are those stated with the files."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lightning_tasks.datamodules.memory.answer_metrics import score_answer
from lightning_tasks.datamodules.memory.files import References
from lightning_tasks.datamodules.memory.prompts import SCORINGS, Prompt
from lightning_tasks.memory import Design, MemoryPolicy, evicting
from lightning_tasks.memory.cache.attention import use_our_attention
from lightning_tasks.memory.cache.layer_cache import CacheOptions, LayerCache
from lightning_tasks.memory.cache.measures import RunningStats
from lightning_tasks.memory.cma import Constants, Search
from lightning_tasks.memory.evaluator import over_tasks
from lightning_tasks.memory.evolved.generation import task_fitness
from lightning_tasks.memory.rollout import Request, Runner
from tests.memory.support import REFERENCE, arrays, tiny_llama

METRICS = json.loads((REFERENCE / "metrics.json").read_text(encoding="utf-8"))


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


def assert_statistics(stats, case):
    assert_close(stats.mean.float(), case["mean"].flatten().float(), rtol=1e-5, atol=0)
    assert_close(stats.var.float(), case["var"].flatten().float(), rtol=1e-5, atol=0)
    assert set(stats.size.tolist()) == set(case["count"].flatten().tolist())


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
        if name != "policy_mlp_topk":
            assert update.passing[0].tolist() == expected["passing"].tolist()


def test_statistics():
    case = arrays("normalisation")
    interval = case["u0_attention"].shape[1]
    cache, updates = updates_for(case, MemoryPolicy(Design(interval=interval)), interval, gathers=("spectrum",))
    assert_close(updates[1].verdict.spectrum[0], case["u1_ema"], rtol=0, atol=1e-6)
    assert_statistics(cache.stats["spectrum"].at(0), case)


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
    assert_statistics(RunningStats.merged(full.stats["spectrum"].at(layer) for layer in range(2)), case)


@pytest.mark.parametrize("name", ["cma_a", "cma_b", "cma_stall"])
def test_cma(name):
    case = arrays(name)
    _, individuals, size = case["y"].shape
    constants = Constants.of(size, individuals, float(case["elite_ratio"]))
    search = Search(torch.zeros(size), float(case["sigma0"]))
    cma = search.cma

    def assert_near(actual, expected):
        assert_close(
            torch.as_tensor(actual).double(), expected.double(), rtol=0, atol=1e-4 * float(expected.abs().max())
        )

    assert_near(constants.chi, case["expected_normal_mag"])
    for key in ("weights", "mu_eff", "c_1", "c_mu", "c_sigma", "d_sigma", "c_c"):
        assert_near(getattr(constants, key), case[key])
    assert constants.decomposition_interval(size) == 1
    for generation, (steps, fitness) in enumerate(zip(case["y"], case["fitness"], strict=True)):
        cma.decompose()
        assert_near(cma.mean + cma.sigma * steps, case["x"][generation])
        search.note_best(cma.mean + cma.sigma * steps, fitness, search.best_fitness)
        assert cma.tell(steps, fitness, constants) == case["h_sigma"][generation]
        state = {"mean": cma.mean, "sigma": cma.sigma, "C": cma.covariance, "best_member": search.best_member}
        for key, value in (state | {"p_sigma": cma.sigma_path, "p_c": cma.covariance_path}).items():
            assert_near(value, case[key][generation])


@pytest.mark.parametrize("case", METRICS["cases"], ids=lambda case: case["task"])
def test_metrics(case):
    arguments = (case["prediction"], case["answers"], SCORINGS[case["task"]], case["all_classes"] or ())
    if "prediction_words" in case:
        words = dict(zip(case["answers"], case["answer_words"], strict=True))
        words[case["prediction"]] = case["prediction_words"]
        assert score_answer(*arguments, words.__getitem__) == pytest.approx(case["score"], abs=1e-9)
    assert score_answer(*arguments) == pytest.approx(case["score"], abs=1e-9)


@pytest.mark.parametrize("case", METRICS["normalisation"])
def test_fitness(case):
    Path("reference.json").write_text(json.dumps(case["reference"]))
    prompts, scores = [], []
    for name, reference in case["reference"].items():
        numbers = map(int, reference) if case["sampled"] is None else case["sampled"][name]
        drawn = [Prompt(name.removeprefix("lb/"), number, "", (), None) for number in numbers]
        prompts += References(Path("reference.json")).attached(drawn)
        scores += [case["scores"][name] / 100] * len(drawn)
    fitness = task_fitness(np.array(scores), prompts, np.array([prompt.reference for prompt in prompts]))
    assert over_tasks(fitness) == pytest.approx(case["fitness"], abs=1e-9)
