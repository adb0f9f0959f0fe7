"""A network that knows no equations: a small convolutional tendency under Runge-Kutta steps, on any grid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.lorenz.dynamics import runge_kutta
from lightning_tasks.datamodules.lorenz.grid import Grid
from lightning_tasks.lorenz.far import TERMS, Far
from lightning_tasks.lorenz.inputs import HARMONICS
from lightning_tasks.lorenz.pieces import in_pieces

_PLACE_RATE = 0.1  # a point's own bias has few samples, so beside waves it learns more slowly than the shared weights


class General(nn.Module):
    """Advances (batch, sites) states on any grid. Before training it is the identity.

    A gated convolution reads each point's neighbours, and gated residual layers then work on each point alone. A grid
    with edges is taken to be a place, whose points differ, so each gets a bias of its own.

    With ``modes`` it is the multiscale network. The gates then also read the grid's waves, as ``Far`` describes, each
    point has a source of its own, and each latitude a bias.

    With a ``period`` or ``inputs`` it takes (batch, channels, *shape), as ``Inputs`` lays that out.

    Args:
        width: The number of hidden channels.
        layers: The number of residual layers.
        reach: How many neighbours on each side a point sees.
        substeps: The Runge-Kutta steps in one call.
        shape: The grid's shape. The default is a ring of any size. A task takes this and what follows from its data.
        periodic: Whether each of the grid's dimensions wraps round.
        variables: The number of values at each point.
        bound: The limit on each value's size, without which the tendency would overflow outside the data's range.
        period: The calls in a day or a year. The harmonics of the phase then follow the state's channels.
        inputs: The number of further channels, which hold static fields and forcings.
        latitudes: The degrees of a globe's rows. The neighbours then lie across the poles too.
        latitude_axis: The dimension of those rows.
        modes: The most times that a wave fits into a dimension. Shorter ones are left to the neighbours.
        changes: Each variable's usual change in a call, which is the unit of its tendency. The default is 1.
    """

    neighbours: Tensor
    changes: Tensor

    def __init__(
        self,
        width: int = 16,
        layers: int = 1,
        reach: int = 2,
        substeps: int = 1,
        shape: Sequence[int] | None = None,
        periodic: Sequence[bool] | bool = True,
        variables: int = 1,
        bound: float | None = None,
        period: float | None = None,
        inputs: int = 0,
        latitudes: Sequence[float] | None = None,
        latitude_axis: int = 0,
        modes: int = 0,
        changes: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        width, self.reach = (
            checks.count("width", width, at_most=4096),
            checks.count("reach", reach, at_least=0, at_most=20),
        )
        self.substeps = checks.count("substeps", substeps, at_most=1000)
        self.bound, self.period = checks.optional_positive("bound", bound), checks.optional_positive("period", period)
        self.grid = None if shape is None else Grid(shape, periodic, variables, latitudes, latitude_axis)
        grid = self.grid or Grid([2 * self.reach + 1])
        self.register_buffer("neighbours", torch.tensor(grid.neighbours(self.reach).T.copy()), persistent=False)
        self.stencil = nn.Linear(grid.variables * len(self.neighbours), 2 * width)
        self.layers = nn.ModuleList(
            nn.Linear(width, 2 * width) for _ in range(checks.count("layers", layers, at_least=0, at_most=100))
        )
        self.head = nn.Linear(width, grid.variables * (TERMS if modes else 1))
        nn.init.zeros_(self.head.weight[: grid.variables])  # the further terms' filters start at 0 instead
        nn.init.zeros_(self.head.bias)
        is_uniform = all(grid.wraps) or grid.points == 1
        self.place = None if is_uniform else nn.Parameter(torch.zeros(grid.points, 1, 2 * width))
        self.season = None if period is None else nn.Linear(2 * HARMONICS, 2 * width, bias=False)
        self.inputs = checks.count("inputs", inputs, at_least=0)
        self.given = nn.Linear(inputs * len(self.neighbours), 2 * width, bias=False) if inputs else None
        self.far, self.source, self.zones, self.variables = None, None, None, grid.variables
        if checks.count("modes", modes, at_least=0, at_most=512):
            if self.grid is None:
                raise SettingError("modes", "waves need a grid. Give its shape too, or use a LorenzDataModule.")
            self.far = Far(grid, modes, 2 * width, self.stencil.in_features, inputs)
            self.source = nn.Parameter(torch.zeros(grid.variables, grid.points)) if is_uniform else None
            rows = [length if axis == latitude_axis else 1 for axis, length in enumerate(grid.shape)]
            self.zones = None if latitudes is None else nn.Parameter(torch.zeros(2 * width, *rows))
        self.register_buffer("changes", torch.tensor(changes or [1.0])[:, None, None], persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        points = 0 if self.grid is None or states.dim() < 2 else self.grid.points
        return in_pieces(self._advanced, states, points, self.parameters())

    def _advanced(self, states: Tensor) -> Tensor:
        variables, shape, given = self.variables, states.shape, states
        if self.season is not None or self.given is not None:
            shape, given = states[:, :variables].shape, states[:, variables:].flatten(2).transpose(0, 1)
            states = states[:, :variables].flatten(1)
        points = states.shape[-1] // variables
        # As (channels, batch, points), each gate and value is one contiguous block.
        x = states.reshape(-1, variables, points).transpose(0, 1).contiguous()
        neighbours, kernel = self._neighbours(points), _kernel(self.stencil, variables)
        bias = self._bias(x, given, neighbours)
        gated = _gated if self.far is None else _gated_quickly
        if self.far is not None:
            (read, write), kernel = self.far.prepared(), torch.cat([kernel, self.far.to_gates.weight], dim=1)

        def tendency(x: Tensor) -> Tensor:
            seen = _gathered(x := self._bounded(x), neighbours)
            if self.far is not None:
                coefficients, features = read(x)
                seen = torch.cat([seen, features])
            hidden = gated(torch.addmm(bias, kernel, seen))
            for layer in self.layers:
                hidden = hidden + gated(_applied(layer, hidden))
            found = _applied(self.head, hidden)
            if self.far is None:
                return found.view_as(x)
            found = write(coefficients, seen, found).view_as(x)
            return self.changes * (found if self.source is None else found + self.source[:, None])

        for _ in range(self.substeps):
            x = runge_kutta(tendency, x, 1 / self.substeps)
        x = x if self.training else self._bounded(x)  # in training, a value at the bound must still get a gradient
        return x.transpose(0, 1).reshape(shape)

    def _neighbours(self, points: int) -> Tensor:
        """Return the flattened (stencil, points) indices of each point's neighbours."""
        if self.grid is not None:
            return self.neighbours.flatten()
        places = torch.arange(-self.reach, points + self.reach, device=self.neighbours.device) % points
        return places.unfold(0, points, 1).flatten()

    def _bounded(self, x: Tensor) -> Tensor:
        return x if self.bound is None else x.clamp(-self.bound, self.bound)

    def _bias(self, x: Tensor, given: Tensor, neighbours: Tensor) -> Tensor:
        """Return all that does not depend on the state, which broadcasts to (channels, batch x points)."""
        bias = self.stencil.bias[:, None, None]
        if self.place is None and self.zones is None and self.season is None and self.given is None:
            return bias[:, 0]
        if self.place is not None:
            bias = bias + self.place.permute(2, 1, 0) * (1 if self.far is None else _PLACE_RATE)
        if self.zones is not None and self.grid is not None:
            bias = bias + self.zones.expand(-1, *self.grid.shape).flatten(1)[:, None]
        if self.season is not None:  # whose channels are the same at each point
            bias = bias + (self.season.weight @ given[: 2 * HARMONICS, :, 0])[..., None]
        bias = bias.expand(-1, *x.shape[1:]).flatten(1)
        if self.given is None:
            return bias
        bias = torch.addmm(bias, _kernel(self.given, self.inputs), _gathered(given[-self.inputs :], neighbours))
        return bias if self.far is None else bias + self.far.bias(given[-self.inputs :])


