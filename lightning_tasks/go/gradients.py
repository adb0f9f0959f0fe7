"""What happens to the gradient between the backward pass and the optimiser. Nothing here reads from the device."""

import math

import torch
from torch import Tensor

from lightning_tasks.go.architecture import SQUARED_GAINS
from lightning_tasks.go.layers.blocks import Unit
from lightning_tasks.go.network import GoNetwork


def double_centre_taps(network: GoNetwork) -> None:
    """Give the centre of each unit's 3x3 kernel the gradient that a parallel 1x1 convolution would add."""
    for unit in network.modules():
        if isinstance(unit, Unit) and unit.convpool is None and unit.conv.kernel_size == (3, 3):
            gradient = unit.conv.weight.grad
            if gradient is not None:
                gradient[:, :, 1, 1] *= 2


def clip_gradients(gradients: list[Tensor], cap: float) -> Tensor:
    """Scale the gradients down to a joint norm of ``cap``, or to zero if that is not finite. Returns the old norm."""
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, (cap / (norm + 1e-6)).clamp(max=1.0))
    # An infinite norm has made every entry 0 or NaN, and a NaN norm has made all of them NaN.
    for gradient in gradients:
        gradient.nan_to_num_(0.0)
    return norm


def statistic_names(network: GoNetwork) -> list[str]:
    """Return the names of the metrics in ``gradient_statistics``."""
    return [f"{name}.{kind}_batch" for name in _watched(network) for kind in ("SCALE", "GRADSC", "OGRADSC")]


@torch.no_grad()
def gradient_statistics(network: GoNetwork) -> Tensor:
    """Return the size of each weight and gamma, of its gradient, and of the gradient's part orthogonal to it.

    Sizes are root mean squares over ``gain / sqrt(channels)``.
    """
    gain, metrics = math.sqrt(SQUARED_GAINS[network.arch.activation]), []
    for weight in _watched(network).values():
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        turning = gradient - weight * ((gradient * weight).sum() / (weight.square().sum() + 1e-20))
        sizes = torch.stack([weight, gradient, turning]).flatten(1).square().mean(dim=1).sqrt()
        metrics.append(sizes * (math.sqrt(weight.shape[1]) / gain))
    return torch.cat(metrics)


def _watched(network: GoNetwork) -> dict[str, Tensor]:
    return {name: weight for name, weight in network.named_parameters() if name.endswith((".weight", ".gamma"))}
