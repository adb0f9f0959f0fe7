"""The recognizer: a small convolutional network from pen tokens to text, trained with CTC (Graves et al., 2006)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_tasks.components.modes import at_least_float32
from lightning_tasks.datamodules.handwriting.tokens import FIRST_PEN_UP, PAD
from lightning_tasks.handwriting.pen import Pen, squashed, waves

_WIDTH, _DILATIONS, _FEATURES = 64, (1, 1, 2, 4, 4), 15
_IMPOSSIBLE = -1e4  # a logarithm, finite so that gradients are


class Recognizer(nn.Module):
    """Sees about one letter to each side of a point, and so knows no words that could bias its reading."""

    def __init__(self, characters: int) -> None:
        super().__init__()
        self.pen, self.stem = Pen(), nn.Linear(_FEATURES, _WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(_WIDTH) for _ in range(len(_DILATIONS) + 1))
        self.layers = nn.ModuleList(nn.Linear(3 * _WIDTH, _WIDTH) for _ in _DILATIONS)
        self.characters = nn.Embedding(1 + characters, _WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (N, T) tokens to each point's (N, T // 2, 1 + characters) log probabilities. Id 0 is CTC's blank."""
        tokens = tokens[:, : tokens.shape[1] // 2 * 2]
        (offsets, directions), is_point = self.pen(tokens), tokens[:, ::2, None] < PAD
        parts = [waves(offsets.cumsum(dim=1)[:, 1::2, 1:]), squashed(offsets[:, 1::2]), directions[:, ::2]]
        features = torch.cat([*parts, (tokens[:, 1::2, None] < FIRST_PEN_UP).float()], dim=2)
        # Without the gaps of the WORD tokens, which would give away where the writer meant a letter to end.
        order = (~is_point).long().argsort(dim=1, stable=True)
        is_point = is_point.gather(1, order)
        hidden = self.stem(features.gather(1, order.expand_as(features)).to(self.stem.weight.dtype))
        for norm, layer, reach in zip(self.norms, self.layers, _DILATIONS, strict=False):
            padded = functional.pad(norm(hidden) * is_point, (0, 0, reach, reach))
            around = torch.cat([padded[:, : -2 * reach], padded[:, reach:-reach], padded[:, 2 * reach :]], dim=2)
            hidden = hidden + layer(around).relu()
        logits = self.norms[-1](hidden) @ self.characters.weight.T / _WIDTH**0.5
        only_blank = _IMPOSSIBLE * torch.arange(logits.shape[2], device=tokens.device).sign()
        return torch.where(is_point, at_least_float32(logits), only_blank).log_softmax(2)


def without(ids: Tensor, dropped: Tensor) -> Tensor:
    """Return (N, L) ids with the dropped ones and the zeros moved to the end as zeros."""
    ids = ids.masked_fill(dropped, 0)
    return ids.gather(1, (ids == 0).long().argsort(dim=1, stable=True))


def reads_as(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return for each row whether the likeliest character at each point spells its (N, L) labels."""
    likeliest = log_probabilities.argmax(dim=2)
    read = without(likeliest, likeliest == functional.pad(likeliest, (1, 0))[:, :-1])
    return (functional.pad(read, (0, labels.shape[1])) == functional.pad(labels, (0, read.shape[1]))).all(dim=1)


def ctc_log_likelihoods(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return the (N,) log likelihoods of zero-padded labels, summed over their alignments with the points.

    torch's ``ctc_loss`` wants the lengths on the host, and on CUDA its gradient differs from run to run.
    """
    states = functional.pad(torch.stack([torch.zeros_like(labels), labels], dim=2).flatten(1), (0, 1))
    may_skip = (states != 0) & (states != functional.pad(states, (2, 0))[:, :-2])
    penalties = functional.pad(_IMPOSSIBLE * (~may_skip)[:, :, None], (0, 2))  # of coming from 2, 1 and 0 states back
    emissions = log_probabilities.gather(2, states[:, None].expand(-1, log_probabilities.shape[1], -1)).unbind(1)
    numbers = torch.arange(states.shape[1], device=labels.device)
    totals = emissions[0] + _IMPOSSIBLE * (numbers > 1)
    for emission in emissions[1:]:
        totals = (functional.pad(totals, (2, 0), value=_IMPOSSIBLE).unfold(1, 3, 1) + penalties).logsumexp(2) + emission
    last = 2 * (labels != 0).sum(dim=1, keepdim=True)
    return totals.gather(1, torch.cat([(last - 1).clamp(min=0), last], dim=1)).logsumexp(dim=1)


def reader_loss(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return the CTC loss in nats per character. A text with more characters than its ink has points adds nothing."""
    likelihoods = ctc_log_likelihoods(log_probabilities, labels)
    return -(likelihoods * (likelihoods > _IMPOSSIBLE)).sum() / (labels != 0).sum()
