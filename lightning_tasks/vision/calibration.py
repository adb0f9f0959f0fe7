"""Temperature scaling (Guo et al. 2017, arXiv:1706.04599): one divisor of the logits, chosen on validation images.

The loss is taken as if one more image had been wrong, or a few images that are all right would ask for certainty.
"""

import torch
from torch import Tensor
from torch.nn import functional

TEMPERATURES = [2 ** (step / 6) for step in range(-18, 19)]


def softmax_summary(logits: Tensor, labels: Tensor) -> Tensor:
    """Return all that a choice needs of (N, classes) logits, which may be too many to keep.

    The columns are the highest logit, the label's, the highest of the others, and each temperature's log-sum-exp.
    """
    logits = logits.float()
    rival = logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)
    sums = [(logits / temperature).logsumexp(dim=1) for temperature in TEMPERATURES]
    return torch.stack([logits.amax(dim=1), logits.gather(1, labels[:, None])[:, 0], rival, *sums], dim=1)


def softmax_temperature(summary: Tensor) -> float:
    doubt = 1 / (len(summary) + 2)
    expected = summary[:, 1].lerp(summary[:, 2], doubt).double().mean()
    return _best(summary[:, 3:].double().mean(dim=0) - expected / torch.tensor(TEMPERATURES))


def softmax_confidence(summary: Tensor, temperature: float) -> Tensor:
    """Return each image's highest probability at the nearest of ``TEMPERATURES``."""
    place = int((torch.tensor(TEMPERATURES) - temperature).abs().argmin())
    return (summary[:, 0] / TEMPERATURES[place] - summary[:, 3 + place]).exp().clamp(max=1)


def sigmoid_temperature(logits: Tensor, targets: Tensor) -> float:
    """Return the temperature for (N, classes) logits that each say yes or no."""
    doubt = 1 / (targets.numel() + 2)
    softened = targets.to(logits.dtype) * (1 - 2 * doubt) + doubt
    return _best(torch.stack([functional.binary_cross_entropy_with_logits(logits / t, softened) for t in TEMPERATURES]))


def _best(losses: Tensor) -> float:
    """Return the temperature with the lowest loss, or 1 for a network that has diverged."""
    return TEMPERATURES[int(losses.argmin())] if losses.isfinite().all() else 1.0
