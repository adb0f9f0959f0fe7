"""The network's smallest parts: initialised convolutions and linear layers, activations and board pooling."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_tasks.components.modes import at_least_float32
from lightning_tasks.go.architecture import SQUARED_GAINS

_ACTIVATIONS = {kind.__name__.lower(): kind for kind in (nn.ELU, nn.Mish, nn.GELU, nn.Hardswish, nn.SiLU, nn.Identity)}
# The standard deviation of a unit normal cut at -2 and 2.
_TRUNCATED_STD = 0.87962566103423978


class Board(NamedTuple):
    """The points of the L x L tensors that lie on each row's board."""

    mask: Tensor  # (N, 1, L, L), 1 on the board
    area: Tensor  # (N, 1)
    size_offset: Tensor  # (N, 1): (sqrt(area) - 14) / 10
    points: Tensor  # (), the area of the whole batch
    logit_bounds: list[Tensor] | None = None  # if given, each attention layer adds its own, (N, heads)

    @classmethod
    def from_planes(cls, planes: Tensor) -> Self:
        """Return the board that input plane 0 marks."""
        mask = planes[:, :1].contiguous()
        area = at_least_float32(mask).sum((2, 3))
        return cls(mask, area, (area.sqrt() - 14) / 10, area.sum())


def pool(features: Tensor, board: Board) -> Tensor:
    """Pool masked (N, C, L, L) features to (N, 3C): the mean, the mean scaled by board size, and the maximum."""
    features = at_least_float32(features)
    mean = features.sum((2, 3)) / board.area
    # Activations stay above -1, so this lowers the off-board zeros below every point of the board.
    highest = (features + (board.mask - 1)).flatten(2).max(dim=2).values
    return torch.cat([mean, mean * board.size_offset, highest], dim=1)


def pool_for_value(features: Tensor, board: Board) -> Tensor:
    """Pool masked (N, C, L, L) features to (N, 3C): the mean times 1, a linear and a quadratic function of size."""
    mean = at_least_float32(features).sum((2, 3)) / board.area
    return torch.cat([mean, mean * board.size_offset, mean * (board.size_offset.square() - 0.1)], dim=1)


def convolve_together(x: Tensor, *layers: nn.Conv2d) -> tuple[Tensor, ...]:
    """Return each layer's output from one convolution, which reads the input and writes its gradient only once."""
    outputs = F.conv2d(x, torch.cat([layer.weight for layer in layers]), padding=layers[0].padding)
    return outputs.split_with_sizes([layer.out_channels for layer in layers], dim=1)


def activation(name: str) -> nn.Module:
    """Return the activation that KataGo's config calls ``name``."""
    # Each is given a tensor that nothing else reads, and ReLU's gradient needs only its result.
    return nn.ReLU(inplace=True) if name == "relu" else _ACTIVATIONS[name]()


def initial_values(like: Tensor, scale: float, feeds: str, fan_in: int) -> Tensor:
    """Draw a truncated normal of deviation ``scale * gain / sqrt(fan_in)``, with the gain of activation ``feeds``."""
    if scale == 0:
        return torch.zeros_like(like)
    width = scale * math.sqrt(SQUARED_GAINS[feeds] / fan_in) / _TRUNCATED_STD
    return nn.init.trunc_normal_(torch.empty_like(like), std=width, a=-2 * width, b=2 * width)


@torch.no_grad()
def conv(inputs: int, outputs: int, kernel: int, scale: float, feeds: str) -> nn.Conv2d:
    """Return an initialised convolution without a bias that keeps the board's size."""
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    layer.weight.copy_(initial_values(layer.weight, scale, feeds, inputs * kernel * kernel))
    return layer


@torch.no_grad()
def linear(
    inputs: int, outputs: int, scale: float, feeds: str, bias_scale: float | None = None, fan_in: int | None = None
) -> nn.Linear:
    """Return an initialised linear layer, which has a bias if ``bias_scale`` is given."""
    layer = nn.Linear(inputs, outputs, bias=bias_scale is not None)
    layer.weight.copy_(initial_values(layer.weight, scale, feeds, fan_in or inputs))
    if bias_scale is not None:
        layer.bias.copy_(initial_values(layer.bias, bias_scale, feeds, fan_in or inputs))
    return layer
