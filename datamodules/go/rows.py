"""Unpacking a batch of KataGo's training rows on the device.

N is rows, L the edge of the board tensors, and A = L * L.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_tasks.datamodules.go import arrays as npz

# What a loader adds to a batch's arrays. Without them there is no augmentation and every row counts.
SYMMETRY = "symmetry"  # an int, 0 to 7
HISTORY_KEPT = "history_kept"  # (N,), how many of the last five moves each row may see
IS_PADDING = "is_padding"  # a bool: the batch only keeps its rank in step with the others

HISTORY_LENGTH = 5
SYMMETRIES = 8
KOMI_PARITY_INPUT = 18

_FIRST_HISTORY_PLANE = 9
_LADDER_PLANE = 14  # now; the next two planes are one and two turns ago
# For each symmetry: whether to transpose, and then which axes to flip.
_TURNS: tuple[tuple[bool, tuple[int, ...]], ...] = (
    (False, ()),
    (True, (-2,)),
    (False, (-2, -1)),
    (True, (-1,)),
    (True, ()),
    (False, (-1,)),
    (True, (-2, -1)),
    (False, (-2,)),
)


class Inputs(NamedTuple):
    """The network's arguments."""

    planes: Tensor  # (N, 22, L, L)
    global_inputs: Tensor  # (N, 19)
    metadata: Tensor | None  # (N, 192)


class Targets(NamedTuple):
    """The targets of the losses, as floats in the file's own units."""

    visits: Tensor  # (N, 2, A + 1): this move and the reply
    columns: Tensor  # (N, 64): game results and row weights
    score_percent: Tensor  # (N, 2A + 120)
    board: Tensor  # (N, 5, L, L): ownership, seki, stones at two later times, scoring
    q_values: Tensor | None  # (N, 3, A + 1): win-loss x 32000, score x 60, visits


class Lesson(NamedTuple):
    """A teacher's raw outputs. A teacher that has only the engine's heads gives the short form of each part."""

    moves: Tensor  # (N, C, A + 1): all policy channels; or the policy, the optimistic policy and any q-values
    values: Tensor  # (N, 21 + bins): value, misc, moremisc with logarithms for its errors, score belief; or no belief
    maps: Tensor  # (N, 8, L, L): ownership, scoring, future stones, seki; or ownership alone


def score_bins(edge: int, device: torch.device) -> Tensor:
    """Return the final score that each bin of the score belief stands for."""
    radius = edge * edge + npz.EXTRA_SCORE_RADIUS
    return torch.arange(-radius, radius, device=device) + 0.5


def unpack_inputs(batch: Mapping[str, Any]) -> Inputs:
    """Expand the bit planes, and apply the batch's history masking and symmetry."""
    packed, global_inputs = batch[npz.PLANES], batch[npz.GLOBALS]
    edge = npz.edge_from_packed_width(packed.shape[2])
    shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=packed.device)
    planes = ((packed[..., None] >> shifts) & 1).flatten(2)[..., : edge * edge].unflatten(2, (edge, edge))
    if HISTORY_KEPT in batch:
        visible = torch.arange(HISTORY_LENGTH, device=packed.device) < batch[HISTORY_KEPT][:, None]
        global_inputs = global_inputs.clone()
        global_inputs[:, :HISTORY_LENGTH] *= visible
        visible = visible[:, :, None, None]
        planes[:, _FIRST_HISTORY_PLANE : _FIRST_HISTORY_PLANE + HISTORY_LENGTH] *= visible
        for turns_ago in (1, 2):
            plane = _LADDER_PLANE + turns_ago
            planes[:, plane] = torch.where(visible[:, turns_ago - 1], planes[:, plane], planes[:, plane - 1])
    planes = turn_board(planes, batch.get(SYMMETRY, 0)).to(global_inputs.dtype, memory_format=torch.channels_last)
    return Inputs(planes, global_inputs, batch.get(npz.METADATA))


def unpack_targets(batch: Mapping[str, Any], with_q_values: bool = False) -> Targets:
    """Apply the batch's symmetry to the targets. Rows without q-values count as having no visits."""
    symmetry, columns = batch.get(SYMMETRY, 0), batch[npz.GLOBAL_TARGETS]
    dtype = torch.promote_types(columns.dtype, torch.float32)
    visits = turn_moves(batch[npz.POLICY_TARGETS], symmetry).to(dtype)
    q_values = None
    if with_q_values and npz.Q_TARGETS in batch:
        q_values = turn_moves(batch[npz.Q_TARGETS], symmetry).to(dtype)
    elif with_q_values:
        q_values = visits.new_zeros(len(visits), 3, visits.shape[2])
    board = turn_board(batch[npz.BOARD_TARGETS], symmetry).to(dtype, memory_format=torch.contiguous_format)
    return Targets(visits, columns.to(dtype), batch[npz.SCORE_TARGETS].to(dtype), board, q_values)


def unpack_lesson(batch: Mapping[str, Any]) -> Lesson | None:
    """Apply the batch's symmetry to the teacher's outputs, if it has any."""
    if npz.TEACHER_MOVES not in batch:
        return None
    symmetry, (moves, values, maps) = batch.get(SYMMETRY, 0), (batch[name].float() for name in npz.TEACHER_ARRAYS)
    return Lesson(turn_moves(moves, symmetry), values, turn_board(maps, symmetry).contiguous())


def turn_board(board: Tensor, symmetry: int) -> Tensor:
    """Apply one of the square's eight symmetries, in KataGo's numbering, to the last two axes."""
    transposes, flipped_axes = _TURNS[symmetry]
    if transposes:
        board = board.mT
    return board.flip(flipped_axes) if flipped_axes else board


def turn_moves(moves: Tensor, symmetry: int) -> Tensor:
    """Apply a symmetry to a last axis that holds the A points and the pass move."""
    edge = math.isqrt(moves.shape[-1])
    points = turn_board(moves[..., :-1].unflatten(-1, (edge, edge)), symmetry)
    return torch.cat([points.flatten(-2), moves[..., -1:]], dim=-1)
