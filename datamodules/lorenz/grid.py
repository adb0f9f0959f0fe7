"""Where a state's sites lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError


@dataclass(frozen=True)
class Grid:
    """One or two dimensions of points, with ``variables`` values at each. A state is (variables, *shape), flattened."""

    shape: Sequence[int]
    periodic: Sequence[bool] | bool = True
    variables: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.shape, Sequence) or len(self.shape) not in (1, 2):
            raise SettingError("shape", f"got {self.shape!r}; give the lengths of one or two dimensions.")
        periodic = self.periodic if isinstance(self.periodic, Sequence) else [self.periodic] * len(self.shape)
        if len(periodic) != len(self.shape):
            raise SettingError("periodic", f"the grid has {len(self.shape)} dimensions. Give true or false for each.")
        object.__setattr__(self, "shape", tuple(checks.count("shape", length) for length in self.shape))
        object.__setattr__(self, "periodic", tuple(checks.flag("periodic", wraps) for wraps in periodic))
        checks.count("variables", self.variables)

    @property
    def points(self) -> int:
        return math.prod(self.shape)

    @property
    def sites(self) -> int:
        return self.variables * self.points

    @property
    def wraps(self) -> tuple[bool, ...]:
        return tuple(np.atleast_1d(self.periodic).tolist())

    @property
    def is_ring(self) -> bool:
        return self.variables == 1 and self.wraps == (True,)

    def describe(self) -> str:
        if self.variables == 1 and len(self.shape) == 1:
            return f"{self.sites:,} sites"
        variables = f"{self.variables:,} variables" if self.variables > 1 else "1 variable"
        return variables if self.points == 1 else f"{variables} at {' x '.join(map(str, self.shape))} points"

    def along(self, dimension: int, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (length, offsets) places at these offsets from each place, and which of them exist.

        Past an edge, the edge stands in.
        """
        length = self.shape[dimension]
        wanted = np.arange(length)[:, None] + offsets
        places = wanted % length if self.wraps[dimension] else wanted.clip(0, length - 1)
        return places, (places == wanted) | self.wraps[dimension]

    def neighbours(self, reach: int) -> np.ndarray:
        """Return the (points, stencil) neighbours of each point, with ``reach`` points on each side."""
        stencils = np.zeros((1, 1), int)
        for dimension, length in enumerate(self.shape):
            within = min(reach, length - 1)
            places = self.along(dimension, np.arange(-within, within + 1))[0]
            stencils = (stencils[:, None, :, None] * length + places[:, None]).reshape(len(stencils) * length, -1)
        return stencils
