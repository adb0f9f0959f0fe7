"""The part of the multiscale network that sees the whole grid, as a spectral model of the flow would."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_tasks.datamodules.lorenz.grid import Grid
from lightning_tasks.lorenz.waves import Filters, Waves

_FILTERS = 2  # of each variable, for its values and for each of its slopes
TERMS = 2  # of each variable's tendency, which are filtered apart
Reading = Callable[[Tensor], tuple[Tensor, Tensor]]
Writing = Callable[[Tensor, Tensor, Tensor], Tensor]


class Far(nn.Module):
    """Filters the state on its way into the hidden layers, and the tendency on its way out.

    The filtered fields and their slopes can be a stream function and its winds, whose products the gates then form.
    With the ``neighbours`` of all variables they also reach the tendency directly, for linear waves and diffusion.
    """

    def __init__(self, grid: Grid, modes: int, gates: int, neighbours: int, inputs: int) -> None:
        super().__init__()
        self.waves, self.variables = Waves(grid, modes), grid.variables
        self.filters = nn.ModuleList(Filters(self.waves, _FILTERS * grid.variables) for _ in range(self.waves.kinds))
        features = self.waves.kinds * _FILTERS * grid.variables
        self.to_gates = nn.Linear(features, gates, bias=False)
        self.to_terms = nn.Parameter(torch.zeros(TERMS * grid.variables, neighbours + features))
        # The last of these act on the state itself.
        self.of_terms = Filters(self.waves, (TERMS + 1) * grid.variables, is_fine=True)
        self.of_inputs = Filters(self.waves, inputs) if inputs else None
        self.from_inputs = nn.Parameter(torch.zeros(gates, inputs)) if inputs else None

    def bias(self, given: Tensor) -> Tensor:
        """Return what (inputs, N, points) static fields and forcings add to the gates."""
        assert self.of_inputs is not None and self.from_inputs is not None
        return self.from_inputs @ self.waves.synthesise(self.waves.analyse(given) * self.of_inputs(self.waves))

    def prepared(self) -> tuple[Reading, Writing]:
        """Return its two halves, with the filters computed once for all of a step's tendencies.

        The first turns (variables, N, points) states into their coefficients and their (features, N x points) features.
        The second turns the coefficients, the neighbours with the features, and the network's terms into the tendency.
        """
        waves, variables = self.waves, self.variables
        factors = [each(waves, kind > 0).unflatten(1, (_FILTERS, variables)) for kind, each in enumerate(self.filters)]
        last = self.of_terms(waves)

        def read(states: Tensor) -> tuple[Tensor, Tensor]:
            found = waves.analyse(states)
            filtered = [(each * found[:, None]).flatten(1, 2) for each in factors]
            return found, torch.cat([waves.synthesise(each, kind) for kind, each in enumerate(filtered)])

        def write(coefficients: Tensor, seen: Tensor, terms: Tensor) -> Tensor:
            terms = torch.addmm(terms, self.to_terms, seen)
            found = waves.analyse(terms.unflatten(1, (-1, waves.rows * waves.columns)))
            filtered = (torch.cat([found, coefficients], dim=1) * last).unflatten(1, (-1, variables)).sum(dim=1)
            return terms[:variables] + waves.synthesise(filtered)

        return read, write
