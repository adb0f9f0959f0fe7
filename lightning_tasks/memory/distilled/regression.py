"""Ridge regression from sums, so that any number of texts takes the same memory."""

import torch
from torch import Tensor

_LEAST_VARIANCE = 1e-6  # relative to the mean; a constant input must not make the equations singular


def moments_of(inputs: Tensor, labels: Tensor) -> Tensor:
    """From (tokens, width) and (tokens, heads) to the (1 + width, 1 + width + heads) sums of their products."""
    inputs = torch.cat([inputs.new_ones(len(inputs), 1), inputs], 1).float()
    return inputs.T @ torch.cat([inputs, labels], 1)


def solve(moments: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The (heads, width) weights and the intercepts. ``ridge`` is added in units of each input's variance."""
    moments, width = moments.double() / moments[0, 0], len(moments) - 1
    means = moments[0, 1:]
    own, mixed = (moments[1:, 1:] - means[:width, None] * means).tensor_split([width], 1)
    variances = own.diagonal()
    penalty = ridge * variances + _LEAST_VARIANCE * (variances.mean() + means[:width].square().mean())
    weights = torch.linalg.solve(own + penalty.diag(), mixed).T
    return weights.float(), (means[width:] - weights @ means[:width]).float()
