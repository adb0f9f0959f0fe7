"""Cross-entropy on the real tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from lightning_tasks.components.modes import at_least_float32
from lightning_tasks.datamodules.handwriting.tokens import PAD

SCORES = ("loss", "tokens", "exact", "examples")


def mean_loss(logits: Tensor, targets: Tensor, on_padding: bool = False) -> Tensor:
    """Return the cross-entropy in nats per token. ``on_padding`` counts PAD targets too, as the original does."""
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1 if on_padding else PAD)


def score_sums(logits: Tensor, targets: Tensor, on_padding: bool = False) -> Tensor:
    """Return a batch's sums of ``SCORES``. An example is exact if each of its tokens is the likeliest."""
    is_real = targets != PAD
    tokens = (is_real | on_padding).sum()
    exact = ((logits.argmax(dim=2) == targets) | ~is_real).all(dim=1)
    loss = mean_loss(at_least_float32(logits), targets, on_padding)
    return torch.stack([loss * tokens, tokens, exact.sum(), torch.ones_like(exact).sum()])
