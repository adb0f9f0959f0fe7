"""The files that an assimilation writes."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from lightning_tasks.components.state_dicts import weights_of
from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import SettingError
from lightning_tasks.core.files import absolute, atomic_write
from lightning_tasks.lorenz.api.analysis_summary import Result
from lightning_tasks.lorenz.api.posing import Posed
from lightning_tasks.lorenz.assimilation.filters import EnsembleAnalysis
from lightning_tasks.lorenz.assimilation.fourdvar import Analysis
from lightning_tasks.lorenz.task import LorenzTask
from lightning_tasks.storage.arrays import write_arrays
from lightning_tasks.storage.checkpoint_format import write_checkpoint
from lightning_tasks.storage.figures import save_figure

FILE_NAMES = (
    "analysis.npz",
    "analysis.png",
    "analysis.nc",
    "ensemble.nc",
    "ensemble.npz",
    "twin-problem.npz",
    "twin-observations.csv",
    "updated.pth",
)
_MOST_LISTED_OBSERVATIONS = 500_000


def refuse_replacing(folder: Path, *read: Any) -> None:
    """Raise if writing the results would move a file that this job reads."""
    for file in (absolute(path) for path in read if isinstance(path, str | os.PathLike)):
        if file.resolve() in [(folder / name).resolve() for name in FILE_NAMES]:
            raise SettingError(
                "out", f"would overwrite {display_path(file)}, which this job reads. Give another folder."
            )


def write_analysis(folder: Path, result: Result, posed: Posed, updated: LorenzTask | None) -> None:
    problem, fields, clock = posed.problem, posed.layout.fields, posed.layout.clock
    times = {} if isinstance(result, Analysis) else {"time": clock.at(np.arange(1, len(result.x) + 1))}
    names = {"site_names": posed.layout.site_names} if posed.layout.site_names else {}
    write_arrays(folder / "analysis.npz", result.arrays() | times | names)
    save_figure(result.plot(), folder / "analysis.png")
    if fields is not None and times:
        states = {"": result.x} | ({"_spread": result.x_std} if isinstance(result, EnsembleAnalysis) else {})
        fields.write(folder / "analysis.nc", states, {fields.time: times["time"]})
    if isinstance(result, EnsembleAnalysis) and fields is not None:
        leading = {"member": np.arange(len(result.newest)), fields.time: times["time"][-1:]}
        fields.write(folder / "ensemble.nc", {"": result.newest[:, None]}, leading)
    elif isinstance(result, EnsembleAnalysis):
        write_arrays(folder / "ensemble.npz", {"train": result.newest[:, None]})
    if posed.is_twin and problem.b_inverse is not None:
        write_arrays(folder / "twin-problem.npz", problem.arrays())
    if posed.is_twin and times and not clock.has_dates and problem.obs.size <= _MOST_LISTED_OBSERVATIONS:
        rows, columns = np.nonzero(is_seen := np.isfinite(problem.obs_sigma))
        sites = np.asarray(problem.sites)
        table = np.stack([clock.at(rows + 1), sites[columns], problem.obs[is_seen], problem.obs_sigma[is_seen]], axis=1)
        with atomic_write(folder / "twin-observations.csv") as file:
            np.savetxt(file, table, "%.12g", ",", header="time,site,value,error", comments="")
    if updated is not None:
        weights = weights_of(updated.network.cpu())
        write_checkpoint({"net": weights, "settings": updated.architecture()}, folder / "updated.pth")
