"""The network as ``export`` takes it. The engine's own format is in engine_file.py."""

import torch
from torch import Tensor, nn

from lightning_tasks.datamodules.go.arrays import GLOBAL_INPUTS, INPUT_PLANES, METADATA_INPUTS
from lightning_tasks.go.network import GoNetwork
from lightning_tasks.runtime.hooks import Exportable

PREDICTED = ("policy", "value", "misc", "moremisc", "ownership")
_EXAMPLE_EDGE = 19


class _MainHeads(nn.Module):
    def __init__(self, network: GoNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, planes: Tensor, global_inputs: Tensor, metadata: Tensor | None = None) -> tuple[Tensor, ...]:
        main = self.network(planes, global_inputs, metadata)[0]
        return tuple(getattr(main, name) for name in PREDICTED)


def exportable_network(network: GoNetwork) -> Exportable:
    """The raw outputs of the main heads, for tensors of any edge."""
    inputs = {
        "planes": torch.ones(2, INPUT_PLANES, _EXAMPLE_EDGE, _EXAMPLE_EDGE),
        "global_inputs": torch.zeros(2, GLOBAL_INPUTS),
        **({} if network.metadata_encoder is None else {"metadata": torch.zeros(2, METADATA_INPUTS)}),
    }
    free_axes = {"planes": {2: "edge", 3: "edge"}}
    return Exportable(
        _MainHeads(network), inputs, PREDICTED, network.state_dict(), {"config": network.config}, free_axes
    )
