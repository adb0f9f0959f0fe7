"""The built-in systems in torch. Each function takes one time step of (..., size) states."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

FAST_PER_SLOW = 10
_TIME_RATIO = _SIZE_RATIO = 10.0
_VISCOSITY = (2 * math.pi / 22) ** 2  # so 40 sites are the domain of length 22 that most studies use
_SITES_IN_TWO_PI = 40


def runge_kutta(tendency: Callable[[Tensor], Tensor], x: Tensor, time_step: float) -> Tensor:
    """Take one step of the classical fourth-order Runge-Kutta method."""
    a = tendency(x)
    b = tendency(x.add(a, alpha=time_step / 2))
    c = tendency(x.add(b, alpha=time_step / 2))
    d = tendency(x.add(c, alpha=time_step))
    return x.add((a + d).add(b + c, alpha=2), alpha=time_step / 6)


def lorenz96(states: Tensor, forcing: float, time_step: float) -> Tensor:
    return runge_kutta(lambda x: _advection(x, 1) - x + forcing, states, time_step)


def lorenz63(states: Tensor, forcing: float, time_step: float) -> Tensor:
    """Step the system of Lorenz (1963), with its parameters 10, 28 and 8/3."""

    def tendency(state: Tensor) -> Tensor:
        x, y, z = state.unbind(-1)
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)

    return runge_kutta(tendency, states, time_step)


def two_scale(states: Tensor, forcing: float, time_step: float) -> Tensor:
    """Step the two-scale system of Lorenz (1996), with h = 1 and b = c = J = 10.

    The slow variables come first, and the fast ones need half steps.
    """
    sites, coupling = states.shape[-1] // (1 + FAST_PER_SLOW), _TIME_RATIO / _SIZE_RATIO

    def tendency(state: Tensor) -> Tensor:
        x, y = state[..., :sites], state[..., sites:]
        slow = _advection(x, 1) - x + forcing - coupling * y.unflatten(-1, (sites, -1)).sum(-1)
        fast = _TIME_RATIO * (_SIZE_RATIO * _advection(y, -1) - y) + coupling * x.repeat_interleave(FAST_PER_SLOW, -1)
        return torch.cat([slow, fast], -1)

    return runge_kutta(tendency, runge_kutta(tendency, states, time_step / 2), time_step / 2)


def kuramoto_sivashinsky(states: Tensor, forcing: float, time_step: float) -> Tensor:
    """Step ``u_t = -u u_x - u_xx - nu u_xxxx`` by Runge-Kutta, with the stiff linear part integrated exactly."""
    sites = states.shape[-1]
    half, slope = _spectral_factors(sites, time_step, states.device)

    def change(spectrum: Tensor) -> Tensor:
        return slope * torch.fft.rfft(torch.fft.irfft(spectrum, sites).square())

    start = torch.fft.rfft(states)
    a = change(start)
    b = change(half * (start + a / 2))
    c = change(half * start + b / 2)
    d = change(half * (half * start + c))
    return torch.fft.irfft(half * (half * (start + a / 6) + (b + c) / 3) + d / 6, sites)


def _advection(x: Tensor, direction: int) -> Tensor:
    return x.roll(direction, -1) * (x.roll(-direction, -1) - x.roll(2 * direction, -1))


@cache
def _spectral_factors(sites: int, time_step: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the linear part's growth in half a step, and the factor from the spectrum of u² to the advection."""
    with torch.inference_mode(False):
        waves = torch.arange(sites // 2 + 1, dtype=torch.float64, device=device) * (_SITES_IN_TWO_PI / sites)
        growth = ((waves**2 - _VISCOSITY * waves**4) * (time_step / 2)).exp()
        # The equations keep the mean, so noise in it would never fade, and would make the whole pattern drift.
        return growth * (waves > 0), -0.5j * time_step * waves


STEPS = {
    "lorenz96": lorenz96,
    "lorenz63": lorenz63,
    "two_scale": two_scale,
    "kuramoto_sivashinsky": kuramoto_sivashinsky,
}
