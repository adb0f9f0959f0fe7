"""The four systems, as functions from a number of members and of snapshots to (members, time, variables, *grid).

Shallow water needs torch-harmonics.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_tasks.datamodules.lorenz.dynamics import runge_kutta

Map = Callable[[Tensor], Tensor]


def kuramoto_sivashinsky(members: int, snapshots: int) -> Tensor:
    """128 points on a ring of length 64, with a snapshot each unit of time."""
    waves = torch.arange(65, dtype=torch.float64) * math.tau / 64

    def advection(spectrum: Tensor) -> Tensor:
        return -0.5j * waves * (waves < waves[43]) * torch.fft.rfft(torch.fft.irfft(spectrum).square())

    start = torch.fft.rfft(torch.randn(members, 1, 128, dtype=torch.float64)) * (waves > 0)
    step = _integrating_factor(waves**2 - waves**4, advection, 0.05)
    return torch.fft.irfft(_recorded(step, start, 20, 100, snapshots))


def turbulence(members: int, snapshots: int) -> Tensor:
    """The vorticity of Kolmogorov flow on 32 x 32 points, with forcing at wave number 4, viscosity 0.015, drag 0.1."""
    along_y, along_x = torch.fft.fftfreq(32, 1 / 32)[:, None].double(), torch.arange(17).double()
    squares, is_kept = along_x**2 + along_y**2, (along_x < 11) & (along_y.abs() < 11)
    forcing = torch.fft.rfft2(-4 * torch.cos(4 * math.tau * torch.arange(32).double() / 32)[:, None].expand(32, 32))
    stream = 1 / squares.clamp(min=1)
    factors = 1j * torch.stack(torch.broadcast_tensors(along_y * stream, -along_x * stream, along_x, along_y))

    def advection(spectrum: Tensor) -> Tensor:
        u, v, slope_x, slope_y = torch.fft.irfft2(spectrum * factors).split(1, dim=1)
        return forcing - is_kept * torch.fft.rfft2(u * slope_x + v * slope_y)

    start = torch.fft.rfft2(torch.randn(members, 1, 32, 32, dtype=torch.float64)) * is_kept * (squares > 0)
    step = _integrating_factor(-0.015 * squares - 0.1, advection, 0.025)
    return torch.fft.irfft2(_recorded(step, start, 10, 100, snapshots))


def reaction_diffusion(members: int, snapshots: int) -> Tensor:
    """Gray and Scott's two species on 48 x 48 points, in Pearson's chaotic range, with a snapshot each 20 units."""
    feed, kill, rates = 0.018, 0.051, torch.tensor([0.08, 0.04])[:, None, None]

    def step(state: Tensor) -> Tensor:
        laplacian = sum(state.roll(shift, axis) for shift in (-1, 1) for axis in (2, 3)) - 4 * state
        u, v = state.unbind(1)
        reaction = u * v * v
        return state + rates * laplacian + torch.stack([feed * (1 - u) - reaction, reaction - (feed + kill) * v], 1)

    seeded = (torch.rand(members, 8, 8) < 0.2).repeat_interleave(6, 1).repeat_interleave(6, 2)
    start = torch.stack([1 - 0.5 * seeded, 0.25 * seeded], 1) + 0.01 * torch.rand(members, 2, 48, 48)
    return _recorded(step, start, 20, 50, snapshots)


def shallow_water(members: int, snapshots: int) -> Tensor:
    """Hourly geopotential, vorticity and divergence on 32 x 64 points, set up as neuraloperator's data set is."""
    from torch_harmonics.examples import ShallowWaterSolver

    solver = ShallowWaterSolver(32, 64, 900, lmax=11, mmax=11, grid="equiangular")
    damping = torch.stack([torch.ones_like(solver.hyperdiff), solver.hyperdiff, solver.hyperdiff])

    def step(spectrum: Tensor) -> Tensor:
        return damping * runge_kutta(solver.dudtspec, spectrum, 900)

    starts = [solver.random_initial_condition(mach=0.2) for _ in range(members)]
    return torch.stack([solver.spec2grid(_recorded(step, start, 4, 0, snapshots).transpose(0, 1)) for start in starts])


SYSTEMS = {each.__name__: each for each in (kuramoto_sivashinsky, turbulence, reaction_diffusion, shallow_water)}


def _integrating_factor(growth: Tensor, nonlinear: Map, time_step: float) -> Map:
    """Return a Runge-Kutta step in which the linear ``growth`` of each wave is exact."""
    half = (growth * time_step / 2).exp()

    def step(x: Tensor) -> Tensor:
        a = time_step * nonlinear(x)
        b = time_step * nonlinear(half * (x + a / 2))
        c = time_step * nonlinear(half * x + b / 2)
        d = time_step * nonlinear(half * (half * x + c))
        return half * (half * (x + a / 6) + (b + c) / 3) + d / 6

    return step


def _recorded(step: Map, state: Tensor, steps: int, left_out: int, snapshots: int) -> Tensor:
    """Return the state after each ``steps``, once the first ``left_out`` snapshots have passed."""
    found = [state]
    while len(found) < left_out + snapshots:
        for _ in range(steps):
            state = step(state)
        found.append(state)
    return torch.stack(found[left_out:], dim=1)
