"""One generation: draw a population, score it on all ranks, and move the search."""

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
from lightning_tasks.memory.evaluator import Evaluator, Outcome
from lightning_tasks.memory.evolved.losses import auxiliary_losses, task_fitness
from lightning_tasks.memory.evolved.network import Layout
from lightning_tasks.memory.evolved.policy import MemoryPolicy, policy_with, solution_of
from lightning_tasks.memory.metrics import over_tasks, scores_of
from lightning_tasks.runtime import random_state, ranks

_MEMBERS = 2  # tells this generator from the data's


class MemberScores(NamedTuple):
    """Of some members on the same prompts. Each array has a value for each member."""

    outcomes: list[list[Outcome]]
    tasks: dict[str, np.ndarray]  # each task's fitness
    losses: dict[str, np.ndarray]  # the auxiliary ones, unweighted
    penalty: np.ndarray  # their weighted sum

    @property
    def fitness(self) -> np.ndarray:
        return over_tasks(self.tasks) - self.penalty


@dataclass
class Evolution:
    """What a step needs. Every rank takes the same steps on its own copy of the search.

    Args:
        search: It is changed in place.
        layout: Of a member.
        evaluator: Scores members.
        config: How they are drawn and scored.
        weights: Of the auxiliary losses in use.
        known_references: The full cache's scores so far, which are added to.
    """

    search: Search
    layout: Layout
    evaluator: Evaluator
    config: MemoryConfig
    weights: Mapping[str, float]
    known_references: dict[str, float]

    def solution(self) -> MemoryPolicy:
        """Rank 0's, since machines of different make may round their copies differently."""
        return ranks.gather(solution_of(self.search, self.layout.design, self.config.evaluate))[0]

    def references(self, prompts: Sequence[Prompt]) -> np.ndarray | None:
        return self.evaluator.references(prompts, self.known_references) if self.config.normalize else None

    def member_scores(
        self, outcomes: list[list[Outcome]], members: Tensor, prompts: Sequence[Prompt], references: np.ndarray | None
    ) -> MemberScores:
        scorers = self.layout.part_of(torch.atleast_2d(members), "scorer")
        losses = auxiliary_losses(outcomes, scorers, self.config.sparsity_per_head)
        penalty = sum((weight * losses[name] for name, weight in self.weights.items()), np.zeros(len(outcomes)))
        return MemberScores(outcomes, task_fitness(scores_of(outcomes), prompts, references), losses, penalty)

    def generation(self, prompts: Sequence[Prompt]) -> MemberScores:
        search, config, cma = self.search, self.config, self.search.cma
        self._gather_from_solution(prompts)
        steps, members = self._draw(config.population)

        gathers = self._gathers_from("population")
        references = self.references(prompts)
        evaluator = self.evaluator.gathering("spectrum") if gathers else self.evaluator
        population = policy_with(self.layout.design, members, search.statistics)
        outcomes = evaluator.run_on_all_ranks(population, prompts, len(members), config.population_slices)
        scored = self.member_scores(outcomes, members, prompts, references)
        fitness = torch.from_numpy(scored.fitness)
        if not fitness.isfinite().all():
            raise RunFailed("A member's fitness is not finite. Try --model.dtype float32, or a lower --model.sigma.")

        search.note_best(members, fitness, self._holders_fitness(prompts, references))
        if gathers:
            self._merge([outcomes[int(fitness.argmax())]] if config.statistics_merge == "best" else outcomes)
        cma.tell(steps, fitness, self._constants)
        search.has_chosen = False
        return scored

    def round_of_candidates(self, prompts: Sequence[Prompt], count: int, step: int) -> MemberScores:
        """Candidate 0 is the solution, and the others are drawn round it. The winner is the solution from now on."""
        search, config = self.search, self.config
        if search.statistics is None:
            self._gather_from_solution(prompts)
        solution = solution_of(search, self.layout.design, config.evaluate)
        assert solution.parameters is not None
        drawn = self._draw(count, config.candidate_temperature, step)[1]
        members = torch.cat([ranks.gather(solution.parameters)[0][None], drawn])
        outcomes = self.evaluator.run_on_all_ranks(
            policy_with(self.layout.design, members, search.statistics), prompts, len(members)
        )
        scored = self.member_scores(outcomes, members, prompts, self.references(prompts))
        search.note_best(members, torch.from_numpy(scored.fitness))
        search.has_chosen = True
        return scored

    @property
    def _constants(self) -> Constants:
        return Constants.of(self.layout.size, self.config.population, self.config.elite_ratio, self.config.cma_rates)

    def _draw(self, count: int, temperature: float = 1.0, *key: int) -> tuple[Tensor, Tensor]:
        """Rank 0's steps and members. A member that is clipped has taken a shorter step."""
        cma = self.search.cma
        every = self._constants.decomposition_interval(self.layout.size, self.config.decompose_every)
        draws = random_state.generator(random_state.run_seed(), _MEMBERS, cma.generation, *key)
        steps = temperature * cma.ask(count, draws, every)
        members = cma.mean + cma.sigma * steps
        if self.config.clip is not None:
            members = members.clamp(*self.config.clip)
            steps = (members - cma.mean) / cma.sigma
        return ranks.gather((steps, members))[0]

    def _holders_fitness(self, prompts: Sequence[Prompt], references: np.ndarray | None) -> float:
        """Fitness on other prompts says nothing, so where the best member matters it is scored again on these."""
        if self.config.evaluate != "best" or self.search.best_fitness == -np.inf:
            return -np.inf
        outcomes = self.evaluator.run_on_all_ranks(self.solution(), prompts)
        return float(self.member_scores(outcomes, self.search.best_member, prompts, references).fitness[0])

    def _gathers_from(self, source: str) -> bool:
        freeze_after = self.config.statistics_freeze_after
        is_frozen = freeze_after is not None and self.search.cma.generation >= freeze_after
        return not is_frozen and self.config.statistics_from in (source, "both")

    def _gather_from_solution(self, prompts: Sequence[Prompt]) -> None:
        """The first statistics are the full cache's, so that no features depend on the order of the prompts."""
        design, generation = self.layout.design, self.search.cma.generation
        if self.search.statistics is None and self.config.statistics_from != "none":
            features = {key: getattr(design, key) for key in ("interval", "window", "hop", "ema")}
            policy = MemoryPolicy(Design(**features, scorer="mlp", mlp_depth=1))
        elif self._gathers_from("solution") and generation and generation % self.config.statistics_every == 0:
            policy = self.solution()
        else:
            return
        self._merge(self.evaluator.gathering("spectrum").run_on_all_ranks(policy, prompts))

    def _merge(self, outcomes: Sequence[Sequence[Outcome]]) -> None:
        """In the order of members and prompts, whichever rank scored them."""
        found = [one.stats["spectrum"] for member in outcomes for one in member if "spectrum" in one.stats]
        if found:
            earlier = self.search.statistics
            self.search.statistics = RunningStats.merged(
                [*([] if earlier is None else [earlier]), *RunningStats.merged(found).parts()]
            )
