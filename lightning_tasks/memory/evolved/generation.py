"""One generation: sampling a population, scoring its fitness on all ranks, moving the search, and what is logged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_tasks.core.errors import RunFailed
from lightning_tasks.datamodules.memory.prompts import Prompt, by_task
from lightning_tasks.memory.cache.measures import USAGE, RunningStats, over_layers, spread_metrics, value_metrics
from lightning_tasks.memory.cma import Constants, Search
from lightning_tasks.memory.comparison import Comparison
from lightning_tasks.memory.config import AUXILIARY_LOSSES, PARTS, Design, MemoryConfig
from lightning_tasks.memory.evaluator import (
    Evaluator,
    Metrics,
    Outcome,
    Outcomes,
    below,
    over_tasks,
    score_metrics,
    scores_of,
    task_means,
    usage_of,
)
from lightning_tasks.memory.evolved.network import Layout
from lightning_tasks.memory.evolved.policy import MemoryPolicy, policy_with, solution_of
from lightning_tasks.runtime import random_state, ranks

_SAMPLING = 2  # separates this generator's draws from the data's
DETAILS = ("features", "scores", "kept_indices")


def task_fitness(scores: np.ndarray, prompts: Sequence[Prompt], references: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return each task's mean score divided by the full cache's on the same prompts, unless that is 0."""
    means = task_means(scores, prompts)
    full = {} if references is None else task_means(references, prompts)
    return {task: mean / (full[task] + 1e-9) if full.get(task, 0) > 0 else mean for task, mean in means.items()}


