"""What ``export`` writes of a memory."""

from typing import Any

import torch

from lightning_tasks.memory.evolved import MemoryPolicy
from lightning_tasks.memory.network import Layout, Scorer
from lightning_tasks.runtime.hooks import Exportable


def exportable_memory(layout: Layout, policy: MemoryPolicy, description: dict[str, Any]) -> Exportable:
    """The traced network is the scorer alone. The bare weights are all that ``MemoryPolicy.load`` needs."""
    scorer, design = Scorer(layout, policy.parameters), layout.design
    features = torch.zeros(2, *(() if design.sharing == "shared" else layout.model_shape), 5, design.features)
    weights = {"parameters": scorer.vector}
    if policy.mean is not None and policy.var is not None:
        weights |= {"mean": policy.mean, "var": policy.var}
        description = description | {"spectrum_mean": policy.mean.tolist(), "spectrum_var": policy.var.tolist()}
    free_axes = {"features": {features.dim() - 2: "tokens"}}
    return Exportable(scorer, {"features": features}, ("scores",), weights, description, free_axes)
