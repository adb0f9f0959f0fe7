"""The policy and value heads, and the quantities that their raw outputs stand for.

Attribute names are KataGo's state-dict keys, and their order is that of its optimiser's parameters.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_tasks.components.modes import at_least_float32
from lightning_tasks.datamodules.go.arrays import POINTS_PER_UNIT
from lightning_tasks.datamodules.go.rows import score_bins
from lightning_tasks.go.architecture import Architecture
from lightning_tasks.go.layers.basic import Board, ScaleAndBias, activation, conv, convolve_together, linear, pool


class HeadOutputs(NamedTuple):
    """The raw outputs for N rows on L x L tensors, from the view of the player to move."""

    policy: Tensor  # (N, channels, L*L + 1) logits, pass last
    value: Tensor  # (N, 3) logits of win, loss and no result
    misc: Tensor  # (N, 10), see Estimates
    moremisc: Tensor  # (N, 8), see Estimates
    ownership: Tensor  # (N, 1, L, L) before tanh
    scoring: Tensor  # (N, 1, L, L)
    futurepos: Tensor  # (N, 2, L, L) before tanh
    seki: Tensor  # (N, 4, L, L) logits
    scorebelief: Tensor  # (N, 2*L*L + 120) log-probabilities


class Estimates(NamedTuple):
    """The quantities in ``misc`` and ``moremisc``. Scores are in points, and TD horizons run from long to short."""

    score_mean: Tensor
    score_stdev: Tensor
    lead: Tensor
    variance_time: Tensor
    td_value_logits: Tensor  # (..., 3 horizons, 3)
    td_score: Tensor  # (..., 3 horizons)
    shortterm_value_error: Tensor
    shortterm_score_error: Tensor


def estimates(outputs: HeadOutputs, version: int) -> Estimates:
    """Scale the raw outputs into their units. Any leading dimensions are kept."""
    misc, more = outputs.misc, outputs.moremisc
    mean, raw_stdev, lead, raw_time = misc[..., :4].unbind(-1)
    value_error, score_error = _with_floored_slope(_errors(more[..., :2], version), more[..., :2]).unbind(-1)
    return Estimates(
        score_mean=POINTS_PER_UNIT * mean,
        score_stdev=POINTS_PER_UNIT * _with_floored_slope(F.softplus(raw_stdev), raw_stdev),
        lead=POINTS_PER_UNIT * lead,
        variance_time=40 * _with_floored_slope(F.softplus(raw_time), raw_time),
        td_value_logits=torch.cat([misc[..., 4:], more[..., 2:5]], dim=-1).unflatten(-1, (3, 3)),
        td_score=POINTS_PER_UNIT * more[..., 5:],
        shortterm_value_error=0.25 * value_error,
        shortterm_score_error=_score_error_scale(version) * score_error,
    )


def log_errors(outputs: HeadOutputs, version: int) -> Tensor:
    """Return the logarithms of the two short-term error estimates, (N, 2), in units that no version changes."""
    value_error, score_error = _errors(outputs.moremisc[:, :2], version).unbind(1)
    return (torch.stack([value_error, _score_error_scale(version) / 150 * score_error], dim=1) + 1e-9).log()


def _errors(raw: Tensor, version: int) -> Tensor:
    return F.softplus(raw / 2).square() if version >= 14 else F.softplus(raw)


def _score_error_scale(version: int) -> int:
    return 30 if version <= 12 else 150


def _with_floored_slope(value: Tensor, raw: Tensor) -> Tensor:
    """Return ``value`` with the derivative 0.05 + 0.95 * sigmoid(raw), so that an output near zero can recover."""
    constant = raw.detach()
    return torch.addcmul(value.detach(), raw - constant, 0.05 + 0.95 * constant.sigmoid())


class PolicyHead(nn.Module):
    """Computes the logits for each point and for passing."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        act, width, pooled = arch.activation, arch.p1_num_channels, arch.g1_num_channels
        self.act = activation(act)
        self.conv1p = conv(arch.trunk_num_channels, width, 1, 0.8, act)
        self.conv1g = conv(arch.trunk_num_channels, pooled, 1, 1.0, act)
        self.linear_g = linear(3 * pooled, width, 0.6, act)
        self.linear_pass2: nn.Linear | None = None
        if arch.version >= 15:
            self.linear_pass = linear(3 * pooled, width, 1.0, act, bias_scale=0.2)
            self.linear_pass2 = linear(width, arch.policy_channels, 0.3, "identity")
        else:
            self.linear_pass = linear(3 * pooled, arch.policy_channels, 0.3, "identity")
        self.biasg = ScaleAndBias(pooled)
        self.bias2 = ScaleAndBias(width)
        self.conv2p = conv(width, arch.policy_channels, 1, 0.3, "identity")

    def forward(self, trunk: Tensor, board: Board) -> Tensor:
        local, spread = convolve_together(trunk, self.conv1p, self.conv1g)
        pooled = pool(self.biasg(spread, board, self.act), board).to(trunk.dtype)
        passing = self.linear_pass(pooled)
        if self.linear_pass2 is not None:
            passing = self.linear_pass2(self.act(passing))
        hidden = self.bias2(local + self.linear_g(pooled)[:, :, None, None], board, self.act)
        points = self.conv2p(hidden).add(board.mask - 1, alpha=5000)
        return torch.cat([points.flatten(2), passing[:, :, None]], dim=2)


