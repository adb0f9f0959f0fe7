"""Attention and feed-forward blocks, in which each point of the board is a token.

Attribute names are KataGo's state-dict keys. N is rows, S points, H query heads, K key heads, and D a head's width.
Off-board tokens are not masked, as nothing on the board reads them.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_tasks.components.modes import at_least_float32
from lightning_tasks.go.architecture import Architecture
from lightning_tasks.go.layers.basic import Board, activation
from lightning_tasks.go.layers.norms import RMS_EPSILON

_SLOWEST_LEARNED_TURN = 1 / 50  # in radians for each point


def _tokens(x: Tensor) -> Tensor:
    """Reshape (N, C, L, L) to (N, S, C), which is a view for channels-last tensors."""
    return at_least_float32(x).permute(0, 2, 3, 1).flatten(1, 2)


def _added(x: Tensor, tokens: Tensor) -> Tensor:
    return x + tokens.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


class Attention(nn.Module):
    """Grouped-query attention over the on-board points, with rotary positions in two dimensions."""

    rope_freqs: Tensor  # (K or 1, D / 2, 2): each pair of channels' angle for one column and for one row

    def __init__(self, arch: Architecture, width: int) -> None:
        super().__init__()
        self.heads, self.key_heads, self.query_width, self.value_width = arch.attention_shape(width)
        self.theta = None if arch.learnable_rope else float(arch.rope_theta)
        if self.theta is None:
            shape = (self.key_heads, self.query_width // 2, 2)
            sizes = (math.log(_SLOWEST_LEARNED_TURN) * torch.rand(shape)).exp()
            self.rope_freqs = nn.Parameter(sizes * (2 * torch.randint(2, shape) - 1))
        else:
            turns = self.theta ** (-torch.arange(0, self.query_width, 4) / self.query_width)
            rows_then_columns = torch.cat([F.pad(turns[:, None], (1, 0)), F.pad(turns[:, None], (0, 1))])
            self.register_buffer("rope_freqs", rows_then_columns[None], persistent=False)
        self.q_proj = nn.Linear(width, self.heads * self.query_width, bias=False)
        self.k_proj = nn.Linear(width, self.key_heads * self.query_width, bias=False)
        self.v_proj = nn.Linear(width, self.key_heads * self.value_width, bias=False)
        self.out_proj = nn.Linear(self.heads * self.value_width, width, bias=False)
        self.norm1 = nn.RMSNorm(width, RMS_EPSILON)

    def forward(self, x: Tensor, board: Board) -> Tensor:
        tokens, group = self.norm1(_tokens(x)), self.heads // self.key_heads
        cos, sin = self._rotation(x.shape[-1])
        # Each is (N, S, K, heads that share a key, width), and then (N, H, S, width).
        queries = _turned(self.q_proj(tokens).unflatten(2, (self.key_heads, group, -1)), cos, sin)
        keys = _turned(self.k_proj(tokens).unflatten(2, (self.key_heads, 1, -1)), cos, sin)
        values = self.v_proj(tokens).unflatten(2, (self.key_heads, 1, -1))
        queries, keys, values = (
            part.expand(-1, -1, -1, group, -1).flatten(2, 3).transpose(1, 2) for part in (queries, keys, values)
        )
        if board.logit_bounds is not None:
            longest = [at_least_float32(part).norm(dim=3).amax(dim=2) for part in (queries, keys)]
            board.logit_bounds.append(longest[0] * longest[1] / math.sqrt(self.query_width))
        read = F.scaled_dot_product_attention(queries, keys, values, board.mask.flatten(2)[:, None] > 0)
        return _added(x, self.out_proj(read.transpose(1, 2).flatten(2)))

    def _rotation(self, edge: int) -> tuple[Tensor, Tensor]:
        """Return the rotary factors of a channel and of its partner, each (S, K or 1, 1, D), in full precision."""
        per_column, per_row = self.rope_freqs.unbind(2)
        places = torch.arange(edge, device=per_row.device, dtype=per_row.dtype)
        angles = (places[:, None, None] * per_column + places[:, None, None, None] * per_row).flatten(0, 1)[:, :, None]
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([cos, cos], dim=4).flatten(3), torch.stack([-sin, sin], dim=4).flatten(3)

    @torch.no_grad()
    def logit_bound(self) -> float:
        """Return a bound that no attention logit can exceed, whatever the input."""
        queries, keys = (
            torch.linalg.matrix_norm(layer.weight.cpu().unflatten(0, (self.key_heads, -1, self.query_width)), 2)
            for layer in (self.q_proj, self.k_proj)
        )
        longest_token_squared = len(self.norm1.weight) * float(self.norm1.weight.abs().max()) ** 2
        return longest_token_squared * float((queries * keys).max()) / math.sqrt(self.query_width)


def _turned(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    partners = heads.unflatten(4, (-1, 2)).flip(5).flatten(4)
    return torch.addcmul(heads * cos, partners, sin).to(heads.dtype)


class FeedForward(nn.Module):
    """Two linear layers, applied to each point. With a gate it is SwiGLU, whatever the network's activation."""

    def __init__(self, arch: Architecture, width: int, gated: bool) -> None:
        super().__init__()
        hidden = arch.transformer_ffn_channels or 0
        self.ffn_linear1 = nn.Linear(width, hidden, bias=False)
        self.ffn_linear_gate = nn.Linear(width, hidden, bias=False) if gated else None
        self.ffn_linear2 = nn.Linear(hidden, width, bias=False)
        self.norm = nn.RMSNorm(width, RMS_EPSILON)
        self.act = activation("silu" if gated else arch.activation)

    def forward(self, x: Tensor, board: Board) -> Tensor:
        tokens = self.norm(_tokens(x))
        hidden = self.act(self.ffn_linear1(tokens))
        if self.ffn_linear_gate is not None:
            hidden = hidden * self.ffn_linear_gate(tokens)
        return _added(x, self.ffn_linear2(hidden))
