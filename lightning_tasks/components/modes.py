"""The mode and the precision in which a network is scored."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def in_evaluation_mode(network: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in network.modules()}
    try:
        network.eval()
        yield
    finally:
        for layer, is_training in modes.items():
            layer.training = is_training


def at_least_float32(values: Tensor) -> Tensor:
    """Return a tensor in float32, for a loss under mixed precision. Float64 stays as it is."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
