"""What a report shows of the assimilation that lies in a run's folder."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path

from lightning_tasks.core.charts import Chart, Line

_MAX_VALUES, _MOST_POINTS = 50_000_000, 100


def _spread(run: Path, metrics: Mapping[str, float]) -> Iterator[Line]:
    from lightning_tasks.storage.arrays import read_arrays  # the config imports this file, and must not load NumPy

    path = run / "analysis" / "analysis.npz"
    if not path.is_file() or "spread" not in (arrays := read_arrays(path, _MAX_VALUES, only=("error", "spread"))):
        return
    for name, values in arrays.items():
        count = min(len(values), _MOST_POINTS)
        ends = [-(-len(values) * (point + 1) // count) for point in range(count)]
        yield Line(name, tuple((end, float(values[start:end].mean())) for start, end in pairwise([0, *ends])))


SPREAD = Chart(
    title="Spread against error",
    note="From the last assimilation. The error bars are correct where the two agree. The error needs a truth.",
    x="cycle",
    y="root mean square",
    read=_spread,
)
