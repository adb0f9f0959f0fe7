"""The network's smallest parts: initialised convolutions and linear layers, activations, board pooling and norms.

A norm sees only the points on the board, and ends in ``(z * scale + beta) * mask``.
"""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_tasks.components.modes import at_least_float32
from lightning_tasks.go.architecture import SQUARED_GAINS, Architecture

_ACTIVATIONS = {kind.__name__.lower(): kind for kind in (nn.ELU, nn.Mish, nn.GELU, nn.Hardswish, nn.SiLU, nn.Identity)}
# The standard deviation of a unit normal cut at -2 and 2.
_TRUNCATED_STD = 0.87962566103423978
RMS_EPSILON = 1e-6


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


class ScaleAndBias(nn.Module):
    """A norm without statistics, in which z = x. Without ``gamma`` it is the heads' bias layer.

    ``fixed_scale`` follows from the architecture and is in no checkpoint. KataGo v1.17 stores ``gamma - 1``
    (``centred``), so that weight decay pulls the scale to 1.
    """

    def __init__(
        self, channels: int, fixed_scale: float | None = None, has_gamma: bool = False, centred: bool = False
    ) -> None:
        super().__init__()
        self.fixed_scale = fixed_scale
        self.centred = centred
        self.gamma = nn.Parameter(torch.full((1, channels, 1, 1), 0.0 if centred else 1.0)) if has_gamma else None
        self.beta = nn.Parameter(torch.zeros(1, channels, 1, 1))

    def scale(self) -> Tensor | float:
        """Return the product of the learned and the fixed factor."""
        if self.gamma is None:
            return self.fixed_scale or 1.0
        gamma = self.gamma + 1 if self.centred else self.gamma
        return gamma if self.fixed_scale in (None, 1.0) else gamma * self.fixed_scale

    def forward(self, x: Tensor, board: Board, activation: nn.Module | None = None) -> Tensor:
        """Apply the norm, and ``activation`` too if it is given, which saves passes over the memory."""
        z = self._unmasked(x, board)
        if not isinstance(activation, nn.ReLU) or torch.compiler.is_compiling():
            return z * board.mask if activation is None else activation(z.mul_(board.mask))
        # ReLU passes no gradient where its result is 0, so autograd need not know of the mask.
        z.detach().mul_(board.mask)
        return z.relu_()

    def _unmasked(self, x: Tensor, board: Board) -> Tensor:
        scale = self.scale()
        return torch.addcmul(self.beta, x, scale) if isinstance(scale, Tensor) else torch.add(self.beta, x, alpha=scale)


