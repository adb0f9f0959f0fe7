"""The table of ``test``: the evolved memory beside every baseline, on the same prompts."""

import time
from collections.abc import Mapping, Sequence

from lightning_tasks.core.console import echo
from lightning_tasks.core.text_table import aligned
from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.memory.cache.baselines import baselines
from lightning_tasks.memory.cache.policy import Policy
from lightning_tasks.memory.evaluator import Evaluator, Outcome
from lightning_tasks.memory.evolved.policy import MemoryPolicy
from lightning_tasks.memory.metrics import Metrics, below, score_metrics, scores_of, standard_error

TITLES = {
    "full": "full cache",
    "recency": "recency",
    "sinks": "recency with sinks",
    "h2o": "H2O",
    "l2": "L2",
    "snapkv": "SnapKV",
    "keydiff": "KeyDiff",
    "expected_attention": "expected attention",
}
_SECONDS_WORTH_A_LINE = 5


def matched_baselines(policy: Policy, outcomes: Sequence[Outcome], prompts: Sequence[Prompt]) -> dict[str, Policy]:
    """The baselines with as many tokens as the policy has kept: its limit if it is top-k, and otherwise its mean."""
    is_top_k = isinstance(policy, MemoryPolicy) and policy.design.selection == "top_k"
    size = policy.cache_size if is_top_k else round(score_metrics(outcomes, prompts)["cache_size"])
    return baselines(max(size or 0, 1), policy.interval)


def baseline_metrics(
    evaluator: Evaluator, policy: Policy, outcomes: Sequence[Outcome], prompts: Sequence[Prompt]
) -> tuple[Metrics, list[Outcome]]:
    """All ranks run each baseline. ``gap`` is its score less the policy's. Also returns the full cache's outcomes."""
    metrics: Metrics = {}
    own_score, found = score_metrics(outcomes, prompts)["score"], {}
    for name, baseline in matched_baselines(policy, outcomes, prompts).items():
        started = time.monotonic()
        found[name] = evaluator.run_on_all_ranks(baseline, prompts)[0]
        theirs = score_metrics(found[name], prompts) | {"seconds": time.monotonic() - started}
        gaps = (scores_of([found[name]]) - scores_of([outcomes]))[0]
        metrics |= below(
            name, theirs | {"gap": theirs["score"] - own_score, "gap_error": standard_error(gaps, prompts)}
        )
        if theirs["seconds"] > _SECONDS_WORTH_A_LINE:
            echo(f"{TITLES[name]} is done")
    return metrics, found["full"]


def format_comparison(metrics: Mapping[str, float]) -> str:
    """From what ``test`` has logged."""
    rows = [("policy", "score", "against evolved", "cache size", "peak cache bytes", "policy's own", "seconds")]
    for prefix, title in {"test": "evolved", **{f"test/{name}": title for name, title in TITLES.items()}}.items():
        own = {key.removeprefix(f"{prefix}/"): value for key, value in metrics.items()}
        gap = f"{own['gap']:+.3f} ± {own['gap_error']:.3f}" if "gap" in own else ""
        sizes = (f"{own['cache_size']:,.1f}", f"{own['peak_bytes']:,.0f}", f"{own['state_bytes']:,.0f}")
        rows.append((title, f"{own['score']:.3f} ± {own['score_error']:.3f}", gap, *sizes, f"{own['seconds']:,.1f}"))
    return aligned(rows, "± is one standard error over the prompts. Sizes are means for one prompt.")
