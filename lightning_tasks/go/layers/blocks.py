"""The trunk's residual blocks: convolutional ones, and transformer ones in which each point of the board is a token.

Attribute names are KataGo's state-dict keys, and their order is that of its optimiser's parameters. N is rows, L the
board tensor's edge, S and T source and target points, H query heads, K key heads, and D a head's width. Off-board
tokens are not masked, as nothing on the board reads them.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_tasks.components.modes import at_least_float32
from lightning_tasks.go.architecture import (
    ATTENTION,
    GATED_FFN,
    NESTED_TRANSFORMERS,
    PLAIN_FFN,
    POOLING_SUFFIX,
    Architecture,
)
from lightning_tasks.go.layers.basic import (
    RMS_EPSILON,
    Board,
    activation,
    conv,
    convolve_together,
    initial_values,
    linear,
    make_norm,
    pool,
)

_SLOWEST_LEARNED_TURN = 1 / 50  # in radians for each point


class _PooledConv(nn.Module):
    """A 3x3 convolution beside a branch that carries information across the whole board."""

    def __init__(self, arch: Architecture, inputs: int, outputs: int, scale: float) -> None:
        super().__init__()
        if arch.norm_kind in ("bnorm", "brenorm"):
            branch_scale, self._mix_scale = math.sqrt(scale), 0.6 * math.sqrt(scale)
        else:
            branch_scale = self._mix_scale = math.sqrt(0.6 * scale)
        self.conv1r = conv(inputs, outputs, 3, 0.8 * scale, arch.activation)
        self.conv1g = conv(inputs, arch.gpool_num_channels, 3, branch_scale, arch.activation)
        self.normg = make_norm(arch, arch.gpool_num_channels)
        self.act = activation(arch.activation)

    def _main_and_branch(self, x: Tensor, board: Board) -> tuple[Tensor, Tensor]:
        main, branch = convolve_together(x, self.conv1r, self.conv1g)
        return main, self.normg(branch, board, self.act)


class GlobalPoolConv(_PooledConv):
    """A convolution whose side branch is pooled over the board, and becomes a bias for each channel."""

    def __init__(self, arch: Architecture, inputs: int, outputs: int, scale: float) -> None:
        super().__init__(arch, inputs, outputs, scale)
        self.linear_g = linear(3 * arch.gpool_num_channels, outputs, self._mix_scale, arch.activation)

    def forward(self, x: Tensor, board: Board) -> Tensor:
        main, branch = self._main_and_branch(x, board)
        return main + self.linear_g(pool(branch, board).to(x.dtype))[:, :, None, None]


class AttentionPoolConv(_PooledConv):
    """A convolution whose side branch each point reads by attention, once as a mean and once at constant variance."""

    def __init__(self, arch: Architecture, inputs: int, outputs: int, scale: float) -> None:
        super().__init__(arch, inputs, outputs, scale)
        self.heads = arch.num_attention_pool_heads
        self.conv1k = conv(inputs, arch.gpool_num_channels, 1, math.sqrt(2), "identity")
        self.conv1q = conv(inputs, arch.gpool_num_channels, 1, math.sqrt(2), "identity")
        self.conv_mix = conv(2 * arch.gpool_num_channels, outputs, 1, self._mix_scale, arch.activation)

    def forward(self, x: Tensor, board: Board) -> Tensor:
        rows, _, edge, _ = x.shape
        main, branch = self._main_and_branch(x, board)
        keys, queries, values = (
            tensor.reshape(rows, self.heads, -1, edge * edge) for tensor in (self.conv1k(x), self.conv1q(x), branch)
        )
        off_board = 1 - board.mask.reshape(rows, 1, -1, 1)
        attention_nhst = (at_least_float32(keys.mT @ queries) - 6000 * off_board).softmax(dim=2)
        mean = values @ attention_nhst.to(values.dtype)
        levelled = mean * (0.1 * attention_nhst.square().sum(dim=2, keepdim=True).rsqrt())
        read = torch.cat([part.reshape(rows, -1, edge, edge) for part in (mean, levelled)], dim=1)
        return main + self.conv_mix(read.to(x.dtype) * board.mask)


class Unit(nn.Module):
    """A norm, an activation and a convolution, in that order."""

    def __init__(
        self,
        arch: Architecture,
        inputs: int,
        outputs: int,
        kernel: int,
        scale: float,
        *,
        fixed_scale: float | None = None,
        pools: bool = False,
        closes_block: bool = False,
    ) -> None:
        super().__init__()
        if arch.norm_kind != "fixup":
            scale = 1.0
        elif closes_block:
            scale = 0.0
        self.norm = make_norm(arch, inputs, fixed_scale, closes_block=closes_block)
        self.act = activation(arch.activation)
        self.convpool: nn.Module | None = None
        self.conv1x1: nn.Conv2d | None = None
        if pools:
            pooled_conv = AttentionPoolConv if arch.use_attention_pool else GlobalPoolConv
            self.convpool = pooled_conv(arch, inputs, outputs, scale)
        elif kernel == 3 and arch.use_repvgg_linear:
            self.conv1x1 = conv(inputs, outputs, 1, 0.6 * scale, arch.activation)
            self.conv = conv(inputs, outputs, 3, 0.8 * scale, arch.activation)
        elif kernel == 3 and arch.use_repvgg_init:
            self.conv = conv(inputs, outputs, 3, 0.8 * scale, arch.activation)
            centre = self.conv.weight.detach()[:, :, 1, 1]
            centre += initial_values(centre, 0.6 * scale, arch.activation, inputs)
        else:
            self.conv = conv(inputs, outputs, kernel, scale, arch.activation)

    def kernel(self) -> Tensor:
        """Return the convolution's weight, with any parallel 1x1 convolution folded into its centre."""
        if self.conv1x1 is None:
            return self.conv.weight
        return self.conv.weight + F.pad(self.conv1x1.weight, (1, 1, 1, 1))

    def forward(self, x: Tensor, board: Board) -> Tensor:
        x = self.norm(x, board, self.act)
        if self.convpool is not None:
            return self.convpool(x, board)
        return F.conv2d(x, self.kernel(), padding=self.conv.padding)


