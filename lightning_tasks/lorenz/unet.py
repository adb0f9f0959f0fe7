"""The original's U-Net on a ring, with its state-dict keys.

Its convolutions are tiny, and torch's spend their time on padding and set-up. So features are laid out as (sites,
channels, batch), where a convolution is one batched matrix product, and frozen batch norms are folded into the weights.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_tasks.core import checks
from lightning_tasks.runtime.ranks import rank_and_world_size

SITES_MULTIPLE = 8
_NORMS = (nn.BatchNorm1d, nn.SyncBatchNorm)  # a Trainer may turn the one into the other
Layer = Callable[[Tensor], Tensor]
# The channels of each block that every pass has its own copy of, in the original's order.
_CHANNELS = {
    "block12": (4, 8),
    "block13": (8, 8, 16),
    "block14": (16, 16, 16, 32),
    "block5": (32, 32, 32, 32, 32),
    "block24": (32, 16, 16, 16),
    "block23": (16, 8, 8),
    "block22": (8, 4),
}


class UNet(nn.Module):
    """Advances (batch, sites) states. Its batch norms and its dropout follow their own ``training`` flags.

    Args:
        passes: How often the state goes down the U and up again, each time with other weights.
        dropout: The fraction of features that is dropped while dropout is on.
    """

    def __init__(self, passes: int = 2, dropout: float = 0.5) -> None:
        super().__init__()
        self.passes = checks.count("passes", passes, at_most=100)
        self.block11 = nn.ModuleList([nn.Conv1d(1, 4, 1, bias=False), nn.BatchNorm1d(4)])
        for name, channels in _CHANNELS.items():
            self.add_module(name, nn.ModuleList(_block(name, channels) for _ in range(self.passes)))
        self.block21 = nn.ModuleList([nn.Conv1d(4, 1, 1)])
        self.dropout = nn.Dropout(checks.probability("dropout", dropout))

    def forward(self, states: Tensor) -> Tensor:
        return self.stepper()(states)

    def stepper(self) -> Layer:
        """Return the network as a function of states, with its weights folded once for a whole rollout."""
        (first,), (last,) = _layers(self.block11), _layers(self.block21)
        passes = [[_layers(getattr(self, name)[n]) for name in _CHANNELS] for n in range(self.passes)]

        def step(states: Tensor) -> Tensor:
            stream = first(states.reshape(-1, states.shape[-1]).T[:, None]).relu()
            for number, blocks in enumerate(passes):
                stream = self._one_pass(self.dropout(stream) if number else stream, blocks)
            return last(stream)[:, 0].T.reshape(states.shape)

        return step

    def _one_pass(self, stream: Tensor, blocks: Sequence[Sequence[Layer]]) -> Tensor:
        features, levels = blocks[0][0](stream), []
        for block in blocks[1:4]:
            pooled, chosen = _pool(features)
            levels.append((features, chosen))
            features = _run(block, pooled)
        features = self.dropout(features)
        for block, (skipped, chosen) in zip(blocks[4:], reversed(levels), strict=True):
            features = _run(block, torch.addcmul(skipped.view_as(chosen), features[:, None], chosen).flatten(0, 1))
        return (features + stream).relu()


def _block(name: str, channels: Sequence[int]) -> nn.ModuleDict:
    """Build a block with the original's keys, which count its padding and activation layers too."""
    layers: dict[str, nn.Module] = {}
    for number, (inputs, outputs) in enumerate(pairwise(channels)):
        index = 1 if name == "block12" else 2 + 4 * number
        layers[str(index)] = nn.Conv1d(inputs, outputs, 3, bias=False)
        if index != 14:
            layers[str(index + 1)] = nn.BatchNorm1d(outputs)
    return nn.ModuleDict(layers)


def _run(block: Sequence[Layer], features: Tensor) -> Tensor:
    for layer in block:
        features = layer(features.relu())
    return features


def _pool(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the larger of each two sites, or the first on a tie, and a (sites / 2, 2, channels, batch) mask of it."""
    pairs = features.unflatten(0, (-1, 2))
    with torch.no_grad():
        second = (pairs[:, 1] - pairs[:, 0]).sign().relu()
        chosen = torch.stack([1 - second, second], dim=1)
    return (pairs * chosen).sum(dim=1, dtype=pairs.dtype), chosen


def _layers(block: nn.Module) -> list[Layer]:
    modules: list[Any] = list(block.children())
    norms = [module if isinstance(module, _NORMS) else None for module in [*modules[1:], None]]
    return [_layer(conv, norm) for conv, norm in zip(modules, norms, strict=True) if isinstance(conv, nn.Conv1d)]


def _layer(conv: nn.Conv1d, norm: Any) -> Layer:
    taps, bias = conv.weight.transpose(1, 2), conv.bias
    if norm is not None and norm.training:
        matrix = taps.flatten(1)
        return lambda features: _normalize(norm, _convolve(matrix, None, features))
    if norm is not None:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        taps, bias = taps * scale[:, None, None], norm.bias - norm.running_mean * scale
    return partial(_convolve, taps.flatten(1), bias)


def _convolve(matrix: Tensor, bias: Tensor | None, features: Tensor) -> Tensor:
    """Apply a circular convolution whose ``matrix`` is (outputs, taps x inputs)."""
    if matrix.shape[1] > features.shape[1]:
        features = torch.cat([features.roll(1, 0), features, features.roll(-1, 0)], dim=1)
    matrices = matrix.expand(len(features), -1, -1)
    return matrices.bmm(features) if bias is None else torch.baddbmm(bias[:, None], matrices, features)


def _normalize(norm: Any, features: Tensor) -> Tensor:
    """Apply batch norm with the statistics of all ranks' equal batches, since SyncBatchNorm does not run on a CPU."""
    world_size = rank_and_world_size()[1]
    if world_size == 1:
        return norm(features)
    features, count = features.to(norm.weight.dtype), features[:, 0].numel() * world_size
    mean = _SumOverRanks.apply(features.sum(dim=(0, 2))) / count
    centred = features - mean[:, None]
    variance = _SumOverRanks.apply(centred.square().sum(dim=(0, 2))) / count
    with torch.no_grad():
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.num_batches_tracked += 1
    return torch.addcmul(norm.bias[:, None], centred, (norm.weight * (variance + norm.eps).rsqrt())[:, None])


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone())
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradient.contiguous())
