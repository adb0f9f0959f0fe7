"""Changes to a built network: weight standardisation, sota_imagenet's initialisation, and batch-norm momentum."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_tasks.core.errors import SettingError

_EPSILON = 1e-5


def standardized(weight: Tensor) -> Tensor:
    """Return ``(W - mean) / sqrt(var + 1e-5)`` for each output channel (Qiao et al. 2019, arXiv:1903.10520)."""
    rows = weight.reshape(len(weight), -1)
    return F.layer_norm(rows, rows.shape[1:], eps=_EPSILON).view_as(weight)


class StandardizedConv2d(nn.Conv2d):
    """A convolution with standardised weights. Unlike timm's StdConv2d, it keeps its ``padding_mode``."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self._conv_forward(inputs, standardized(self.weight), self.bias)


class _StandardizedSameConv2d(StandardizedConv2d):
    """The standardised form of timm's Conv2dSame, which pads as TensorFlow does."""

    def forward(self, inputs: Tensor) -> Tensor:
        from timm.layers import pad_same

        return super().forward(pad_same(inputs, list(self.kernel_size), list(self.stride), list(self.dilation)))


def standardize_convolutions(network: nn.Module) -> None:
    """Make each convolution that is not grouped a standardised one, in place and with the same state dict."""
    for name, layer in network.named_modules():
        if not isinstance(layer, nn.Conv2d) or isinstance(layer, StandardizedConv2d) or layer.groups != 1:
            continue
        kind = type(layer).__name__
        if type(layer) is not nn.Conv2d and kind != "Conv2dSame":
            raise SettingError("weight_standardization", f"{name} is a {kind}, which has its own rule. Switch it off.")
        layer.__class__ = _StandardizedSameConv2d if kind == "Conv2dSame" else StandardizedConv2d


def plain_weights(network: nn.Module) -> dict[str, Tensor]:
    """Return a state dict with which the network gives the same outputs without standardising."""
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, StandardizedConv2d)}
    return network.state_dict() | {
        f"{name}.weight": standardized(conv.weight.detach()) for name, conv in layers.items()
    }


@torch.no_grad()
def initialize(network: nn.Module, gamma: float) -> None:
    """Draw convolutions from N(0, gamma^2 / fan_in) and linear layers from U(+-sqrt(3 / outputs)), with zero biases."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.normal_(std=gamma / math.sqrt(layer.weight[0].numel()))
        elif isinstance(layer, nn.Linear):
            bound = math.sqrt(3 / layer.out_features)
            layer.weight.uniform_(-bound, bound)
        else:
            continue
        if layer.bias is not None:
            layer.bias.zero_()


def set_batch_norm_momentum(network: nn.Module, momentum: float) -> None:
    """Set the weight that each new batch has in every batch norm's running statistics."""
    layer: Any
    for layer in network.modules():
        if isinstance(layer, _BatchNorm):
            layer.momentum = momentum
