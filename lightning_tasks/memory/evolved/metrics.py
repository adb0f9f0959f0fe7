"""The metrics that are logged for a generation and for an evaluation of an evolved policy."""

from collections.abc import Sequence

import numpy as np

from lightning_tasks.datamodules.memory.prompts import Prompt, by_task
from lightning_tasks.memory.cache.running_stats import RunningStats
from lightning_tasks.memory.cache.usage import USAGE, over_layers
from lightning_tasks.memory.comparison import Comparison
from lightning_tasks.memory.config import PARTS
from lightning_tasks.memory.evaluator import Outcome
from lightning_tasks.memory.evolved.generation import Evolution, PopulationScores
from lightning_tasks.memory.evolved.policy import MemoryPolicy
from lightning_tasks.memory.metrics import (
    Metrics,
    below,
    over_tasks,
    score_metrics,
    scores_of,
    spread_metrics,
    task_means,
    usage_of,
    value_metrics,
)

DETAILS = ("features", "scores", "kept_indices")


def population_metrics(scored: PopulationScores, prompts: Sequence[Prompt]) -> Metrics:
    scores = task_means(scores_of(scored.outcomes), prompts)
    metrics = {"loss": 1 - scored.fitness.mean(), "score": over_tasks(scores).mean()}
    metrics |= {"cache_size": usage_of(scored.outcomes)["cache_size"].mean(), "aux_loss": scored.penalty.mean()}
    metrics |= _over_population("fitness", scored.fitness)
    if len(scores) == 1:
        return metrics
    for task in scores:
        metrics |= _over_population(f"{task}/score", scores[task])
        metrics |= _over_population(f"{task}/fitness", scored.tasks[task])
    return metrics


def candidate_metrics(scored: PopulationScores) -> Metrics:
    each = {f"{number}/fitness": fitness for number, fitness in enumerate(scored.fitness)}
    return {"winner": float(scored.fitness.argmax())} | each


def evaluation_metrics(
    evolution: Evolution, policy: MemoryPolicy, comparison: Comparison, full_scores: np.ndarray | None = None
) -> Metrics:
    """Return the solution's fitness and scores. ``full_scores`` are the full cache's, if they are at hand already."""
    config, prompts, outcomes = evolution.config, comparison.prompts, comparison.outcomes()
    assert policy.parameters is not None
    is_usable = full_scores is not None and config.normalize and prompts[0].reference is None
    references = full_scores if is_usable else evolution.references(prompts)
    scored = evolution.population_scores([outcomes], policy.parameters, prompts, references)
    metrics = {"loss": 1 - scored.fitness[0], "fitness": scored.fitness[0], "aux_loss": scored.penalty[0]}
    metrics |= {f"{task}/fitness": fitness[0] for task, fitness in scored.tasks.items() if len(scored.tasks) > 1}
    metrics |= score_metrics(outcomes, prompts)
    if config.cache_details:
        metrics |= cache_details(outcomes)
        for part in PARTS:
            if (values := evolution.layout.part_of(policy.parameters[None], part)).numel():
                metrics |= value_metrics(f"parameters/{part}", values)
    if config.cache_details_per_task:
        for task, places in by_task(prompts).items():
            metrics |= below(task, cache_details([outcomes[place] for place in places]))
    return metrics


def cache_details(outcomes: Sequence[Outcome]) -> Metrics:
    """Return all measures of the cache, for each layer and overall."""
    usage = np.mean([outcome.usage for outcome in outcomes], 0)
    metrics = below("overall", {name: float(value) for name, value in over_layers(usage).items()})
    for layer, values in enumerate(usage):
        metrics |= below(f"layer_{layer}", dict(zip(USAGE, values, strict=True)))
    for name in DETAILS:
        if found := [outcome.stats[name] for outcome in outcomes if name in outcome.stats]:
            layers = [RunningStats.merged(layer.parts()) for layer in RunningStats.merged(found).parts()]
            named = {"overall": RunningStats.merged(layers)} | {f"layer_{n}": stats for n, stats in enumerate(layers)}
            for prefix, stats in named.items():
                metrics |= spread_metrics(f"{prefix}/{name}", stats.mean, stats.var.sqrt(), stats.low, stats.high)
    return metrics


def _over_population(name: str, values: np.ndarray) -> Metrics:
    found = {"mean": values.mean(), "std": values.std(), "best": values.max(), "worst": values.min()}
    return {f"{name}_{key}": float(value) for key, value in found.items()}
