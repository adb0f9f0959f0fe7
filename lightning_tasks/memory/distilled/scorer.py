"""The distilled scorer: a linear map for each KV head, and what is known of the scores that it gives."""

import torch
from torch import Tensor, nn

QUANTILES = 256


class TokenScorer(nn.Module):
    """It predicts the logarithm of a token's label from the hidden state that its key and value are made from.

    ``quantiles`` are those of each head's scores on the training texts. Budgets are made from them.
    """

    quantiles: Tensor

    def __init__(self, layers: int, heads: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(layers, heads, width))
        self.bias = nn.Parameter(torch.zeros(layers, heads))
        self.register_buffer("quantiles", torch.zeros(layers, heads, QUANTILES))

    def forward(self, hidden_states: Tensor) -> Tensor:
        """From (N, layers, tokens, width) to (N, layers, KV heads, tokens)."""
        return self.weight @ hidden_states.mT + self.bias[..., None]


def quantiles_of(scores: Tensor) -> Tensor:
    """From (..., tokens) to the (..., QUANTILES) middles of equally likely ranges."""
    places = (torch.arange(QUANTILES, device=scores.device) + 0.5) * scores.shape[-1] / QUANTILES
    return scores.sort().values[..., places.long()]
