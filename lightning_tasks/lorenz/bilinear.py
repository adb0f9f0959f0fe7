"""A network with the form of the equations: it learns a local, quadratic tendency, and integrates that."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_tasks.core import checks
from lightning_tasks.datamodules.lorenz.dynamics import runge_kutta


class Bilinear(nn.Module):
    """Advances (batch, sites) states by Runge-Kutta steps of the tendency ``l + sum_j w_j u_j v_j``.

    ``u``, ``v`` and ``l`` are the channels of one circular convolution. Lorenz-96's own tendency is of this form.

    Args:
        substeps: The steps in one call.
        interval: The time that one call stands for, which is the unit of the learnt tendency.
        products: The number of terms ``u_j v_j``.
        reach: How many neighbours on each side a site sees.
    """

    def __init__(self, substeps: int = 1, interval: float = 0.05, products: int = 4, reach: int = 2) -> None:
        super().__init__()
        self.substeps = checks.count("substeps", substeps, at_most=1000)
        self.interval = checks.number("interval", interval, above=0)
        self.reach = checks.count("reach", reach, at_most=100)
        self.weights = nn.Parameter(0.1 * torch.randn(checks.count("products", products, at_most=1000)))
        self.features = nn.Conv1d(1, 2 * len(self.weights) + 1, 2 * self.reach + 1)

    def forward(self, states: Tensor) -> Tensor:
        return self.stepper()(states)

    def stepper(self) -> Callable[[Tensor], Tensor]:
        """Return the network as a function of states, with its weights multiplied out once into a quadratic form."""
        rows = torch.cat([self.features.weight[:, 0], self.features.get_parameter("bias")[:, None]], dim=1)
        u, v = rows[:-1].chunk(2)
        form = (u.T * self.weights) @ v
        quadratic, constant = form[:-1, :-1], form[-1, -1] + rows[-1, -1]
        linear = (form[:-1, -1] + form[-1, :-1] + rows[-1, :-1])[:, None]
        offsets = torch.arange(-self.reach, self.reach + 1, device=rows.device)
        time_step = self.interval / self.substeps

        def step(states: Tensor) -> Tensor:
            sites = states.shape[-1]
            neighbours = ((offsets[:, None] + torch.arange(sites, device=rows.device)) % sites).flatten()

            def tendency(x: Tensor) -> Tensor:
                near = x.index_select(0, neighbours).view(len(offsets), -1)
                return ((torch.addmm(linear, quadratic, near) * near).sum(dim=0) + constant).view_as(x)

            x = states.reshape(-1, sites).T.contiguous()
            for _ in range(self.substeps):
                x = runge_kutta(tendency, x, time_step)
            return x.T.reshape(states.shape)

        return step