class RegularBlock(nn.Module):
    """A residual block of two 3x3 units."""

    def __init__(self, arch: Architecture, width: int, pools: bool, scale: float, fixed_scale: float) -> None:
        super().__init__()
        mid = arch.mid_num_channels - (arch.gpool_num_channels if pools else 0)
        self.normactconv1 = Unit(arch, width, mid, 3, scale, fixed_scale=fixed_scale, pools=pools)
        self.normactconv2 = Unit(arch, mid, width, 3, scale, closes_block=True)

    def forward(self, x: Tensor, board: Board) -> Tensor:
        return x + self.normactconv2(self.normactconv1(x, board), board)


class BottleneckBlock(nn.Module):
    """A residual block of ``depth`` 3x3 units between a narrowing and a widening 1x1 unit."""

    def __init__(
        self, arch: Architecture, width: int, pools: bool, scale: float, fixed_scale: float, depth: int
    ) -> None:
        super().__init__()
        scale **= 1 / (depth + 1)
        widths = [arch.mid_num_channels] * (depth + 1)
        widths[1] -= arch.gpool_num_channels if pools else 0
        self.normactconvp = Unit(arch, width, widths[0], 1, scale, fixed_scale=fixed_scale)
        self.normactconvstack = nn.ModuleList(
            Unit(arch, widths[index], widths[index + 1], 3, scale, pools=pools and index == 0) for index in range(depth)
        )
        self.normactconvq = Unit(arch, widths[-1], width, 1, scale, closes_block=True)

    def forward(self, x: Tensor, board: Board) -> Tensor:
        inner = self.normactconvp(x, board)
        for unit in self.normactconvstack:
            inner = unit(inner, board)
        return x + self.normactconvq(inner, board)


class NestedBlock(nn.Module):
    """A residual block that holds further blocks between a narrowing and a widening 1x1 unit."""

    def __init__(
        self, arch: Architecture, width: int, pools: bool, scale: float, fixed_scale: float, kinds: list[str]
    ) -> None:
        super().__init__()
        depth = kinds.count(kinds[0])
        scale **= 1 / (depth + 1)
        inner_width = arch.mid_num_channels
        if kinds[0] == "bottlenest2":
            inner_width = arch.outermid_num_channels or inner_width
        inner_kinds = [kinds[0] + POOLING_SUFFIX if pools else kinds[0], *kinds[1:]]
        self.normactconvp = Unit(arch, width, inner_width, 1, scale, fixed_scale=fixed_scale)
        self.blockstack = make_blocks(arch, inner_kinds, inner_width, scale)
        self.normactconvq = Unit(arch, inner_width, width, 1, scale, fixed_scale=levelling(depth), closes_block=True)

    def forward(self, x: Tensor, board: Board) -> Tensor:
        inner = self.normactconvp(x, board)
        for block in self.blockstack:
            inner = block(inner, board)
        return x + self.normactconvq(inner, board)


def levelling(blocks_before: int) -> float:
    """Return the factor that brings the residual stream back to unit variance, when each block has added 1."""
    return 1 / math.sqrt(blocks_before + 1)


def make_blocks(arch: Architecture, kinds: list[str], width: int, scale: float) -> nn.ModuleList:
    """Return residual blocks for a stream of ``width`` channels. ``scale`` is each one's fixup initialisation."""
    blocks = nn.ModuleList()
    for index, name in enumerate(kinds):
        kind = name.removesuffix(POOLING_SUFFIX)
        common = (arch, width, kind != name, scale, levelling(index))
        if kind == "regular":
            blocks.append(RegularBlock(*common))
        elif kind == ATTENTION:
            blocks.append(Attention(arch, width))
        elif kind in (GATED_FFN, PLAIN_FFN):
            blocks.append(FeedForward(arch, width, gated=kind == GATED_FFN))
        elif kind in NESTED_TRANSFORMERS:
            blocks.append(NestedBlock(*common, kinds=NESTED_TRANSFORMERS[kind]))
        elif kind == "bottlenest2bottlenest2":
            blocks.append(NestedBlock(*common, kinds=["bottlenest2"] * 2))
        elif kind.startswith("bottlenest"):
            blocks.append(NestedBlock(*common, kinds=["regular"] * int(kind[-1])))
        else:
            blocks.append(BottleneckBlock(*common, depth=int(kind.removeprefix("bottle") or 1)))
    return blocks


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
