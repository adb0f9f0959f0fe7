"""A validation or a test of the solution, collected batch by batch and then over the ranks."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from lightning_tasks.datamodules.memory.prompts import Prompt, by_task
from lightning_tasks.memory.evaluator import Evaluator, Outcome
from lightning_tasks.memory.evolved.generation import Evolution
from lightning_tasks.memory.evolved.metrics import cache_details, evaluation_metrics, parameter_details
from lightning_tasks.memory.evolved.policy import MemoryPolicy
from lightning_tasks.memory.metrics import Metrics, below
from lightning_tasks.runtime import ranks


@dataclass
class Evaluation:
    prompts: list[Prompt] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def tasks(self) -> list[str]:
        return list(by_task(self.prompts))

    def add(self, evaluator: Evaluator, policy: MemoryPolicy, batch: Sequence[Prompt]) -> None:
        evaluator.language_model.model(evaluator.device, evaluator.dtype)  # reading it is not the policy's time
        started = time.monotonic()
        self.prompts += batch
        self.outcomes += evaluator.run(policy, batch)[0]
        self.seconds += time.monotonic() - started

    def of_all_ranks(self) -> Self:
        """Take in the other ranks' shards, in an order that does not depend on how many there are."""
        shards = ranks.gather(self)
        pairs = [pair for shard in shards for pair in zip(shard.prompts, shard.outcomes, strict=True)]
        pairs.sort(key=lambda pair: (pair[0].task, pair[0].number))
        self.prompts, self.outcomes = [prompt for prompt, _ in pairs], [outcome for _, outcome in pairs]
        self.seconds = max(shard.seconds for shard in shards)
        return self

    def metrics(self, evolution: Evolution, policy: MemoryPolicy, full_scores: np.ndarray | None = None) -> Metrics:
        """``full_scores`` are the full cache's on these prompts, if they are at hand."""
        recipe, prompts = evolution.recipe, self.prompts
        assert policy.parameters is not None
        needs_none = full_scores is None or not recipe.normalize or prompts[0].reference is not None
        references = evolution.references(prompts) if needs_none else full_scores
        metrics = evaluation_metrics(
            evolution.member_scores([self.outcomes], policy.parameters, prompts, references), prompts
        )
        if recipe.cache_details:
            metrics |= cache_details(self.outcomes)
            metrics |= below("parameters", parameter_details(evolution.layout, policy.parameters))
        for task, places in by_task(prompts).items() if recipe.cache_details_per_task else ():
            metrics |= below(task, cache_details([self.outcomes[place] for place in places]))
        return metrics


@dataclass
class Patience:
    """Counts the validations since the lowest loss. Other tasks start the count afresh."""

    lowest: float = math.inf
    stale: int = 0
    tasks: list[str] = field(default_factory=list)

    def add(self, loss: float, tasks: list[str]) -> int:
        if loss < self.lowest or tasks != self.tasks:
            self.lowest, self.stale, self.tasks = float(loss), 0, tasks
        else:
            self.stale += 1
        return self.stale
