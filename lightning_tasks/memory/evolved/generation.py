"""One generation: sampling a population, scoring it on all ranks, and moving the search."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core.errors import RunFailed
from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.memory.cache.running_stats import RunningStats
from lightning_tasks.memory.cma import Constants, Search
from lightning_tasks.memory.config import Design, MemoryConfig
from lightning_tasks.memory.evaluator import Evaluator, Outcomes
from lightning_tasks.memory.evolved.losses import task_fitness
from lightning_tasks.memory.evolved.network import Layout
from lightning_tasks.memory.evolved.policy import MemoryPolicy, policy_with, solution_of
from lightning_tasks.memory.metrics import over_tasks, scores_of, usage_of
from lightning_tasks.runtime import random_state, ranks

_SAMPLING = 2  # separates this generator's draws from the data's


class PopulationScores(NamedTuple):
    """The scores of several individuals on the same prompts. Each array has a value for each individual."""

    outcomes: Outcomes
    tasks: dict[str, np.ndarray]  # each task's fitness
    losses: dict[str, np.ndarray]  # the auxiliary ones, unweighted
    penalty: np.ndarray  # their weighted sum

    @property
    def fitness(self) -> np.ndarray:
        return over_tasks(self.tasks) - self.penalty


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
