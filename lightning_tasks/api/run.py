"""A run folder as Python sees it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_tasks.runtime.errors import InputError, suggest
from lightning_tasks.runtime.files import PathLike, absolute
from lightning_tasks.runtime.metrics_log import AXES, COMMAND
from lightning_tasks.runtime.run_folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_COLUMNS = 4


class Run:
    """The results in a run folder, read afresh at each use, so a run may still be going."""

    def __init__(self, path: PathLike, headline_metrics: Sequence[str] = ()) -> None:
        self.path: Path = absolute(path)
        self._headline_metrics = ["loss", *headline_metrics]

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines that training wrote to metrics.jsonl. ``pandas.DataFrame(run.metrics)`` makes a table of them."""
        return [line for line in RunFolder(self.path).metrics.read() if COMMAND not in line]

    @property
    def latest(self) -> dict[str, Any]:
        """The last value of everything that was logged."""
        return {key: value for line in self.metrics for key, value in line.items()}

    def plot(self, *names: str, x: str = "step") -> "Figure":
        """Curves against step, epoch, samples or seconds, with a panel for each name.

        A name such as ``p0loss`` shows all splits, and ``val/p0loss`` one. The default is the workload's main figures.
        """
        # Through pyplot, because a notebook displays figures only once that has been used.
        from matplotlib import pyplot

        lines = self.metrics
        keys = [key for key in self.latest if key not in AXES]
        if not keys:
            raise InputError(f"{self.path}: nothing has been logged yet. Train for longer.")
        if x not in AXES:
            raise InputError(f"x: {x!r} is no axis. {suggest(x, AXES)}")
        panels = {
            name: [key for key in keys if name in (key, key.partition("/")[2])]
            for name in names or self._headline_metrics
        }
        for name in names:
            if not panels[name]:
                raise InputError(f"{name}: is not logged in {self.path}. {suggest(name, keys)}")
        panels = {name: curves for name, curves in panels.items() if curves} or {keys[0]: keys[:1]}

        columns, rows = min(len(panels), _PLOT_COLUMNS), -(-len(panels) // _PLOT_COLUMNS)
        figure = pyplot.figure(figsize=(3.8 * columns, 3.2 * rows), layout="constrained")
        for position, (name, curves) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(rows, columns, position, xlabel=x)
            axes.set_title(name, parse_math=False)
            for key in curves:
                points = [(line[x], line[key]) for line in lines if line.get(key) is not None]
                axes.plot(*zip(*points, strict=True), label=key, marker="." if len(points) < 40 else None)
            axes.legend(fontsize=8)
            axes.grid(alpha=0.3)
        pyplot.close(figure)  # or a notebook would show it twice
        return figure
