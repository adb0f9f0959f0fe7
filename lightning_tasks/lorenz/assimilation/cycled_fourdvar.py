"""4D-Var window after window, in the manner of DAPPER's Var4D."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from lightning_tasks.lorenz.assimilation.cycles import Cycles, Tensors, run_cycles
from lightning_tasks.lorenz.assimilation.fourdvar import Minimiser, minimise, rms
from lightning_tasks.lorenz.assimilation.problem import Problem
from lightning_tasks.lorenz.network import Surrogate
from lightning_tasks.lorenz.physical import Model, Physical
from lightning_tasks.lorenz.plots import analysis_figure
from lightning_tasks.storage.figures import as_png

_TOLERANCE = 1e-3  # of a cost whose noise is several units


@dataclass
class CycledAnalysis(Cycles):
    """Each cycle's analysis ``x`` at its newest observation, its ``cost``, and its RMSE if the truth is known.

    At the minimum, twice the cost is the squared innovations over their covariance, which gives ``innovations``.
    """

    x: np.ndarray
    cost: np.ndarray
    evaluations: int
    error: np.ndarray | None
    innovations: np.ndarray

    def __repr__(self) -> str:
        return f"CycledAnalysis({len(self.x):,} cycles in {self.evaluations:,} evaluations)"

    def _repr_png_(self) -> bytes:
        return as_png(self.plot())

    def plot(self) -> Figure:
        return analysis_figure(self.cost, self.error, settled_from=self.settled_from)

    def arrays(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def errors_of(states: np.ndarray, problem: Problem) -> np.ndarray | None:
    """Return the differences of (cycles, sites) states from the truth, or None if that is not known."""
    return None if problem.truth is None or problem.truth.ndim < 2 else states - problem.truth[1 : len(states) + 1]


def for_cycling(minimiser: Minimiser) -> Minimiser:
    """Return the minimiser with the looser default tolerance that suffices in cycles."""
    return replace(minimiser, tolerance=_TOLERANCE if minimiser.tolerance is None else minimiser.tolerance)


def cycle(
    problem: Problem,
    model: Model,
    minimiser: Minimiser,
    cycles: int,
    window: int,
    physical: Physical | None = None,
    progress: Path | None = None,
) -> CycledAnalysis:
    """Run 4D-Var over a window of ``window`` observation intervals, which slides by one in each cycle.

    Each cycle takes in only the newest observation, since the earlier ones are in its background already.
    ``progress`` is the file from which ``run_cycles`` resumes.
    """
    minimiser, is_updated = for_cycling(minimiser), minimiser.update_every is not None
    weights = model.state_dict() if is_updated and isinstance(model, Surrogate) else {}

    def step(state: Tensors, newest: int) -> tuple[Tensors, Tensors]:
        for name, weight in weights.items():
            weight.copy_(state[name])
        length = min(newest + 1, window)
        one = problem.at(newest, state["background"].cpu().numpy(), length)
        timed = model.later((newest + 1 - length) * problem.obs_every)
        analysis = minimise(one, timed, minimiser, physical if is_updated else None)
        start = torch.tensor(analysis.x, device=minimiser.device)
        following = timed.rollout(start[None], one.obs_every)[0]
        state = {"background": following[problem.obs_every - 1] if length == window else start}
        record = {"x": following[-1], "costs": start.new_tensor([analysis.cost[-1], analysis.evaluations])}
        return state | {name: weight.clone() for name, weight in weights.items()}, record

    first = {"background": torch.tensor(problem.background, device=minimiser.device)}
    found = run_cycles(step, first | {name: weight.clone() for name, weight in weights.items()}, cycles, progress)[1]
    (costs, evaluations), errors = found["costs"].T, errors_of(found["x"], problem)
    innovations = np.stack([2 * costs, np.isfinite(problem.obs_sigma[:cycles]).sum(axis=1)], axis=1)
    return CycledAnalysis(
        found["x"], costs, int(evaluations.sum()), None if errors is None else rms(errors), innovations
    )
