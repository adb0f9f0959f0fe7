"""The losses between a network's outputs and its teacher's, each summed over rows. All are 0 where the two agree.

N is rows. A student learns all outputs. A fine-tuning on game records keeps only the teacher's judgement.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_tasks.components.modes import at_least_float32
from lightning_tasks.datamodules.go.arrays import IS_FINISHED, POINTS_PER_UNIT, ROW_WEIGHT
from lightning_tasks.datamodules.go.rows import Inputs, Lesson, score_bins
from lightning_tasks.go.architecture import Architecture
from lightning_tasks.go.config import GoConfig
from lightning_tasks.go.layers.basic import Board
from lightning_tasks.go.layers.heads import HeadOutputs, log_errors
from lightning_tasks.go.losses import head_scales

# A teacher's value, score and ownership have none of the noise of a game's result, so they get more than KataGo's.
_MAIN_WEIGHTS = {"policy_kl": 1.0, "value_kl": 3.0, "ownership_kl": 4.0, "score_loss": 0.01, "other_loss": 1.0}
# By channel: the reply, the soft move and reply, and the long- and short-term optimistic policies.
_OTHER_POLICY_WEIGHTS = {1: 0.15, 2: 2.0, 3: 0.3, 4: 0.05, 5: 0.3}
_SOFT_TEMPERATURE = 4


class _Comparison:
    """One set of heads beside a lesson. Each method returns a loss for each row."""

    def __init__(self, outputs: HeadOutputs, version: int, lesson: Lesson, inputs: Inputs) -> None:
        self.ours, self.version = HeadOutputs(*map(at_least_float32, outputs)), version
        self.moves, values, self.maps = (part.to(self.ours.value.dtype) for part in lesson)
        self.value, self.misc, self.errors, self.more, self.belief = values.tensor_split([3, 13, 15, 21], dim=1)
        self.board, self.has_all_heads = Board.from_planes(inputs.planes), self.maps.shape[1] > 1
        self.policies = dict(enumerate(self.moves.unbind(1)))  # by the channel that learns each
        if not self.has_all_heads:
            move, optimistic, *q_values = self.moves.unbind(1)
            self.policies = {0: move, 2: move / _SOFT_TEMPERATURE, 4: optimistic, 5: optimistic}
            self.policies |= dict(enumerate(q_values, start=6))

    def value_kl(self) -> Tensor:
        return _divergence(self.ours.value, self.value)

    def ownership_kl(self) -> Tensor:
        return self._board_mean(_binary_divergence(2 * self.ours.ownership, 2 * self.maps[:, :1]))

    def score_loss(self) -> Tensor:
        """Compare the score's mean, its deviation and the lead, roughly in points."""
        return _points_loss(self.ours.misc[:, :3], self.misc[:, :3]).sum(dim=1)

    def uncertainty_loss(self) -> Tensor:
        """Compare the raw variance time, and the logarithms of the two error estimates."""
        ours = torch.cat([self.ours.misc[:, 3:4], log_errors(self.ours, self.version)], dim=1)
        return F.huber_loss(ours, torch.cat([self.misc[:, 3:4], self.errors], dim=1), reduction="none").sum(dim=1)

    def passing_kl(self) -> Tensor:
        """Compare the probability of passing, in the policy and in the optimistic policy."""
        ours = self.ours.policy[:, :6:5]
        theirs = torch.stack([self.policies[0], self.policies[5]][: ours.shape[1]], dim=1)
        logits = (policy[:, :, -1] - policy[:, :, :-1].logsumexp(dim=2) for policy in (ours, theirs))
        return _binary_divergence(*logits).sum(dim=1)

    def policy_kls(self) -> dict[int, Tensor]:
        """Compare each policy that both networks have, and return the losses by channel."""
        ours = self.ours.policy.unbind(1)[:6]
        channels = [channel for channel in self.policies if channel < len(ours)]
        logits, targets = (torch.stack([side[channel] for channel in channels]) for side in (ours, self.policies))
        return dict(zip(channels, _divergence(logits, targets).unbind(), strict=True))

    def auxiliary_loss(self) -> Tensor:
        """Return the weighted sum over the outputs that are neither policies nor logged by themselves."""
        ours = self.ours
        td_values, td_targets = (
            torch.cat([misc[:, 4:], more[:, :3]], dim=1).unflatten(1, (3, 3))
            for misc, more in ((ours.misc, ours.moremisc[:, 2:]), (self.misc, self.more))
        )
        total = 0.1 * (_divergence(td_values, td_targets).sum(dim=1) + self.uncertainty_loss())
        total = total + 0.0004 * _points_loss(ours.moremisc[:, 5:], self.more[:, 3:]).sum(dim=1)
        total = total + 0.02 * _divergence(ours.scorebelief, self.belief if self.has_all_heads else self._bell())
        if self.has_all_heads:
            _, scoring, future, seki, unowned = self.maps.split_with_sizes([1, 1, 2, 3, 1], dim=1)
            points = 0.5 * (ours.scoring - scoring).square() + _binary_divergence(ours.seki[:, 3:], unowned)
            points = points + (ours.futurepos.tanh() - future.tanh()).square().sum(dim=1, keepdim=True)
            total = total + self._board_mean(points + _divergence(ours.seki[:, :3], seki, dim=1)[:, None])
        if 6 in self.policies and ours.policy.shape[1] > 6:  # q-values count for the moves that would be searched
            each_move = 1.5 * _binary_divergence(2 * ours.policy[:, 6], 2 * self.policies[6])
            each_move = each_move + 0.002 * _points_loss(ours.policy[:, 7], self.policies[7])
            total = total + (each_move * self.policies[0].softmax(dim=1)).sum(dim=1)
        return total

    def _bell(self) -> Tensor:
        """Return the logits of a normal score distribution, for a teacher that gives only its mean and deviation."""
        mean, deviation = POINTS_PER_UNIT * self.misc[:, :1], POINTS_PER_UNIT * F.softplus(self.misc[:, 1:2]) + 0.5
        return -((score_bins(self.maps.shape[-1], mean.device) - mean) / deviation).square() / 2

    def _board_mean(self, points: Tensor) -> Tensor:
        return (points * self.board.mask).sum((1, 2, 3)) / self.board.area[:, 0]


