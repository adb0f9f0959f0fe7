"""Two terms that join the gradient but not the logged loss: a penalty on attention logits, and distillation."""

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_tasks.components.modes import at_least_float32
from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.go.rows import Inputs, Targets
from lightning_tasks.go.config import GoConfig
from lightning_tasks.go.layers.basic import Board
from lightning_tasks.go.layers.heads import POINTS_PER_UNIT, HeadOutputs
from lightning_tasks.go.layers.transformer import Attention
from lightning_tasks.go.network import GoNetwork

_ROW_WEIGHT, _IS_FINISHED = 25, 27
_POINTS_FACTOR, _RAW_FACTOR = 0.002, 0.1  # about what the losses on real targets have


class Regularisers:
    """The terms that the config switches on. It is not a module, so the teacher is not trained or exported."""

    def __init__(self, config: GoConfig, network: GoNetwork, is_trained: bool) -> None:
        self.config = config
        self.factors: dict[str, float] = {}  # by the logged names
        if config.attn_logit_penalty_cap is not None:
            if not any(isinstance(layer, Attention) for layer in network.modules()):
                raise SettingError("attn_logit_penalty_cap", "this network has no attention layers. Leave it out.")
            self.factors["alogitpen"] = config.attn_logit_penalty_coeff
        if config.distillation_scale:
            self.factors["distloss"] = config.distillation_scale
        self.teacher = deepcopy(network) if config.distillation_scale and is_trained else None

    def start(self, device: torch.device) -> None:
        if self.teacher is not None:
            self.teacher.to(device).eval().requires_grad_(False)
        elif "distloss" in self.factors:
            raise SettingError("distillation_scale", "needs the network that the run started from. Give init_from.")

    def __call__(
        self, student: HeadOutputs, logit_bounds: list[Tensor], inputs: Inputs, targets: Targets
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return the terms in the order of ``factors``, and the largest bound on a logit if logits are penalised."""
        terms, largest = [], None
        if (cap := self.config.attn_logit_penalty_cap) is not None:
            penalty, largest = logit_penalty(logit_bounds, cap, self.config.attn_logit_penalty_batch_frac)
            terms.append(penalty)
        if self.teacher is not None and "distloss" in self.factors:
            terms.append(distillation_loss(student, self.teacher(*inputs)[0], inputs, targets))
        return terms, largest

    def state_dict(self) -> dict[str, Any]:
        return {} if self.teacher is None else {"teacher": dict(self.teacher.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any], network: GoNetwork) -> None:
        if "teacher" in state:
            self.teacher = deepcopy(network)
            self.teacher.load_state_dict(state["teacher"])


def logit_penalty(bounds: list[Tensor], cap: float, fraction: float) -> tuple[Tensor, Tensor]:
    """Return the excess of each layer's (N, H) bounds over the cap, summed over rows, and the largest bound.

    Only the first ``fraction`` of the rows is looked at, and stands for all.
    """
    rows = len(bounds[0])
    seen = torch.stack(bounds)[:, : math.ceil(rows * fraction)]
    return rows * (seen - cap).relu().mean(dim=(1, 2)).sum(), seen.detach().max()


def distillation_loss(student: HeadOutputs, teacher: HeadOutputs, inputs: Inputs, targets: Targets) -> Tensor:
    """Return how differently the engine would judge the rows from game records, summed over those rows.

    A record has no score, no ownership and no passes, and one noisy result for all its moves. Trained on moves alone,
    the trunk drifts away from the heads that give those.
    """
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
    """Return the score's mean, its deviation and the lead, roughly in points."""
    return POINTS_PER_UNIT * outputs.misc[:, :3]


def _uncertainties(outputs: HeadOutputs) -> Tensor:
    """Return the raw variance time and the two raw error estimates."""
    return torch.cat([outputs.misc[:, 3:4], outputs.moremisc[:, :2]], dim=1)


def _pass_logits(policy: Tensor) -> Tensor:
    """Return the logit of passing against all other moves, in the policy and in the optimistic policy."""
    played = policy[:, :6:5]
    return played[:, :, -1] - played[:, :, :-1].logsumexp(dim=2)


def _divergence(logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return the Kullback-Leibler divergence between two Bernoulli distributions."""
    target = target_logits.sigmoid()
    return F.softplus(logits) - F.softplus(target_logits) - target * (logits - target_logits)
