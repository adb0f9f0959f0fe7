"""What a game record cannot teach, a network keeps from the one that it started as.

A record has no score, no ownership and no passes, and one noisy result for all its moves. Trained on moves alone, the
trunk drifts away from the heads that give those, and the search then plays badly.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_tasks.datamodules.go.rows import Inputs, Targets
from lightning_tasks.go.heads import POINTS_PER_UNIT, HeadOutputs
from lightning_tasks.go.layers import Board, at_least_float32

_ROW_WEIGHT, _IS_FINISHED = 25, 27
_POINTS_FACTOR, _RAW_FACTOR = 0.002, 0.1  # about what the losses on real targets have


def distillation_loss(student: HeadOutputs, teacher: HeadOutputs, inputs: Inputs, targets: Targets) -> Tensor:
    """Summed over the rows whose game was not played out. It is 0 where the engine would see no difference."""
    ours, theirs = (HeadOutputs(*map(at_least_float32, outputs)) for outputs in (student, teacher))
    board = Board.from_planes(inputs.planes)
    value = F.kl_div(ours.value.log_softmax(1), theirs.value.log_softmax(1), reduction="none", log_target=True)
    ownership = _divergence(2 * ours.ownership, 2 * theirs.ownership).sum((2, 3)) / board.area
    points = F.huber_loss(_scores(ours), _scores(theirs), reduction="none", delta=10)
    raw = F.huber_loss(_uncertainties(ours), _uncertainties(theirs), reduction="none")
    passing = _divergence(_pass_logits(ours.policy), _pass_logits(theirs.policy))
    per_row = torch.cat([value, ownership, _POINTS_FACTOR * points, _RAW_FACTOR * raw, passing], dim=1).sum(dim=1)
    return (per_row * targets.columns[:, _ROW_WEIGHT] * (1 - targets.columns[:, _IS_FINISHED])).sum()


def _scores(outputs: HeadOutputs) -> Tensor:
    """The mean, the deviation and the lead, in about points."""
    return POINTS_PER_UNIT * outputs.misc[:, :3]


def _uncertainties(outputs: HeadOutputs) -> Tensor:
    """The variance time and the two errors, raw."""
    return torch.cat([outputs.misc[:, 3:4], outputs.moremisc[:, :2]], dim=1)


def _pass_logits(policy: Tensor) -> Tensor:
    """Of passing against all other moves, in the policy and in the optimistic one that the search mixes in."""
    played = policy[:, :6:5]
    return played[:, :, -1] - played[:, :, :-1].logsumexp(dim=2)


def _divergence(logits: Tensor, target_logits: Tensor) -> Tensor:
    """Kullback-Leibler, between two coins."""
    target = target_logits.sigmoid()
    return F.softplus(logits) - F.softplus(target_logits) - target * (logits - target_logits)
