"""The terms that join the gradient but not the logged loss: a penalty on attention logits, a teacher's judgement."""

import math

import torch
from torch import Tensor

from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.go.rows import Inputs, Lesson
from lightning_tasks.go.config import GoConfig
from lightning_tasks.go.distillation import judgement_loss
from lightning_tasks.go.layers.blocks import Attention
from lightning_tasks.go.layers.heads import HeadOutputs
from lightning_tasks.go.network import GoNetwork


class Regularisers:
    """The terms that the config switches on."""

    def __init__(self, config: GoConfig, network: GoNetwork) -> None:
        self.config, self.version = config, network.arch.version
        self.factors: dict[str, float] = {}  # by the logged names
        if config.attn_logit_penalty_cap is not None:
            if not any(isinstance(layer, Attention) for layer in network.modules()):
                raise SettingError("attn_logit_penalty_cap", "this network has no attention layers. Leave it out.")
            self.factors["alogitpen"] = config.attn_logit_penalty_coeff
        if config.keeps_judgement:
            self.factors["distloss"] = config.distillation_scale

    def __call__(
        self, outputs: HeadOutputs, logit_bounds: list[Tensor], inputs: Inputs, lesson: Lesson | None, columns: Tensor
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return the terms in the order of ``factors``, and the largest bound on a logit if logits are penalised."""
        terms, largest = [], None
        if (cap := self.config.attn_logit_penalty_cap) is not None:
            penalty, largest = logit_penalty(logit_bounds, cap, self.config.attn_logit_penalty_batch_frac)
            terms.append(penalty)
        if lesson is not None and "distloss" in self.factors:
            terms.append(judgement_loss(outputs, self.version, inputs, lesson, columns))
        return terms, largest


def logit_penalty(bounds: list[Tensor], cap: float, fraction: float) -> tuple[Tensor, Tensor]:
    """Return the excess of each layer's (N, H) bounds over the cap, summed over rows, and the largest bound.

    Only the first ``fraction`` of the rows is looked at, and stands for all.
    """
    rows = len(bounds[0])
    seen = torch.stack(bounds)[:, : math.ceil(rows * fraction)]
    return rows * (seen - cap).relu().mean(dim=(1, 2)).sum(), seen.detach().max()