def _pool_for_value(features: Tensor, board: Board) -> Tensor:
    """Pool masked (N, C, L, L) features to (N, 3C): the mean times 1, a linear and a quadratic function of size."""
    mean = at_least_float32(features).sum((2, 3)) / board.area
    return torch.cat([mean, mean * board.size_offset, mean * (board.size_offset.square() - 0.1)], dim=1)


class ValueHead(nn.Module):
    """Computes every output except the policy."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        act, trunk, width, hidden = arch.activation, arch.trunk_num_channels, arch.v1_num_channels, arch.v2_size
        pooled, belief = 3 * width, arch.sbv2_num_channels
        self.act = activation(act)
        self.conv1 = conv(trunk, width, 1, 1.0, act)
        self.linear2 = linear(pooled, hidden, 1.0, act, bias_scale=0.2)
        self.linear_valuehead = linear(hidden, 3, 1.0, "identity", bias_scale=0.2)
        self.linear_miscvaluehead = linear(hidden, 10, 1.0, "identity", bias_scale=0.2)
        self.linear_moremiscvaluehead = linear(hidden, 8, 1.0, "identity", bias_scale=0.2)
        self.conv_ownership = conv(width, 1, 1, 0.2, "identity")
        self.conv_scoring = conv(width, 1, 1, 0.2, "identity")
        self.conv_futurepos = conv(trunk, 2, 1, 0.2, "identity")
        self.conv_seki = conv(trunk, 4, 1, 0.2, "identity")
        self.linear_s2 = linear(pooled, belief, 1.0, act, bias_scale=1.0)
        self.linear_s2off = linear(1, belief, 1.0, act, fan_in=pooled)
        self.linear_s2par = linear(1, belief, 1.0, act, fan_in=pooled)
        self.linear_s3 = linear(belief, arch.num_scorebeliefs, 0.5, "identity", bias_scale=0.1)
        self.linear_smix = linear(pooled, arch.num_scorebeliefs, 1.0, "identity", bias_scale=0.2)
        self.bias1 = ScaleAndBias(width)

    def forward(self, trunk: Tensor, board: Board, komi_parity: Tensor) -> tuple[Tensor, ...]:
        features, *of_trunk = convolve_together(trunk, self.conv1, self.conv_futurepos, self.conv_seki)
        features = self.bias1(features, board, self.act)
        maps = (*convolve_together(features, self.conv_ownership, self.conv_scoring), *of_trunk)
        pooled = _pool_for_value(features, board).to(trunk.dtype)
        hidden = self.act(self.linear2(pooled))
        return (
            self.linear_valuehead(hidden),
            self.linear_miscvaluehead(hidden),
            self.linear_moremiscvaluehead(hidden),
            *(part.contiguous() * board.mask for part in maps),
            self._score_belief(pooled, komi_parity, edge=trunk.shape[-1]),
        )

    def _score_belief(self, pooled: Tensor, komi_parity: Tensor, edge: int) -> Tensor:
        scores = score_bins(edge, pooled.device)
        parity = 0.5 - (scores - 0.5).remainder(2)
        # Each hidden unit is a mix of three curves over the bins, so one product makes them all, with bins innermost.
        curves = torch.stack([torch.ones_like(scores), 0.05 * scores, parity]).to(pooled.dtype)
        fractions = (
            self.linear_s2(pooled),
            self.linear_s2off.weight.T,
            komi_parity[:, None] * self.linear_s2par.weight.T,
        )
        mixes = torch.stack(torch.broadcast_tensors(*fractions), dim=2)
        hidden = self.act(mixes.flatten(0, 1) @ curves).unflatten(0, mixes.shape[:2])
        output = self.linear_s3
        components = torch.baddbmm(output.bias[:, None], output.weight.expand(hidden.shape[0], -1, -1), hidden)
        components = at_least_float32(components).log_softmax(dim=2)
        mixture = at_least_float32(self.linear_smix(pooled)).log_softmax(dim=1)
        return (components + mixture[:, :, None]).logsumexp(dim=1)
