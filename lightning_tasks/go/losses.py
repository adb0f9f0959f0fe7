"""KataGo's loss terms and the metrics beside them, each summed over rows.

The main and the intermediate heads are stacked on a leading axis H and computed together. N is rows.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_tasks.components.modes import at_least_float32
from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.go.arrays import POINTS_PER_UNIT
from lightning_tasks.datamodules.go.rows import Inputs, Targets, score_bins
from lightning_tasks.go.architecture import Architecture
from lightning_tasks.go.config import GoConfig
from lightning_tasks.go.layers.basic import Board
from lightning_tasks.go.layers.heads import Estimates, HeadOutputs, estimates
from lightning_tasks.runtime import ranks
from lightning_tasks.runtime.loader import Slot

EVALUATION_SEKI_SCALE = 7.0
_KATAGO_SOURCE_METADATA = 151

# For each name: its value per row, (H, N), and that row's weight.
_PerRow = dict[str, tuple[Tensor, Tensor]]


class _RowWeights:
    """The (N,) weights of each row in the losses, from the columns of its global targets."""

    def __init__(self, columns: Tensor) -> None:
        # ``finished`` means that the game was played out, so ownership and score are known.
        self.row, self.policy, self.finished, self.reply, self.lead = columns[:, 25:30].unbind(1)
        self.future, self.scoring, no_value = columns[:, 33:36].unbind(1)
        self.value, self.td_value = 1 - no_value, 1 - columns[:, 24]
        self.one = torch.ones_like(self.row)


def _factors(arch: Architecture, config: GoConfig) -> dict[str, tuple[float, float]]:
    """Return, for each term, the constant inside its logged metric and that metric's weight in the total loss."""
    soft = config.soft_policy_weight_scale
    table = {
        "p0loss": (1.0, 1.0 if arch.version <= 11 else 0.93),
        "p1loss": (0.15, 1.0),
        "p0softloss": (1.0, soft),
        "p1softloss": (0.15, soft),
        "p0lopt": (1.0, 0.1),
        "p0loptw": (1.0, 0.0),
        "p0sopt": (1.0, 0.2),
        "p0soptw": (1.0, 0.0),
        "vloss": (1.2, config.value_loss_scale),
        **{f"tdvloss{number}": (1.2, scale) for number, scale in enumerate(config.td_value_loss_scales, start=1)},
        "tdsloss": (0.0004, 1.0),
        "oloss": (1.5, 1.0),
        "sloss": (4.0, config.scoring_loss_scale),
        "fploss": (0.25, 1.0),
        "skloss": (1.0, config.seki_loss_scale),
        "smloss": (0.0015, 1.0),
        "sbcdfloss": (0.02, 1.0),
        "sbpdfloss": (0.02, 1.0),
        "sdregloss": (0.001, 1.0),
        "leadloss": (0.006, 1.0),
        "vtimeloss": (0.0003, config.variance_time_loss_scale),
        "evstloss": (2.0, 1.0),
        "esstloss": (0.00002, 1.0),
    }
    if arch.has_q_values:
        table |= {"qwlloss": (1.5, 1.0), "qscloss": (0.0008, 1.0)}
    return table | {"pacc1": (1.0, 0.0), "vsquare": (1.0, 0.0)}


def head_scales(arch: Architecture, config: GoConfig) -> list[float]:
    """Return the weight of the main heads' losses, and that of the intermediate heads' if there are any."""
    main, intermediate = config.main_loss_scale, config.intermediate_loss_scale
    if not arch.has_intermediate_head:
        if intermediate is not None:
            raise SettingError("intermediate_loss_scale", "this network has no intermediate heads. Leave it out.")
        return [1.0 if main is None else main]
    if intermediate is not None:
        return [1.0 if main is None else main, intermediate]
    if main is not None:
        raise SettingError("main_loss_scale", "this network has two sets of heads. Give intermediate_loss_scale too.")
    return [0.2, 0.8] if arch.trunk_normless else [0.5, 0.5]


