"""What is logged of a generation and of an evaluation."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lightning_tasks.datamodules.memory.prompts import Prompt, by_task
from lightning_tasks.memory.cache.usage import USAGE, over_layers
from lightning_tasks.memory.evolution import Marks
from lightning_tasks.memory.examiner import Outcome
from lightning_tasks.memory.losses import over_tasks, scores_of, task_means
from lightning_tasks.memory.network import Layout
from lightning_tasks.memory.search import Search
from lightning_tasks.memory.spread import Spread

Figures = dict[str, float]
DETAILS = ("features", "scores", "kept_indices")
_MAIN_USAGE = ("cache_size", "final_cache_size", "peak_cache_size", "peak_bytes", "state_bytes")


def below(prefix: str, figures: Figures) -> Figures:
    return {f"{prefix}/{name}": float(value) for name, value in figures.items()}


def population_figures(marks: Marks, prompts: Sequence[Prompt]) -> Figures:
    scores = task_means(scores_of(marks.outcomes), prompts)
    usage = over_layers(np.array([[outcome.usage for outcome in member] for member in marks.outcomes]))
    figures = {"loss": 1 - marks.fitness.mean(), "score": over_tasks(scores).mean()}
    figures |= {"cache_size": usage["cache_size"].mean(), "aux_loss": marks.penalty.mean()}
    figures |= _over_members("fitness", marks.fitness)
    for task in scores if len(scores) > 1 else ():
        figures |= _over_members(f"{task}/score", scores[task]) | _over_members(f"{task}/fitness", marks.tasks[task])
    return figures


def candidate_figures(marks: Marks) -> Figures:
    each = {f"{number}/fitness": fitness for number, fitness in enumerate(marks.fitness)}
    return {"winner": float(marks.fitness.argmax())} | each


def search_figures(search: Search) -> Figures:
    cma = search.cma
    figures = {"generation": cma.generation, "sigma": cma.sigma, "best_fitness": search.best_fitness}
    return figures | _of_values("mean", cma.mean) | _of_values("axis_length", cma.axis_lengths)


def score_figures(outcomes: Sequence[Outcome], prompts: Sequence[Prompt]) -> Figures:
    """The mean over tasks with its standard error, each task's own where there are several, and the cache's size."""
    scores = scores_of([outcomes])[0]
    tasks, usage = task_means(scores, prompts), over_layers(np.array([outcome.usage for outcome in outcomes]))
    figures = {"score": float(over_tasks(tasks)), "score_error": standard_error(scores, prompts)}
    figures |= {name: float(usage[name].mean()) for name in _MAIN_USAGE}
    return figures | {f"{task}/score": float(score) for task, score in tasks.items() if len(tasks) > 1}


def evaluation_figures(marks: Marks, prompts: Sequence[Prompt]) -> Figures:
    figures = {"loss": 1 - marks.fitness[0], "fitness": marks.fitness[0], "aux_loss": marks.penalty[0]}
    figures |= {f"{task}/fitness": fitness[0] for task, fitness in marks.tasks.items() if len(marks.tasks) > 1}
    return figures | score_figures(marks.outcomes[0], prompts)


def cache_details(outcomes: Sequence[Outcome]) -> Figures:
    """Everything about the cache, for each layer and overall."""
    usage = np.mean([outcome.usage for outcome in outcomes], 0)
    figures = below("overall", {name: float(value) for name, value in over_layers(usage).items()})
    for layer, values in enumerate(usage):
        figures |= below(f"layer_{layer}", dict(zip(USAGE, values, strict=True)))
    for name in DETAILS:
        if found := [outcome.spreads[name] for outcome in outcomes if name in outcome.spreads]:
            layers = [Spread.merged(layer.parts()) for layer in Spread.merged(found).parts()]
            named = {"overall": Spread.merged(layers)} | {f"layer_{n}": spread for n, spread in enumerate(layers)}
            for prefix, spread in named.items():
                figures |= _of_spread(f"{prefix}/{name}", spread.mean, spread.var.sqrt(), spread.low, spread.high)
    return figures


def parameter_details(layout: Layout, parameters: Tensor) -> Figures:
    parts = {part: layout.part_of(parameters[None], part) for part in ("features", "scorer", "selection")}
    return {k: v for part, values in parts.items() if values.numel() for k, v in _of_values(part, values).items()}


def standard_error(values: np.ndarray, prompts: Sequence[Prompt]) -> float:
    """Of the mean over tasks of each task's mean. A task with one prompt adds nothing."""
    tasks = by_task(prompts).values()
    return math.sqrt(sum(values[places].var(ddof=1) / len(places) for places in tasks if len(places) > 1)) / len(tasks)


def _over_members(name: str, values: np.ndarray) -> Figures:
    found = {"mean": values.mean(), "std": values.std(), "best": values.max(), "worst": values.min()}
    return {f"{name}_{key}": float(value) for key, value in found.items()}


def _of_values(name: str, values: Tensor) -> Figures:
    return _of_spread(name, values.mean(), values.std(correction=0), values.min(), values.max())


def _of_spread(name: str, *values: Tensor) -> Figures:
    return {f"{name}_{key}": float(value) for key, value in zip(("mean", "std", "min", "max"), values, strict=True)}
