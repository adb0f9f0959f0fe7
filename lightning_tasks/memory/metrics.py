"""The scores that are logged for any policy, and the metrics of a search."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from lightning_tasks.datamodules.memory.prompts import Prompt, by_task
from lightning_tasks.memory.cache.usage import over_layers
from lightning_tasks.memory.cma import Search
from lightning_tasks.memory.evaluator import Outcome

Metrics = dict[str, float]
_LARGEST_VARIANCE = 0.25  # of a score from 0 to 1
_MAIN_USAGE = ("cache_size", "final_cache_size", "peak_cache_size", "peak_bytes", "state_bytes")


def below(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}


def scores_of(outcomes: Sequence[Sequence[Outcome]]) -> np.ndarray:
    """Return the (individuals, prompts) scores."""
    return np.array([[outcome.score for outcome in individual] for individual in outcomes])


def usage_of(outcomes: Sequence[Sequence[Outcome]]) -> dict[str, np.ndarray]:
    """Return each measure of the cache as (individuals, prompts)."""
    return over_layers(np.array([[outcome.usage for outcome in individual] for individual in outcomes]))


def task_means(values: np.ndarray, prompts: Sequence[Prompt]) -> dict[str, np.ndarray]:
    """Reduce (..., prompts) values to each task's mean."""
    return {task: values[..., places].mean(-1) for task, places in by_task(prompts).items()}


def over_tasks(values: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.mean(list(values.values()), 0)


def search_metrics(search: Search) -> Metrics:
    cma = search.cma
    metrics = {"generation": cma.generation, "sigma": cma.sigma, "best_fitness": search.best_fitness}
    return metrics | value_metrics("mean", cma.mean) | value_metrics("axis_length", cma.axis_lengths)


def score_metrics(outcomes: Sequence[Outcome], prompts: Sequence[Prompt]) -> Metrics:
    """Return the mean score over tasks with its standard error, each of several tasks' scores, and cache sizes."""
    scores = scores_of([outcomes])[0]
    tasks, usage = task_means(scores, prompts), usage_of([outcomes])
    metrics = {"score": float(over_tasks(tasks)), "score_error": standard_error(scores, prompts)}
    metrics |= {name: float(usage[name].mean()) for name in _MAIN_USAGE}
    return metrics | {f"{task}/score": float(score) for task, score in tasks.items() if len(tasks) > 1}


def standard_error(values: np.ndarray, prompts: Sequence[Prompt]) -> float:
    """Return the standard error of the mean over tasks. A task with one prompt takes the variance of all prompts."""
    tasks = by_task(prompts).values()
    overall = values.var(ddof=1) if len(values) > 1 else _LARGEST_VARIANCE
    variance = sum(values[rows].var(ddof=1) / len(rows) if len(rows) > 1 else overall for rows in tasks)
    return math.sqrt(variance) / len(tasks)


def value_metrics(name: str, values: Tensor) -> Metrics:
    return spread_metrics(name, values.mean(), values.std(correction=0), values.min(), values.max())


def spread_metrics(name: str, *values: Tensor) -> Metrics:
    return {f"{name}_{key}": float(value) for key, value in zip(("mean", "std", "min", "max"), values, strict=True)}
