"""A system's trajectories as NetCDF files, which are made once, and the scores of a surrogate on them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import xarray
from torch import Tensor

from benchmarks.pdes.systems import SYSTEMS

PARTS = {"train": (40, 60), "val": (8, 60), "test": (16, 60), "long": (2, 1001)}  # members and snapshots
LEADS = 10


def is_sphere(system: str) -> bool:
    return system == "shallow_water"


def file_of(folder: Path, system: str, part: str) -> Path:
    if not (path := folder / f"{system}-{part}.nc").exists():
        torch.manual_seed(list(PARTS).index(part))
        states = SYSTEMS[system](*PARTS[part]).float().numpy()
        grid = dict(zip("yx"[-(states.ndim - 3) :], map(np.arange, states.shape[3:]), strict=True))
        if is_sphere(system):
            grid = {"lat": np.linspace(90, -90, states.shape[3]), "lon": np.arange(0, 360, 360 / states.shape[4])}
        fields = {f"v{index}": (("member", "time", *grid), states[:, :, index]) for index in range(states.shape[2])}
        folder.mkdir(parents=True, exist_ok=True)
        xarray.Dataset(fields, {"time": np.arange(states.shape[1]), **grid}).to_netcdf(path)
    return path


class Data:
    """A system's parts as (members, time, variables, *grid), in the standard deviations of the training part."""

    def __init__(self, folder: Path, system: str) -> None:
        self.folder, self.system = folder, system
        train = self._read("train")
        others = [0, 1, *range(3, train.dim())]
        self.mean, self.std = train.mean(others, keepdim=True)[0], train.std(others, keepdim=True)[0]
        rows = torch.linspace(-1, 1, train.shape[3]).mul(torch.pi / 2).cos().clamp(min=0)[:, None]
        self.areas = rows / rows.mean() if is_sphere(system) else torch.ones(())

    def __getitem__(self, part: str) -> Tensor:
        return (self._read(part) - self.mean) / self.std

    @torch.no_grad()
    def rollout_error(self, step: Callable[[Tensor], Tensor], part: str) -> float:
        """Return the RMSE after ten steps from each tenth snapshot, which is infinite if they blow up."""
        windows = self[part].unfold(1, LEADS + 1, LEADS).flatten(0, 1)
        states = windows[..., 0].contiguous()
        for _ in range(LEADS):
            states = step(states)
        return ((states - windows[..., -1]).square() * self.areas).mean().sqrt().nan_to_num(torch.inf, torch.inf).item()

    @torch.no_grad()
    def long_run(self, step: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """Compare 1,000 steps with the truth's, by their largest value and by the spectrum of the last 500.

        The spectrum is along the last dimension. Its figure is the largest factor by which a wave number's power is
        off, among those that have a ten-thousandth of the strongest's. A variable's mean is left out.
        """
        truth = self["long"]
        states = [truth[:, 0]]
        while len(states) < truth.shape[1]:
            states.append(step(states[-1]))
        run = torch.stack(states, dim=1)
        found, true = (
            (torch.fft.rfft(each[:, 500:])[..., 1:].abs().square() * self.areas).flatten(0, -2).mean(0)
            for each in (run, truth)
        )
        factors = (found / true).log().abs().exp()[true > 1e-4 * true.max()]
        return {"largest": (run.abs().max() / truth.abs().max()).item(), "spectrum": factors.max().item()}

    def _read(self, part: str) -> Tensor:
        with xarray.open_dataset(file_of(self.folder, self.system, part)) as dataset:
            return torch.tensor(dataset.to_dataarray().to_numpy()).movedim(0, 2)
