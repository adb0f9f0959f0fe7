"""The error of a network that runs on its own output."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_tasks.core.errors import InputError


def lead_errors(
    step: Callable[[Tensor], Tensor], windows: Tensor, clamp: float | None = None, noise: float = 0
) -> Tensor:
    """Return the mean squared error at each lead of (batch, 1 + leads, sites) windows.

    Where the whole batch's error ``e`` reaches ``clamp``, the next lead starts from ``truth + error * clamp / e``. That
    factor is a constant to autograd, and is chosen on the device. The next lead also gets white noise, of ``noise``
    times the root of that error.
    """
    states, errors = windows[:, 0], []
    for truth in windows[:, 1:].unbind(dim=1):
        states = step(states)
        if states.shape != truth.shape:
            raise InputError(
                f"model.network: turns states of shape {tuple(truth.shape)} into {tuple(states.shape)}. "
                "Give a module that keeps the shape."
            )
        difference = states - truth
        errors.append(difference.square().mean())
        if clamp is not None and len(errors) < windows.shape[1] - 1:
            error = errors[-1].detach()
            states = torch.where(error >= clamp, torch.addcmul(truth, difference, clamp / error.clamp(clamp)), states)
        if noise and len(errors) < windows.shape[1] - 1:
            states = states + noise * errors[-1].detach().sqrt() * torch.randn_like(states)
    return torch.stack(errors)
