"""4D-Var window after window, in the manner of DAPPER's Var4D."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError
from lightning_tasks.lorenz.fourdvar import Minimiser, minimise, rms
from lightning_tasks.lorenz.physical import Model, Physical
from lightning_tasks.lorenz.plots import analysis_figure
from lightning_tasks.lorenz.problem import Problem
from lightning_tasks.storage.figures import as_png

_TOLERANCE = 1e-3  # of a cost whose noise is several units
_SETTLING_FRACTION = 0.1


@dataclass
class CycledAnalysis:
    """For each cycle: the analysis ``x`` at its newest observation, its ``cost``, and its RMSE if that is known."""

    x: np.ndarray
    cost: np.ndarray
    evaluations: int
    error: np.ndarray | None

    def __repr__(self) -> str:
        return f"CycledAnalysis({len(self.x):,} cycles in {self.evaluations:,} evaluations)"

    def _repr_png_(self) -> bytes:
        return as_png(self.plot())

    def plot(self) -> Figure:
        return analysis_figure(self.cost, self.error, settled_from=self.settled_from)

    @property
    def settled_from(self) -> int:
        """The first cycle that counts towards ``mean_error``."""
        return int(_SETTLING_FRACTION * len(self.x))

    @property
    def mean_error(self) -> float | None:
        return None if self.error is None else float(self.error[self.settled_from :].mean())

    def arrays(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def cycle(
    problem: Problem,
    model: Model,
    minimiser: Minimiser,
    cycles: int,
    window: int,
    physical: Physical | None = None,
    report: Callable[[int], None] = lambda done: None,
) -> CycledAnalysis:
    """The window spans so many observation intervals, and slides by one.

    Each cycle takes in only the newest observation, since the earlier ones are in its background already.
    """
    checks.count("window", window)
    if checks.count("cycles", cycles) > len(problem.obs):
        raise SettingError("cycles", f"the problem has {len(problem.obs):,} observation times. Give at most as many.")
    minimiser = replace(minimiser, tolerance=_TOLERANCE if minimiser.tolerance is None else minimiser.tolerance)
    background, ends, costs, evaluations = problem.background, [], [], 0
    for newest in range(cycles):
        length = min(newest + 1, window)
        latest = {"obs": problem.obs[newest, None], "obs_sigma": problem.obs_sigma[newest, None]}
        one = replace(problem, background=background, truth=None, obs_every=length * problem.obs_every, **latest)
        analysis = minimise(one, model, minimiser, physical if minimiser.update_every else None)
        with torch.no_grad():
            following = (
                model.rollout(torch.tensor(analysis.x[None], device=minimiser.device), one.obs_every)[0].cpu().numpy()
            )
        background = following[problem.obs_every - 1] if length == window else analysis.x
        ends.append(following[-1])
        costs.append(analysis.cost[-1])
        evaluations += analysis.evaluations
        report(newest + 1)
    error = None if problem.truth is None or problem.truth.ndim < 2 else rms(ends - problem.truth[1 : cycles + 1])
    return CycledAnalysis(np.array(ends), np.array(costs), evaluations, error)
