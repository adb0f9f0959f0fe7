"""The distilled scorer, a linear map for each KV head, and the ridge regression that fits it from running sums."""

import torch
from torch import Tensor, nn

QUANTILES = 256
_LEAST_VARIANCE = 1e-6  # relative to the mean; a constant input must not make the equations singular


class TokenScorer(nn.Module):
    """Predicts the logarithm of a token's label from the hidden state that its key and value are made from.

    ``quantiles`` are those of each head's scores on the training texts, from which the budgets are computed.
    """

    quantiles: Tensor

    def __init__(self, layers: int, heads: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(layers, heads, width))
        self.bias = nn.Parameter(torch.zeros(layers, heads))
        self.register_buffer("quantiles", torch.zeros(layers, heads, QUANTILES))

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Map (N, layers, tokens, width) hidden states to (N, layers, KV heads, tokens) scores."""
        return self.weight @ hidden_states.mT + self.bias[..., None]


def quantiles_of(scores: Tensor) -> Tensor:
    """Reduce (..., tokens) scores to the (..., QUANTILES) middles of equally likely ranges."""
    places = (torch.arange(QUANTILES, device=scores.device) + 0.5) * scores.shape[-1] / QUANTILES
    return scores.sort().values[..., places.long()]


def moments_of(inputs: Tensor, labels: Tensor) -> Tensor:
    """Return the (1 + width, 1 + width + heads) sums of products of (tokens, width) inputs and their labels."""
    inputs = torch.cat([inputs.new_ones(len(inputs), 1), inputs], 1).float()
    return inputs.T @ torch.cat([inputs, labels], 1)


def solve(moments: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Return the (heads, width) weights and the intercepts. ``ridge`` is in units of each input's variance."""
    moments, width = moments.double() / moments[0, 0], len(moments) - 1
    means = moments[0, 1:]
    covariance, mixed = (moments[1:, 1:] - means[:width, None] * means).tensor_split([width], 1)
    variances = covariance.diagonal()
    penalty = ridge * variances + _LEAST_VARIANCE * (variances.mean() + means[:width].square().mean())
    weights = torch.linalg.solve(covariance + penalty.diag(), mixed).T
    return weights.float(), (means[width:] - weights @ means[:width]).float()