class StudentLoss:
    """Computes the total loss on all of a teacher's outputs, and a vector of metrics in the order of ``names``."""

    names = ("loss", *_MAIN_WEIGHTS, "pacc1", "wsum")

    def __init__(self, arch: Architecture, config: GoConfig) -> None:
        self.version, self.head_scales = arch.version, head_scales(arch, config)

    def __call__(
        self, heads: list[HeadOutputs], inputs: Inputs, lesson: Lesson, columns: Tensor
    ) -> tuple[Tensor, Tensor]:
        """``columns`` are the rows' global targets, of which only the weight is read."""
        weights = columns[:, ROW_WEIGHT]
        sums = [self._terms(_Comparison(outputs, self.version, lesson, inputs)) * weights for outputs in heads]
        sums = [terms.sum(dim=1) for terms in sums]
        total = torch.stack([scale * terms[0] for scale, terms in zip(self.head_scales, sums, strict=True)]).sum()
        agrees = heads[0].policy[:, 0].argmax(dim=1) == lesson.moves[:, 0].argmax(dim=1)
        return total, torch.cat(
            [total[None], sums[0][1:], (agrees * weights).sum()[None], weights.sum()[None]]
        ).detach()

    @staticmethod
    def _terms(compared: _Comparison) -> Tensor:
        """Return the weighted sum of the terms and then each term, for each row."""
        policies, other = compared.policy_kls(), compared.auxiliary_loss()
        for channel in sorted(policies.keys() - {0}):
            other = other.add(policies[channel], alpha=_OTHER_POLICY_WEIGHTS[channel])
        terms = [policies[0], compared.value_kl(), compared.ownership_kl(), compared.score_loss(), other]
        weighted = torch.stack([weight * term for weight, term in zip(_MAIN_WEIGHTS.values(), terms, strict=True)])
        return torch.stack([weighted.sum(dim=0), *terms])


def judgement_loss(outputs: HeadOutputs, version: int, inputs: Inputs, lesson: Lesson, columns: Tensor) -> Tensor:
    """Return how differently the engine would judge the rows from game records, summed over those rows.

    A record has no score, no ownership and no passes, and one noisy result for all its moves. Trained on moves alone,
    the trunk drifts away from the heads that give those. The weights are about those of the losses on real targets.
    """
    compared = _Comparison(outputs, version, lesson, inputs)
    per_row = compared.value_kl() + compared.ownership_kl() + compared.passing_kl()
    per_row = per_row + 0.002 * compared.score_loss() + 0.1 * compared.uncertainty_loss()
    return (per_row * columns[:, ROW_WEIGHT] * (1 - columns[:, IS_FINISHED])).sum()


def _points_loss(raw: Tensor, target: Tensor) -> Tensor:
    return F.huber_loss(POINTS_PER_UNIT * raw, POINTS_PER_UNIT * target, reduction="none", delta=10)


def _divergence(logits: Tensor, target_logits: Tensor, dim: int = -1) -> Tensor:
    """Return the Kullback-Leibler divergence of a distribution from its target."""
    target = target_logits.log_softmax(dim)
    return (target_logits.softmax(dim) * (target - logits.log_softmax(dim))).sum(dim)


def _binary_divergence(logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return the Kullback-Leibler divergence between two Bernoulli distributions."""
    target = target_logits.sigmoid()
    return F.softplus(logits) - F.softplus(target_logits) - target * (logits - target_logits)