class BatchNorm(ScaleAndBias):
    """Batch norm over the batch's on-board points. Unlike torch's, it averages the deviation, not the variance."""

    running_mean: Tensor
    running_std: Tensor

    def __init__(self, channels: int, fixed_scale: float | None, arch: Architecture) -> None:
        super().__init__(channels, fixed_scale, arch.bnorm_use_gamma, arch.gamma_weight_decay_center_1)
        self.epsilon = arch.bnorm_epsilon
        self.momentum = arch.bnorm_running_avg_momentum
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_std", torch.ones(channels))

    def _unmasked(self, x: Tensor, board: Board) -> Tensor:
        if not self.training:
            centred = x - self.running_mean[:, None, None]
            return torch.addcmul(self.beta, centred, self.scale() / self.running_std[:, None, None])
        x = at_least_float32(x)
        mean = (x * board.mask).sum((0, 2, 3), keepdim=True) / board.points
        centred = (x - mean).mul_(board.mask)
        std = ((centred * centred).sum((0, 2, 3), keepdim=True) / board.points + self.epsilon).sqrt()
        with torch.no_grad():
            self.running_mean.lerp_(mean.flatten().to(self.running_mean.dtype), self.momentum)
            self.running_std.lerp_(std.flatten().to(self.running_std.dtype), self.momentum)
        factor, shift = self._training_affine(mean, std)
        return torch.addcmul(shift, centred, factor)

    def _training_affine(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factor of the centred input and the shift, for each channel."""
        return self.scale() / std, self.beta


class BatchRenorm(BatchNorm):
    """Batch renormalisation (Ioffe 2017). It is batch norm until ``set_renorm_limits`` widens the limits."""

    renorm_running_mean: Tensor
    renorm_running_std: Tensor
    renorm_upper_rclippage: Tensor
    renorm_lower_rclippage: Tensor
    renorm_dclippage: Tensor
    limits: Tensor

    CLIPPAGE_MOMENTUM = 0.01

    def __init__(self, channels: int, fixed_scale: float | None, arch: Architecture) -> None:
        super().__init__(channels, fixed_scale, arch)
        self.renorm_momentum = 0.01
        self.register_buffer("renorm_running_mean", torch.zeros(channels))
        self.register_buffer("renorm_running_std", torch.ones(channels))
        for name in ("renorm_upper_rclippage", "renorm_lower_rclippage", "renorm_dclippage"):
            self.register_buffer(name, torch.zeros(()))
        # The lowest and highest r, and the highest d. As Python numbers each change would compile the step anew.
        self.register_buffer("limits", torch.tensor([1.0, 1.0, 0.0]), persistent=False)
        self.rmax, self.dmax = 1.0, 0.0

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "rmax":
            self.limits[0].fill_(1 / value)
            self.limits[1].fill_(value)
        elif name == "dmax":
            self.limits[2].fill_(value)

    def set_renorm_limits(self, rmax: float, dmax: float, momentum: float | None = None) -> None:
        """Set the limits of r and d. ``BatchRenormSchedule`` finds and drives a layer by this method."""
        self.rmax, self.dmax = rmax, dmax
        if momentum is not None:
            self.renorm_momentum = momentum

    def clippage(self) -> list[Tensor]:
        """Return the running means of how far r was clipped from above, r from below, and d."""
        return [self.renorm_upper_rclippage, self.renorm_lower_rclippage, self.renorm_dclippage]

    def _training_affine(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            dtype = self.renorm_running_std.dtype
            batch_mean, batch_std = mean.flatten().to(dtype), std.flatten().to(dtype)
            free_r = batch_std / self.renorm_running_std
            free_d = (batch_mean - self.renorm_running_mean) / self.renorm_running_std
            rmin, rmax, dmax = self.limits.unbind()
            r, d = free_r.clamp(rmin, rmax), free_d.clamp(-dmax, dmax)
            self.renorm_running_mean.lerp_(batch_mean, self.renorm_momentum)
            self.renorm_running_std.lerp_(batch_std, self.renorm_momentum)
            cut = (free_r / r).log()
            clipped = torch.stack([cut, -cut, (free_d - d).abs()]).relu().mean(dim=1)
            torch._foreach_lerp_(self.clippage(), clipped.unbind(), self.CLIPPAGE_MOMENTUM)
        scale = self.scale()
        return scale * r[:, None, None] / std, self.beta + scale * d[:, None, None]


class RMSTrunkEnd(nn.Module):
    """An RMS norm over each point's channels or, if ``spatial``, over the channels of the whole board."""

    def __init__(self, channels: int, spatial: bool) -> None:
        super().__init__()
        self.spatial = spatial
        if spatial:
            self.gamma = nn.Parameter(torch.ones(channels))
        else:
            self.norm = nn.RMSNorm(channels, RMS_EPSILON)  # for its weight, under KataGo's key
        self.beta = nn.Parameter(torch.zeros(channels))

    def scale(self) -> Tensor:
        return self.gamma if self.spatial else self.norm.weight

    def forward(self, x: Tensor, board: Board, activation: nn.Module) -> Tensor:
        x = at_least_float32(x) * board.mask
        squares = x.square().mean(dim=1, keepdim=True)
        if self.spatial:
            squares = squares.sum((2, 3), keepdim=True) / board.area[:, :, None, None]
        z = torch.addcmul(self.beta[:, None, None], x * (squares + RMS_EPSILON).rsqrt(), self.scale()[:, None, None])
        return activation(z * board.mask)


def make_norm(
    arch: Architecture,
    channels: int,
    fixed_scale: float | None = None,
    *,
    closes_block: bool = False,
    ends_trunk: bool = False,
) -> ScaleAndBias:
    """Return the architecture's norm for a place in the network. Only some kinds of norm use ``fixed_scale``."""
    fixed_scale = fixed_scale if arch.has_fixed_scales else None
    if arch.norm_kind in ("brenorm", "fixbrenorm"):
        return BatchRenorm(channels, fixed_scale, arch)
    if arch.norm_kind == "bnorm" or (arch.norm_kind == "fixscaleonenorm" and ends_trunk):
        return BatchNorm(channels, fixed_scale, arch)
    return ScaleAndBias(channels, fixed_scale, arch.bnorm_use_gamma or closes_block, arch.gamma_weight_decay_center_1)
