"""A network that knows no equations: a small convolutional tendency under Runge-Kutta steps, on any grid."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_tasks.core import checks
from lightning_tasks.datamodules.lorenz.equations import runge_kutta
from lightning_tasks.datamodules.lorenz.grid import Grid

_PATTERNS = 16


class General(nn.Module):
    """(batch, sites) to the next state. Untrained, it is persistence.

    A gated convolution reads each point's neighbours, and gated residual layers then work on each point alone. A grid
    with edges is taken to be a place, whose points differ: each gets a bias of its own, and all see a few learnt
    patterns of the whole state, from which the time of day can be told, say.

    Args:
        width: The hidden channels.
        layers: The residual ones.
        reach: How many neighbours on each side a point sees.
        substeps: The Runge-Kutta steps in one call.
        shape: The grid's, as in ``Grid``. The data fills it in. Default: a ring of any size.
        periodic: The same.
        variables: The same.
    """

    def __init__(
        self,
        width: int = 32,
        layers: int = 1,
        reach: int = 2,
        substeps: int = 1,
        shape: Sequence[int] | None = None,
        periodic: Sequence[bool] | bool = True,
        variables: int = 1,
    ) -> None:
        super().__init__()
        width, self.reach = checks.count("width", width, at_most=4096), checks.count("reach", reach, at_most=20)
        self.substeps = checks.count("substeps", substeps, at_most=1000)
        self.grid = None if shape is None else Grid(shape, periodic, variables)
        grid = self.grid or Grid([2 * self.reach + 1])
        self.stencil = nn.Linear(grid.variables * grid.neighbours(self.reach).shape[1], 2 * width)
        self.layers = nn.ModuleList(
            nn.Linear(width, 2 * width) for _ in range(checks.count("layers", layers, at_least=0, at_most=100))
        )
        self.head = nn.Linear(width, grid.variables)
        nn.init.zeros_(self.head.weight), nn.init.zeros_(self.head.get_parameter("bias"))
        self.place = None if all(grid.wraps) or grid.points == 1 else _Place(grid, 2 * width)

    def forward(self, states: Tensor) -> Tensor:
        grid = self.grid or Grid([int(states.shape[-1])])
        neighbours = _neighbours(grid, self.reach, states.device)
        x = states.reshape(-1, grid.variables, grid.points).permute(2, 0, 1)  # points first, so a gather copies rows
        bias = None if self.place is None else self.place(states.reshape(-1, grid.sites))

        def tendency(x: Tensor) -> Tensor:
            near = x.index_select(0, neighbours).unflatten(0, (grid.points, -1)).transpose(1, 2).flatten(2)
            hidden = self.stencil(near.contiguous())
            hidden = _gated(hidden if bias is None else hidden + bias)
            for layer in self.layers:
                hidden = hidden + _gated(layer(hidden))
            return self.head(hidden)

        for _ in range(self.substeps):
            x = runge_kutta(tendency, x, 1 / self.substeps)
        return x.permute(1, 2, 0).reshape(states.shape)


class _Place(nn.Module):
    """From (batch, sites) states to a (points, batch, channels) bias."""

    def __init__(self, grid: Grid, channels: int) -> None:
        super().__init__()
        self.own = nn.Parameter(torch.zeros(grid.points, 1, channels))
        self.patterns = nn.Parameter(0.1 * torch.randn(_PATTERNS, grid.sites))
        self.mixing = nn.Linear(_PATTERNS, channels, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.own + self.mixing(functional.linear(states, self.patterns) * (10 / states.shape[1]))


def _gated(hidden: Tensor) -> Tensor:
    gates, values = hidden.chunk(2, -1)
    return functional.silu(gates) * values


@lru_cache(8)
def _neighbours(grid: Grid, reach: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(grid.neighbours(reach).ravel(), device=device)