class GoLoss(nn.Module):
    """Computes the total loss and a vector of metrics in the order of ``names``, without reading from the device."""

    constants: Tensor
    factors: Tensor

    def __init__(self, arch: Architecture, config: GoConfig, began_as_engine_file: bool = False) -> None:
        super().__init__()
        self.arch, self.config, self.began_as_engine_file = arch, config, began_as_engine_file
        table = _factors(arch, config)
        self._term_names = list(table)
        self.names = [
            "loss",
            *table,
            *(f"I{name}" for name in table if arch.has_intermediate_head),
            *("ptentr", "ptsoftentr", "sekiweightscale", "wsum"),
        ]
        constants, factors = torch.tensor(list(table.values())).unbind(1)
        scales = torch.tensor(head_scales(arch, config))
        self.register_buffer("constants", constants.clone(), persistent=False)
        self.register_buffer("factors", scales[:, None] * factors, persistent=False)

    @property
    def detaches_score_stdev(self) -> bool:
        given = self.config.detach_score_stdev
        return self.began_as_engine_file if given is None else given

    def forward(
        self, heads: Sequence[HeadOutputs], inputs: Inputs, targets: Targets, seki_scale: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        stacked = (torch.stack(parts) if len(heads) > 1 else parts[0][None] for parts in zip(*heads, strict=True))
        outputs = HeadOutputs(*map(at_least_float32, stacked))
        estimated = estimates(outputs, self.arch.version)
        board, weights = Board.from_planes(inputs.planes), _RowWeights(targets.columns)
        policies = _policy_targets(targets.visits, board)
        misses = _shortterm_misses(estimated, targets.columns)
        optimism = self._optimism(estimated, targets.columns, misses, weights)
        if self.detaches_score_stdev:
            estimated = estimated._replace(score_stdev=estimated.score_stdev.detach())
        soft_fraction = weights.one
        if self.config.meta_kata_only_soft_policy:
            if inputs.metadata is None:
                raise SettingError("meta_kata_only_soft_policy", "needs rows with metadataInputNC. Switch it off.")
            soft_fraction = inputs.metadata[:, _KATAGO_SOURCE_METADATA]

        per_row = (
            _policy_terms(outputs.policy, policies, weights, soft_fraction, optimism)
            | _result_terms(outputs, estimated, targets.columns, misses, weights)
            | _board_terms(outputs, targets.board, board, weights, seki_scale)
            | _belief_terms(outputs, estimated, targets, weights)
        )
        if targets.q_values is not None:
            per_row |= _q_terms(outputs.policy, targets.q_values, weights, self.config.q_score_weighting)
        values, row_weights = zip(*(per_row[name] for name in self._term_names), strict=True)
        weighted = torch.stack(values, dim=1) * (torch.stack(torch.broadcast_tensors(*row_weights), -2) * weights.row)
        sums = weighted.sum(dim=2) * self.constants
        total = (sums * self.factors).sum()

        with torch.no_grad():
            move_policies = policies[:, ::2]
            entropies = -(move_policies * (move_policies + 1e-30).log()).sum(dim=2).T @ (weights.row * weights.policy)
            weight_sum = weights.row.sum()[None]
            metrics = torch.cat([total[None], sums.flatten(), entropies, seki_scale * weight_sum, weight_sum])
        return total, metrics

    @torch.no_grad()
    def _optimism(
        self, estimated: Estimates, columns: Tensor, misses: tuple[Tensor, Tensor], weights: _RowWeights
    ) -> tuple[Tensor, Tensor]:
        """Return the row weights of the two optimistic policies, which grow as things went better than expected."""
        if self.arch.version <= 11 or self.config.disable_optimistic_policy:
            constant = (weights.policy * (0.0 if self.arch.version <= 11 else 0.5)).expand_as(estimated.lead)
            return constant, constant

        def surprise(miss: Tensor, variance: Tensor) -> Tensor:
            return torch.sigmoid(3 * (miss * variance.rsqrt() - 1.5))

        won = (columns[:, 0] + columns[:, 2] / 2).square()
        long_term = won + surprise(columns[:, 3] - estimated.score_mean, estimated.score_stdev.square() + 0.25)
        short_term = surprise(misses[0], estimated.shortterm_value_error + 1e-4)
        short_term += surprise(misses[1], estimated.shortterm_score_error + 0.25)
        known = weights.policy * weights.finished
        return known * long_term.clamp(max=1), known * short_term.clamp(max=1)


def _huber(prediction: Tensor, target: Tensor, delta: float) -> Tensor:
    return F.huber_loss(prediction, target.expand_as(prediction), reduction="none", delta=delta)


def _squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(prediction, target.expand_as(prediction), reduction="none")


def _logistic(logits: Tensor, probability: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, probability.expand_as(logits), reduction="none")


def _win_minus_loss(logits: Tensor) -> Tensor:
    win, loss, _ = logits.detach().softmax(dim=-1).unbind(-1)
    return win - loss


def _policy_targets(visits: Tensor, board: Board) -> Tensor:
    """Return the (N, 4, moves) targets: move, reply and their soft forms. A row without visits gives zeros."""
    fractions = visits / visits.sum(dim=2, keepdim=True).clamp(min=1e-30)
    soft = ((fractions + 1e-7) * F.pad(board.mask.flatten(2), (0, 1), value=1.0)).sqrt().sqrt()
    return torch.cat([fractions, soft / soft.sum(dim=2, keepdim=True)], dim=1)


def _shortterm_misses(estimated: Estimates, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return by how much the short-term value and score turned out better than predicted."""
    value = columns[:, 12] - columns[:, 13] - _win_minus_loss(estimated.td_value_logits[..., 2, :])
    return value, columns[:, 15] - estimated.td_score.detach()[..., 2]


def _policy_terms(
    logits: Tensor, policies: Tensor, weights: _RowWeights, soft_fraction: Tensor, optimism: tuple[Tensor, Tensor]
) -> _PerRow:
    channels = min(logits.shape[2], 6)
    targets = torch.cat([policies, policies[:, :1].expand(-1, channels - 4, -1)], dim=1)
    move, reply, soft_move, soft_reply, *optimistic = (
        -(logits[:, :, :channels].log_softmax(dim=3) * targets).sum(dim=3)
    ).unbind(2)
    long_term, short_term = optimistic or [torch.zeros_like(move)] * 2
    top_move_agrees = logits[:, :, 0].argmax(dim=2) == policies[:, 0].argmax(dim=1)
    return {
        "p0loss": (move, weights.policy),
        "p1loss": (reply, weights.reply),
        "p0softloss": (soft_move, weights.policy * soft_fraction),
        "p1softloss": (soft_reply, weights.reply * soft_fraction),
        "p0lopt": (long_term, optimism[0]),
        "p0loptw": (optimism[0], weights.one),
        "p0sopt": (short_term, optimism[1]),
        "p0soptw": (optimism[1], weights.one),
        "pacc1": (top_move_agrees.to(move.dtype), weights.policy),
    }


def _result_terms(
    outputs: HeadOutputs, estimated: Estimates, columns: Tensor, misses: tuple[Tensor, Tensor], weights: _RowWeights
) -> _PerRow:
    # The first 16 columns are win, loss, no result and score: at the game's end, then at the three TD horizons.
    results = columns[:, :16].unflatten(1, (4, 4))
    td_outcomes, td_scores = results[:, 1:, :3], results[:, 1:, 3]
    td_divergence = (td_outcomes * ((td_outcomes + 1e-30).log() - estimated.td_value_logits.log_softmax(dim=3))).sum(3)
    return {
        "vloss": (-(outputs.value.log_softmax(dim=2) * results[:, 0, :3]).sum(dim=2), weights.value),
        **{f"tdvloss{n}": (term, weights.td_value) for n, term in enumerate(td_divergence.unbind(2), start=1)},
        "tdsloss": (_huber(estimated.td_score, td_scores, 12).sum(dim=2), weights.finished),
        "smloss": (_huber(estimated.score_mean, results[:, 0, 3], 12), weights.finished),
        "leadloss": (_huber(estimated.lead, columns[:, 21], 8), weights.lead),
        "vtimeloss": (_huber(estimated.variance_time, columns[:, 22] + 1e-5, 50), weights.finished),
        "evstloss": (_huber(estimated.shortterm_value_error, misses[0].square() + 1e-8, 0.4), weights.finished),
        "esstloss": (_huber(estimated.shortterm_score_error, misses[1].square() + 1e-4, 100), weights.finished),
        "vsquare": (_win_minus_loss(outputs.value).square(), weights.one),
    }


def _board_terms(
    outputs: HeadOutputs, targets: Tensor, board: Board, weights: _RowWeights, seki_scale: Tensor | float
) -> _PerRow:
    ownership, seki, future, scoring = targets.split_with_sizes([1, 1, 2, 1], dim=1)
    fraction = board.mask / board.area[:, :, None, None]

    def board_mean(values: Tensor) -> Tensor:
        return (values * fraction).sum((2, 3, 4))

    scoring_error = board_mean(_squared_error(outputs.scoring, scoring / 120))
    near_future, far_future = _squared_error(outputs.futurepos.tanh(), future).chunk(2, dim=2)
    seki_logits, unowned_logit = outputs.seki.split_with_sizes([3, 1], dim=2)
    seki_classes = torch.cat([1 - seki.square(), seki.relu(), (-seki).relu()], dim=1)
    seki_error = -(seki_logits.log_softmax(dim=2) * seki_classes).sum(dim=2, keepdim=True)
    unowned_error = _logistic(unowned_logit, 1 - ownership.square())
    return {
        "oloss": (board_mean(_logistic(2 * outputs.ownership, (1 + ownership) / 2)), weights.finished),
        "sloss": ((scoring_error / 2 + 1).sqrt() - 1, weights.scoring),
        "fploss": (board_mean(near_future.add(far_future, alpha=0.25)) * board.area[:, 0].sqrt(), weights.future),
        "skloss": (board_mean(seki_error.add(unowned_error, alpha=0.5)), seki_scale * weights.finished),
    }


def _belief_terms(outputs: HeadOutputs, estimated: Estimates, targets: Targets, weights: _RowWeights) -> _PerRow:
    belief, target = outputs.scorebelief.exp(), targets.score_percent / 100
    scores = score_bins(targets.board.shape[-1], belief.device)
    mean = (belief * scores).sum(dim=2, keepdim=True)
    stdev = (0.001 + (belief * (scores - mean).square()).sum(dim=2)).sqrt()
    return {
        "sbcdfloss": ((belief - target).cumsum(dim=2).square().sum(dim=2), weights.finished),
        "sbpdfloss": (-(outputs.scorebelief * target).sum(dim=2), weights.finished),
        "sdregloss": (_huber(estimated.score_stdev, stdev, 10), weights.one),
    }


def _q_terms(policy: Tensor, q_values: Tensor, weights: _RowWeights, score_weighting: str) -> _PerRow:
    win_loss, score, visits = q_values.unbind(1)
    trust = visits.sqrt()
    total_trust = 1 + trust.sum(dim=1)
    win_loss_error = _logistic(2 * policy[:, :, 6], (1 + win_loss / 32000) / 2) * trust
    score_error = _huber(POINTS_PER_UNIT * policy[:, :, 7], score / 60, 12)
    score_error = score_error * (visits if score_weighting == "visits" else trust)
    return {
        "qwlloss": (win_loss_error.sum(dim=2) / total_trust, weights.one),
        "qscloss": (score_error.sum(dim=2) / total_trust, weights.one),
    }


class SekiScale:
    """The seki loss's weight in training, which is large while few points end up unowned."""

    DECAY = 0.998

    def __init__(self, total: float = 0.0, weight: float = 0.0) -> None:
        if not (math.isfinite(total) and math.isfinite(weight)):
            total = weight = 0.0
        self.total, self.weight = torch.tensor(total), weight

    def update(self, inputs: Inputs, targets: Targets, slot: Slot | None = None) -> Tensor:
        """Take in a batch and return the factor for it.

        With the batch's slot in a step, all ranks share one average, in which the step counts as one batch.
        """
        mask = at_least_float32(inputs.planes[:, 0])
        unowned = ((1 - targets.board[:, 0].square()) * mask).sum((1, 2)) / (1 + mask.sum((1, 2)))
        fraction = (unowned * _RowWeights(targets.columns).finished).mean()
        decay, share = self.DECAY, 1.0
        if slot is not None and not slot.draws_by_rank:
            world_size = ranks.rank_and_world_size()[1]
            fraction, share = ranks.mean(fraction), world_size / slot.world_size
            decay = self.DECAY if slot.rank < world_size else 1.0  # in the step's first batch
        self.total = self.total.to(fraction).mul_(decay).add_(fraction, alpha=share)
        self.weight = decay * self.weight + share
        return 0.04 / (0.005 + self.total / self.weight)

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total.to("cpu", copy=True), "weight": self.weight}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total, self.weight = state["total"].clone(), state["weight"]
