"""What a report shows of the last ``test`` of an eviction policy."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from lightning_tasks.core.charts import Chart, Line

_SCORE = re.compile(r"test/(at_[^/]+/)?(?:(\w+)/)?score")


def _cache_scores(run: Path, metrics: Mapping[str, float]) -> Iterator[Line]:
    if not (full := metrics.get("test/full/cache_bytes")):
        return
    by_policy = defaultdict(set)
    for match in filter(None, map(_SCORE.fullmatch, metrics)):
        start, baseline = match[0].removesuffix("score"), match[2]
        if f"{start}cache_bytes" in metrics:  # the scores of single tasks have none
            held = metrics[f"{start}cache_bytes"] + (0 if baseline == "full" else metrics[f"{start}policy_bytes"])
            by_policy[baseline].add((100 * held / full, metrics[match[0]], metrics[f"{start}score_error"]))
    for baseline, points in sorted(by_policy.items(), key=lambda entry: entry[0] is not None):
        yield Line(baseline or "the run's policy", tuple(sorted(points)), is_baseline=baseline is not None)


CACHE_SCORES = Chart(
    title="Score against cache size",
    note="From the last test, with one standard error. A size counts all that the policy holds.",
    x="% of the full cache's bytes",
    y="score",
    read=_cache_scores,
)
