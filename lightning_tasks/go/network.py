"""KataGo's network. No weight depends on the board size, so one network takes any."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.go.arrays import GLOBAL_INPUTS, INPUT_PLANES, METADATA_INPUTS
from lightning_tasks.datamodules.go.rows import KOMI_PARITY_INPUT
from lightning_tasks.go.architecture import Architecture
from lightning_tasks.go.layers.basic import Board, RMSTrunkEnd, ScaleAndBias, activation, conv, linear, make_norm
from lightning_tasks.go.layers.blocks import levelling, make_blocks
from lightning_tasks.go.layers.heads import HeadOutputs, PolicyHead, ValueHead
from lightning_tasks.runtime.hooks import Exportable

_BOARD_AREA_METADATA = 86
PREDICTED = ("policy", "value", "misc", "moremisc", "ownership")
_EXAMPLE_EDGE = 19


class MetadataEncoder(nn.Module):
    """Encodes a game's ranks, time control, date and source as a bias for each trunk channel."""

    feature_mask: Tensor

    def __init__(self, arch: Architecture, width: int) -> None:
        super().__init__()
        self.register_buffer("feature_mask", (torch.arange(METADATA_INPUTS) != _BOARD_AREA_METADATA).float())
        self.act = activation(arch.activation)
        self.linear1 = linear(METADATA_INPUTS, width, 0.8, arch.activation, bias_scale=0.2)
        self.linear2 = linear(width, width, 0.8, arch.activation, bias_scale=0.2)
        self.linear_output_to_trunk = linear(width, arch.trunk_num_channels, 0.8, arch.activation)

    def forward(self, metadata: Tensor) -> Tensor:
        hidden = self.act(self.linear2(self.act(self.linear1(metadata * self.feature_mask))))
        return 0.5 * self.linear_output_to_trunk(hidden)


class GoNetwork(nn.Module):
    """A freshly initialised network for a KataGo config; its state dict has KataGo's keys."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config = dict(config)
        self.arch = arch = Architecture.from_config(config)
        width, depth = arch.trunk_num_channels, len(arch.block_kind)
        self.act = activation(arch.activation)
        self.conv_spatial = conv(INPUT_PLANES, width, arch.input_kernel, 0.8, arch.activation)
        self.linear_global = linear(GLOBAL_INPUTS, width, 0.6, arch.activation)
        self.metadata_encoder: MetadataEncoder | None = None
        if arch.metadata_encoder is not None:
            self.metadata_encoder = MetadataEncoder(arch, arch.metadata_encoder["internal_num_channels"])
        self.blocks = make_blocks(arch, [kind for _, kind in arch.block_kind], width, 1 / math.sqrt(depth))
        self.norm_trunkfinal: ScaleAndBias | RMSTrunkEnd
        if arch.trunk_final_rmsnorm:
            self.norm_trunkfinal = RMSTrunkEnd(width, arch.trunk_rmsnorm_spatial)
        elif arch.trunk_normless:
            self.norm_trunkfinal = ScaleAndBias(width, levelling(depth) if arch.has_fixed_scales else None)
        else:
            self.norm_trunkfinal = make_norm(arch, width, levelling(depth), ends_trunk=True)
        self.policy_head = PolicyHead(arch)
        self.value_head = ValueHead(arch)
        if arch.has_intermediate_head:
            self.norm_intermediate_trunkfinal = make_norm(arch, width, ends_trunk=True)
            self.intermediate_policy_head = PolicyHead(arch)
            self.intermediate_value_head = ValueHead(arch)

    def forward(
        self,
        planes: Tensor,
        global_inputs: Tensor,
        metadata: Tensor | None = None,
        logit_bounds: list[Tensor] | None = None,
    ) -> list[HeadOutputs]:
        """Return the outputs of the main heads, followed by those of the intermediate heads if there are any.

        Args:
            planes: The (N, 22, L, L) input planes, of which plane 0 marks the board.
            global_inputs: The (N, 19) global inputs.
            metadata: The (N, 192) metadata, for a network with a metadata encoder.
            logit_bounds: A list to which each attention layer adds a bound on its logits, (N, heads).
        """
        board = Board.from_planes(planes)._replace(logit_bounds=logit_bounds)
        bias = self.linear_global(global_inputs)
        if self.metadata_encoder is not None:
            if metadata is None:
                raise InputError("This network has a metadata encoder. Give it rows that have metadataInputNC.")
            bias = bias + self.metadata_encoder(metadata)
        stream = tapped = self.conv_spatial(planes) + bias[:, :, None, None]
        for blocks_done, block in enumerate(self.blocks, start=1):
            stream = block(stream, board)
            if blocks_done == self.arch.intermediate_head_blocks:
                tapped = stream

        exits = [(stream, self.norm_trunkfinal, self.policy_head, self.value_head)]
        if self.arch.has_intermediate_head:
            exits.append(
                (tapped, self.norm_intermediate_trunkfinal, self.intermediate_policy_head, self.intermediate_value_head)
            )
        outputs = []
        for features, norm, policy_head, value_head in exits:
            trunk = norm(features, board, self.act)
            values = value_head(trunk, board, global_inputs[:, KOMI_PARITY_INPUT])
            outputs.append(HeadOutputs(policy_head(trunk, board), *values))
        return outputs


class _MainHeads(nn.Module):
    def __init__(self, network: GoNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, planes: Tensor, global_inputs: Tensor, metadata: Tensor | None = None) -> tuple[Tensor, ...]:
        main = self.network(planes, global_inputs, metadata)[0]
        return tuple(getattr(main, name) for name in PREDICTED)


def exportable_network(network: GoNetwork) -> Exportable:
    """Return what ``export`` traces: the raw outputs of the main heads, for tensors of any edge length."""
    inputs = {
        "planes": torch.ones(2, INPUT_PLANES, _EXAMPLE_EDGE, _EXAMPLE_EDGE),
        "global_inputs": torch.zeros(2, GLOBAL_INPUTS),
        **({} if network.metadata_encoder is None else {"metadata": torch.zeros(2, METADATA_INPUTS)}),
    }
    free_axes = {"planes": {2: "edge", 3: "edge"}}
    return Exportable(
        _MainHeads(network), inputs, PREDICTED, network.state_dict(), {"config": network.config}, free_axes
    )
