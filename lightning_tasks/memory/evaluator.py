"""Putting prompts to the language model under a policy, and scoring its answers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.memory.answer_metrics import score_answer
from lightning_tasks.datamodules.memory.prompts import Prompt, by_task
from lightning_tasks.memory.cache.baselines import FullCache
from lightning_tasks.memory.cache.layer_cache import CacheOptions
from lightning_tasks.memory.cache.policy import Policy
from lightning_tasks.memory.cache.running_stats import RunningStats
from lightning_tasks.memory.language_model import LanguageModel
from lightning_tasks.memory.rollout import Runner
from lightning_tasks.runtime import ranks


class Outcome(NamedTuple):
    """One member on one prompt. The score is NaN without a right answer, and ``usage`` is (layers, USAGE).

    A ``Reader`` also measures the bytes of the pruned context: of its keys and values, and of all else in the policy.
    """

    score: float
    text: str
    usage: np.ndarray
    stats: dict[str, RunningStats]
    cache_bytes: int = 0
    policy_bytes: int = 0


def score_of(text: str, prompt: Prompt) -> float:
    return score_answer(text, prompt.answers, prompt.scoring, prompt.classes) if prompt.answers else np.nan


@dataclass(frozen=True)
class Evaluator:
    """``measure`` is metric, for the task's own on a greedy answer, or likelihood, for that of the right answer."""

    language_model: LanguageModel
    device: torch.device
    dtype: torch.dtype
    batch_tokens: int
    options: CacheOptions = field(default_factory=CacheOptions)
    measure: str = "metric"

    def gathering(self, *names: str) -> "Evaluator":
        return replace(self, options=replace(self.options, gathers=names))

    def run(self, policy: Policy, prompts: Sequence[Prompt], members: Sequence[int] = (0,)) -> list[list[Outcome]]:
        """On this rank: for each member, its outcome on each prompt."""
        language = self.language_model
        model = language.model(self.device, self.dtype)
        requests = [language.request(prompt, self.measure == "likelihood") for prompt in prompts]
        runner = Runner(model, policy, self.options, self.batch_tokens, language.stop_tokens)
        outcomes: list[list[Outcome]] = []
        for rollouts in runner.run(requests, members):
            outcomes.append([])
            for prompt, rollout in zip(prompts, rollouts, strict=True):
                text = language.decode(rollout.tokens)
                score = score_of(text, prompt) if self.measure == "metric" else rollout.likelihood
                outcomes[-1].append(Outcome(score, text, rollout.usage, rollout.stats))
        return outcomes

    def run_on_all_ranks(
        self, policy: Policy, prompts: Sequence[Prompt], members: int = 1, slices: int = 1
    ) -> list[list[Outcome]]:
        """The same for the first so many members. All ranks give the same arguments, and get the whole result."""
        passes, places = shard_of(members, prompts, *ranks.rank_and_world_size(), slices)
        own: dict[tuple[int, int], Outcome] = {}
        for block in passes:
            for member, outcomes in zip(block, self.run(policy, [prompts[n] for n in places], block), strict=True):
                own |= {(member, place): outcome for place, outcome in zip(places, outcomes, strict=True)}
        found = {pair: outcome for shard in ranks.gather(own) for pair, outcome in shard.items()}
        return [[found[member, place] for place in range(len(prompts))] for member in range(members)]

    def references(self, prompts: Sequence[Prompt], known: dict[str, float]) -> np.ndarray:
        """Each prompt's score with the full cache, on all ranks. Those that can recur are added to ``known``."""
        keys = [self._fingerprint(prompt) for prompt in prompts]
        scores = {key: known[key] for key in keys if key in known}
        scores |= {key: p.reference for key, p in zip(keys, prompts, strict=True) if p.reference is not None}
        if missing := {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in scores}:
            outcomes = self.gathering().run_on_all_ranks(FullCache(), list(missing.values()))[0]
            scores |= {key: outcome.score for key, outcome in zip(missing, outcomes, strict=True)}
            known |= {key: scores[key] for key, prompt in missing.items() if prompt.number >= 0}
        return np.array([scores[key] for key in keys])

    def _fingerprint(self, prompt: Prompt) -> str:
        """Of all that the score depends on, so that a changed file, template or model never finds a stale one."""
        language = self.language_model
        asked = prompt[:-1]  # without ``question``, on which the full cache's score does not depend
        language.model(self.device, self.dtype)  # for its signature
        facts = (asked, language.identity, language.rope_theta, language.max_positions, self.dtype, self.measure)
        return hashlib.blake2b(repr(facts).encode(), digest_size=12).hexdigest()


def check_population(population: int, slices: int, world_size: int) -> None:
    """So that no rank waits for another that has more to do."""
    if max(population, world_size) % min(population, world_size):
        raise SettingError(
            "population",
            f"{population} members do not fit {world_size} ranks. Give a multiple of {world_size}, or a divisor of it.",
        )
    if slices > 1 and (population % slices or slices % world_size):
        raise SettingError(
            "population_slices",
            f"{slices} must divide the population of {population}, and be a multiple of the {world_size} "
            f"rank{'s' * (world_size > 1)}. Give such a number, or 1.",
        )


def shard_of(
    members: int, prompts: Sequence[Prompt], rank: int, world_size: int, slices: int = 1
) -> tuple[list[list[int]], list[int]]:
    """A rank's members, pass by pass, and the places of its prompts. Over the ranks each pair comes up once."""
    if members % world_size == 0:
        own = np.split(np.arange(members), world_size)[rank]
        return [part.tolist() for part in np.split(own, max(slices // world_size, 1))], list(range(len(prompts)))
    parts = world_size // members if world_size % members == 0 else world_size
    runs = (np.array_split(places, parts)[rank % parts].tolist() for places in by_task(prompts).values())
    return [list(range(members)) if parts == world_size else [rank // parts]], [place for run in runs for place in run]
