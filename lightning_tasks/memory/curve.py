"""Score against cache bytes for a learnt memory and every baseline, with the question unseen while pruning."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Self

import numpy as np

from lightning_tasks.core.errors import SettingError
from lightning_tasks.core.text_table import aligned
from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.memory.cache.baselines import FullCache, baselines
from lightning_tasks.memory.cache.policy import Policy, checked_size, tokens_of
from lightning_tasks.memory.comparison import TITLES
from lightning_tasks.memory.evaluator import Outcome
from lightning_tasks.memory.metrics import Metrics, below, score_metrics, scores_of, standard_error
from lightning_tasks.memory.reading import Reader
from lightning_tasks.runtime import ranks

RIVALS = tuple(name for name in TITLES if name != "full")
_MOST_SIZES = 16  # the caches of all policies at all sizes are held at once


def read_sizes(value: Sequence[float] | str) -> list[float]:
    """A list, or text such as ``1/8,0.25,64``."""
    parts = [part for part in value.strip("[]").split(",") if part.strip()] if isinstance(value, str) else value
    try:
        sizes = [float(Fraction(part) if "/" in part else part) if isinstance(part, str) else part for part in parts]
    except (ValueError, ZeroDivisionError, OverflowError):
        sizes = []
    if not 0 < len(sizes) <= _MOST_SIZES:
        raise SettingError("cache_sizes", f"got {value!r}; give up to {_MOST_SIZES} sizes, as in 32,64 or 1/8,1/4.")
    return sorted({checked_size("cache_sizes", size) for size in sizes})


@dataclass
class Curve:
    """Collected batch by batch, and then over the ranks.

    Args:
        sizes: For each, what its metrics' names begin with.
        sized: The memory under a cache size.
    """

    sizes: Mapping[str, float]
    sized: Callable[[int], Policy]
    has_baselines: bool = True
    found: list[tuple[Prompt, Sequence[Outcome]]] = field(default_factory=list)

    def add(self, reader: Reader, prompts: Sequence[Prompt]) -> None:
        self.found += zip(prompts, zip(*reader.compare(self._policies, prompts), strict=True), strict=True)

    def of_all_ranks(self) -> Self:
        pairs = (pair for shard in ranks.gather(self.found) for pair in shard)
        self.found = sorted(pairs, key=lambda pair: (pair[0].task, pair[0].number))
        return self

    def metrics(self) -> Metrics:
        """``gap`` is a baseline's score less the memory's. The memory's at the first size also have no prefix."""
        prompts = [prompt for prompt, _ in self.found]
        columns = iter(zip(*(outcomes for _, outcomes in self.found), strict=True))
        metrics = below("full", _metrics(next(columns), prompts))
        for prefix in self.sizes:
            own = next(columns)
            metrics = _metrics(own, prompts) | metrics | {prefix + k: v for k, v in _metrics(own, prompts).items()}
            for name in RIVALS if self.has_baselines else ():
                gaps = np.subtract(*scores_of([theirs := next(columns), own]))
                found = _metrics(theirs, prompts) | {"gap_error": standard_error(gaps, prompts)}
                metrics |= below(prefix + name, found | {"gap": found["score"] - metrics[f"{prefix}score"]})
        return metrics

    def _policies(self, context: int) -> list[Policy]:
        sizes = [tokens_of(size, context) for size in self.sizes.values()]
        own = list(map(self.sized, sizes))
        policies: list[Policy] = [FullCache(own[0].interval)]
        for size, policy in zip(sizes, own, strict=True):
            others = baselines(size, policy.interval)
            policies += [policy, *(others[name] for name in RIVALS if self.has_baselines)]
        return policies


def _metrics(outcomes: Sequence[Outcome], prompts: Sequence[Prompt]) -> Metrics:
    cache_bytes, policy_bytes = np.mean([(outcome.cache_bytes, outcome.policy_bytes) for outcome in outcomes], 0)
    return score_metrics(outcomes, prompts) | {"cache_bytes": cache_bytes, "policy_bytes": policy_bytes}


def points(metrics: Mapping[str, float], prefixes: Sequence[str], title: str) -> dict[str, list[Metrics]]:
    """From what ``test`` has logged: by its title, each policy's figures at each size."""
    found = {}
    for name, own_title in {"": title, **{f"{name}/": TITLES[name] for name in RIVALS}}.items():
        starts = [f"test/{prefix}{name}" for prefix in prefixes]
        found[own_title] = [{key.removeprefix(start): value for key, value in metrics.items()} for start in starts]
        for point in found[own_title]:
            point["bytes"] = point["cache_bytes"] + point["policy_bytes"]
    return found


def format_curve(metrics: Mapping[str, float], prefixes: Sequence[str], title: str) -> str:
    full = {key.removeprefix("test/full/"): value for key, value in metrics.items() if key.startswith("test/full/")}

    def row(name: str, own: Metrics) -> list[str]:
        share = f"{own['score'] / full['score']:.0%}" if full["score"] else ""
        gap = f"{own['gap']:+.3f} ± {own['gap_error']:.3f}" if "gap" in own else ""
        sizes = (f"{own['cache_size']:,.1f}", f"{own['bytes']:,.0f}", f"{own['bytes'] / full['cache_bytes']:.1%}")
        return [name, *sizes, f"{own['score']:.3f} ± {own['score_error']:.3f}", share, gap]

    rows = [["policy", "cache size", "bytes", "of full", "score", "of full", f"against {title}"]]
    rows.append(row(TITLES["full"], full | {"bytes": full["cache_bytes"]}))
    curves = points(metrics, prefixes, title)
    for place in reversed(range(len(prefixes))):
        rows += [[""] * len(rows[0]), *(row(name, curve[place]) for name, curve in curves.items())]
    notes = "± is one standard error over the questions. Bytes are a pruned context's, with all that the policy holds."
    return aligned(rows, "", notes)