class Coefficients(nn.Module):
    """The shifts of the auxiliary losses' weights, which gradient steps move towards the losses' targets.

    These are the task's only parameters, so their optimiser is also the one whose steps count the generations.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shifts = nn.ParameterDict({name: torch.zeros(()) for name in AUXILIARY_LOSSES})

    def weights(self, config: MemoryConfig) -> dict[str, float]:
        """Return the adapted weights. Evaluations use the initial ones, so that their losses can be compared."""
        weights = {}
        for name, start in config.loss_weights.items():
            shift = self.shifts[name].detach()
            weights[name] = max(float(start * shift.exp() if config.adapt_logarithm else start + shift), 0)
        return weights

    def set_gradients(self, losses: Mapping[str, np.ndarray], config: MemoryConfig) -> None:
        """Set the gradients so that a loss above its target gains weight."""
        for name, target in config.loss_targets.items():
            shift = self.shifts[name]
            if not config.adapt_logarithm:  # or it would have to climb back from below zero
                shift.data.clamp_(min=-config.loss_weights[name])
            shift.grad = torch.full_like(shift, target - float(losses[name].mean()))


class PopulationScores(NamedTuple):
    """The scores of several individuals on the same prompts. Each array has a value for each individual."""

    outcomes: Outcomes
    tasks: dict[str, np.ndarray]  # each task's fitness
    losses: dict[str, np.ndarray]  # the auxiliary ones, unweighted
    penalty: np.ndarray  # their weighted sum

    @property
    def fitness(self) -> np.ndarray:
        return over_tasks(self.tasks) - self.penalty

    def metrics(self, prompts: Sequence[Prompt]) -> Metrics:
        scores = task_means(scores_of(self.outcomes), prompts)
        metrics = {"loss": 1 - self.fitness.mean(), "score": over_tasks(scores).mean()}
        metrics |= {"cache_size": usage_of(self.outcomes)["cache_size"].mean(), "aux_loss": self.penalty.mean()}
        metrics |= _over_population("fitness", self.fitness)
        if len(scores) == 1:
            return metrics
        for task in scores:
            metrics |= _over_population(f"{task}/score", scores[task])
            metrics |= _over_population(f"{task}/fitness", self.tasks[task])
        return metrics

    def candidate_metrics(self) -> Metrics:
        each = {f"{number}/fitness": fitness for number, fitness in enumerate(self.fitness)}
        return {"winner": float(self.fitness.argmax())} | each


@dataclass
class Evolution:
    """Takes the steps of a search. Every rank takes the same steps on its own copy."""

    search: Search  # which is changed in place
    layout: Layout
    evaluator: Evaluator
    config: MemoryConfig
    weights: Mapping[str, float]  # of the auxiliary losses in use
    known_references: dict[str, float]  # the full cache's scores so far, to which new ones are added

    def solution(self) -> MemoryPolicy:
        """Return rank 0's solution, since different machines may round their copies differently."""
        return ranks.gather(solution_of(self.search, self.layout.design, self.config.evaluate))[0]

    def references(self, prompts: Sequence[Prompt]) -> np.ndarray | None:
        return self.evaluator.references(prompts, self.known_references) if self.config.normalize else None

    def population_scores(
        self, outcomes: Outcomes, individuals: Tensor, prompts: Sequence[Prompt], references: np.ndarray | None
    ) -> PopulationScores:
        scorers = self.layout.part_of(torch.atleast_2d(individuals), "scorer")
        sparsity = usage_of(outcomes)["passing_per_head" if self.config.sparsity_per_head else "passing"].mean(1)
        losses = {"sparsity": sparsity, "l2": scorers.double().square().mean(1).numpy()}
        penalty = sum((weight * losses[name] for name, weight in self.weights.items()), np.zeros(len(outcomes)))
        return PopulationScores(outcomes, task_fitness(scores_of(outcomes), prompts, references), losses, penalty)

    def generation(self, prompts: Sequence[Prompt]) -> PopulationScores:
        search, config, cma = self.search, self.config, self.search.cma
        self._gather_from_solution(prompts)
        steps, individuals = self._draw(config.population)

        gathers = self._gathers_from("population")
        references = self.references(prompts)
        evaluator = self.evaluator.gathering("spectrum") if gathers else self.evaluator
        population = policy_with(self.layout.design, individuals, search.statistics)
        outcomes = evaluator.run_on_all_ranks(population, prompts, len(individuals), config.population_slices)
        scored = self.population_scores(outcomes, individuals, prompts, references)
        fitness = torch.from_numpy(scored.fitness)
        if not fitness.isfinite().all():
            raise RunFailed(
                "An individual's fitness is not finite. Try --model.dtype float32, or a lower --model.sigma."
            )

        search.note_best(individuals, fitness, self._holders_fitness(prompts, references))
        if gathers:
            self._merge([outcomes[int(fitness.argmax())]] if config.statistics_merge == "best" else outcomes)
        cma.tell(steps, fitness, self._constants)
        search.has_chosen = False
        return scored

    def round_of_candidates(self, prompts: Sequence[Prompt], count: int, step: int) -> PopulationScores:
        """Let the solution, as candidate 0, compete with others sampled around it. The winner becomes the solution."""
        search, config = self.search, self.config
        if search.statistics is None:
            self._gather_from_solution(prompts)
        solution = solution_of(search, self.layout.design, config.evaluate)
        assert solution.parameters is not None
        drawn = self._draw(count, config.candidate_temperature, step)[1]
        individuals = torch.cat([ranks.gather(solution.parameters)[0][None], drawn])
        population = policy_with(self.layout.design, individuals, search.statistics)
        outcomes = self.evaluator.run_on_all_ranks(population, prompts, len(individuals))
        scored = self.population_scores(outcomes, individuals, prompts, self.references(prompts))
        search.note_best(individuals, torch.from_numpy(scored.fitness))
        search.has_chosen = True
        return scored

    def evaluation_metrics(
        self, policy: MemoryPolicy, comparison: Comparison, full_scores: np.ndarray | None = None
    ) -> Metrics:
        """Return the solution's fitness and scores. ``full_scores`` are the full cache's, if already known."""
        config, prompts, outcomes = self.config, comparison.prompts, comparison.outcomes()
        assert policy.parameters is not None
        is_usable = full_scores is not None and config.normalize and prompts[0].reference is None
        references = full_scores if is_usable else self.references(prompts)
        scored = self.population_scores([outcomes], policy.parameters, prompts, references)
        metrics = {"loss": 1 - scored.fitness[0], "fitness": scored.fitness[0], "aux_loss": scored.penalty[0]}
        metrics |= {f"{task}/fitness": fitness[0] for task, fitness in scored.tasks.items() if len(scored.tasks) > 1}
        metrics |= score_metrics(outcomes, prompts)
        if config.cache_details:
            metrics |= cache_details(outcomes)
            for part in PARTS:
                if (values := self.layout.part_of(policy.parameters[None], part)).numel():
                    metrics |= value_metrics(f"parameters/{part}", values)
        if config.cache_details_per_task:
            for task, places in by_task(prompts).items():
                metrics |= below(task, cache_details([outcomes[place] for place in places]))
        return metrics

    @property
    def _constants(self) -> Constants:
        return Constants.of(self.layout.size, self.config.population, self.config.elite_ratio, self.config.cma_rates)

    def _draw(self, count: int, temperature: float = 1.0, *key: int) -> tuple[Tensor, Tensor]:
        """Return rank 0's steps and individuals. A clipped individual has taken a shorter step."""
        cma = self.search.cma
        every = self._constants.decomposition_interval(self.layout.size, self.config.decompose_every)
        draws = random_state.generator(random_state.run_seed(), _SAMPLING, cma.generation, *key)
        steps = temperature * cma.ask(count, draws, every)
        individuals = cma.mean + cma.sigma * steps
        if self.config.clip is not None:
            individuals = individuals.clamp(*self.config.clip)
            steps = (individuals - cma.mean) / cma.sigma
        return ranks.gather((steps, individuals))[0]

    def _holders_fitness(self, prompts: Sequence[Prompt], references: np.ndarray | None) -> float:
        """Score the best individual so far on these prompts, since fitness on other prompts does not compare."""
        if self.config.evaluate != "best" or self.search.best_fitness == -np.inf:
            return -np.inf
        outcomes = self.evaluator.run_on_all_ranks(self.solution(), prompts)
        return float(self.population_scores(outcomes, self.search.best_member, prompts, references).fitness[0])

    def _gathers_from(self, source: str) -> bool:
        freeze_after = self.config.statistics_freeze_after
        is_frozen = freeze_after is not None and self.search.cma.generation >= freeze_after
        return not is_frozen and self.config.statistics_from in (source, "both")

    def _gather_from_solution(self, prompts: Sequence[Prompt]) -> None:
        """Update the feature statistics. The first come from the full cache, so they do not depend on prompt order."""
        design, generation = self.layout.design, self.search.cma.generation
        if self.search.statistics is None and self.config.statistics_from != "none":
            features = {key: getattr(design, key) for key in ("interval", "window", "hop", "ema")}
            policy = MemoryPolicy(Design(**features, scorer="mlp", mlp_depth=1))
        elif self._gathers_from("solution") and generation and generation % self.config.statistics_every == 0:
            policy = self.solution()
        else:
            return
        self._merge(self.evaluator.gathering("spectrum").run_on_all_ranks(policy, prompts))

    def _merge(self, outcomes: Outcomes) -> None:
        """Merge the outcomes' statistics in the order of individuals and prompts, whichever rank scored them."""
        found = [one.stats["spectrum"] for individual in outcomes for one in individual if "spectrum" in one.stats]
        if found:
            earlier = [] if self.search.statistics is None else [self.search.statistics]
            self.search.statistics = RunningStats.merged([*earlier, *RunningStats.merged(found).parts()])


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