def _gathered(fields: Tensor, neighbours: Tensor) -> Tensor:
    """Return the (channels x stencil, batch x points) neighbours of (channels, batch, points) fields."""
    channels, batch, points = fields.shape
    places = neighbours.view(1, -1, 1, points).expand(channels, -1, batch, -1)
    return fields[:, None].expand_as(places).gather(3, places).flatten(2).flatten(0, 1)


def _kernel(stencil: nn.Linear, channels: int) -> Tensor:
    """Return a stencil's kernel.

    Its parameters act on a point and on its neighbours' differences from it, since neighbours in a smooth field are
    alike.
    """
    weights = stencil.weight.unflatten(1, (channels, -1))
    size = weights.shape[2]
    is_middle = torch.arange(size, device=weights.device) == size // 2
    others = weights * ~is_middle * min(1, 5 / size)
    return torch.where(is_middle, weights - others.sum(2, keepdim=True), others).flatten(1)


def _applied(layer: Any, features: Tensor) -> Tensor:
    """Apply a linear layer to features that have their channels first."""
    return torch.addmm(layer.bias[:, None], layer.weight, features)


def _gated(hidden: Tensor) -> Tensor:
    """Gate the features.

    Near 0 this is a product, as in most dynamics, and far out it grows only linearly, which keeps long rollouts stable.
    """
    gates, values = hidden.chunk(2)
    return gates.tanh() * values


def _gated_quickly(hidden: Tensor) -> Tensor:
    """Gate the features by a sigmoid, which is one kernel, and on a CPU several times as fast."""
    return nn.functional.glu(hidden, dim=0)
