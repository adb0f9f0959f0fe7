"""A causal transformer over pen tokens that cross-attends to the text, with the original's state-dict keys.

The text's padding is attended to like its characters, because the original's weights rely on that.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.handwriting.tokens import VOCABULARY

_ROTARY_BASE = 1000.0
Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Architecture:
    """The task's arguments of these names."""

    num_layers: int
    width: int
    text_width: int | None
    num_heads: int
    max_length: int
    max_text_length: int
    rotary: bool

    def __post_init__(self) -> None:
        checks.count("num_layers", self.num_layers, at_most=200)
        checks.count("max_length", self.max_length, at_least=8, at_most=100_000)
        checks.count("max_text_length", self.max_text_length, at_most=10_000)
        checks.count("text_width", self.text_width or 1, at_most=16_384)
        multiple = checks.count("num_heads", self.num_heads) * (2 if checks.flag("rotary", self.rotary) else 1)
        if checks.count("width", self.width, at_most=16_384) % multiple:
            raise SettingError(
                "num_heads", f"{self.num_heads} heads need a width that {multiple} divides, and it is {self.width}."
            )


@dataclass
class LayerCache:
    """What one block keeps while sampling: the text's keys and values, and room for those of the tokens."""

    text: Pair
    keys: Tensor
    values: Tensor
    length: int = 0

    def extended(self, keys: Tensor, values: Tensor) -> Pair:
        start, self.length = self.length, self.length + keys.shape[2]
        self.keys[:, :, start : self.length], self.values[:, :, start : self.length] = keys, values
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


def _heads(features: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """(N, T, parts * width) to so many of (N, heads, T, head width)."""
    return features.unflatten(2, (parts, heads, -1)).permute(2, 0, 3, 1, 4).unbind()


def _rotated(features: Tensor, rotation: Pair) -> Tensor:
    cos, signed_sin = (part.to(features.dtype) for part in rotation)
    return torch.addcmul(features * cos, features.roll(features.shape[-1] // 2, -1), signed_sin)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.c_attn, self.c_proj = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, hidden: Tensor, rotation: Pair | None, cache: LayerCache | None) -> Tensor:
        queries, keys, values = _heads(self.c_attn(hidden), 3, self.heads)
        if rotation is not None:
            queries, keys = _rotated(queries, rotation), _rotated(keys, rotation)
        is_first_call = cache is None or not cache.length  # a later one brings a single token, which sees them all
        if cache is not None:
            keys, values = cache.extended(keys, values)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=is_first_call)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class CrossAttention(nn.Module):
    def __init__(self, width: int, text_width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.c_attn_q = heads, nn.Linear(width, width)
        self.c_attn_kv, self.c_proj = nn.Linear(text_width, 2 * width), nn.Linear(width, width)

    def read(self, text: Tensor) -> Pair:
        keys, values = _heads(self.c_attn_kv(text), 2, self.heads)
        return keys, values

    def forward(self, hidden: Tensor, text: Pair) -> Tensor:
        queries = self.c_attn_q(hidden).unflatten(2, (self.heads, -1)).transpose(1, 2)
        return self.c_proj(functional.scaled_dot_product_attention(queries, *text).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.c_proj(functional.gelu(self.c_fc(hidden), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, width: int, text_width: int, heads: int) -> None:
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(width), SelfAttention(width, heads)
        self.ln_2, self.cross_attn = nn.LayerNorm(width), CrossAttention(width, text_width, heads)
        self.ln_3, self.mlp = nn.LayerNorm(width), FeedForward(width)

    def forward(self, hidden: Tensor, text: Pair, rotation: Pair | None, cache: LayerCache | None) -> Tensor:
        hidden = hidden + self.attn(self.ln_1(hidden), rotation, cache)
        hidden = hidden + self.cross_attn(self.ln_2(hidden), text)
        return hidden + self.mlp(self.ln_3(hidden))


class Trunk(nn.Module):
    """The parts in the original's order, by which its optimiser's state is numbered."""

    def __init__(self, shape: Architecture, characters: int) -> None:
        super().__init__()
        text_width = shape.text_width or shape.width
        self.wte = nn.Embedding(VOCABULARY, shape.width)
        self.wpe = None if shape.rotary else nn.Embedding(shape.max_length, shape.width)
        self.wce, self.wcpe = nn.Embedding(1 + characters, text_width), nn.Embedding(shape.max_text_length, text_width)
        self.h = nn.ModuleList(Block(shape.width, text_width, shape.num_heads) for _ in range(shape.num_layers))
        self.ln_f = nn.LayerNorm(shape.width)


class PenTransformer(nn.Module):
    """(N, T) tokens and (N, max_text_length) text ids, to the (N, T, 525) logits of the next token."""

    rotations: Tensor

    def __init__(self, shape: Architecture, characters: int) -> None:
        super().__init__()
        self.shape, self.transformer = shape, Trunk(shape, characters)
        self.lm_head = nn.Linear(shape.width, VOCABULARY, bias=False)
        if shape.rotary:
            half = shape.width // shape.num_heads // 2
            angles = torch.arange(shape.max_length)[:, None] * _ROTARY_BASE ** (-torch.arange(half) / half)
            table = torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)])
            self.register_buffer("rotations", table, persistent=False)

    def forward(self, tokens: Tensor, text_ids: Tensor) -> Tensor:
        return self._logits(tokens, 0, self._read(text_ids), [None] * self.shape.num_layers)

    def start(self, text_ids: Tensor, length: int) -> list[LayerCache]:
        """Caches for sampling up to so many tokens."""
        rooms = [(text, (*text[0].shape[:2], length, text[0].shape[3])) for text in self._read(text_ids)]
        return [LayerCache(text, text[0].new_empty(size), text[0].new_empty(size)) for text, size in rooms]

    def advance(self, tokens: Tensor, caches: list[LayerCache]) -> Tensor:
        """The (N, 525) logits after a prompt, and from then on after each single token."""
        return self._logits(tokens, caches[0].length, [cache.text for cache in caches], list(caches))[:, -1]

    def resize_alphabet(self, characters: int) -> None:
        """Earlier characters keep their embeddings."""
        old = self.transformer.wce.weight
        if len(old) != 1 + characters:
            rows = torch.cat([old.detach(), torch.randn(1 + characters, old.shape[1]).to(old)])[: 1 + characters]
            self.transformer.wce = nn.Embedding.from_pretrained(rows.clone(), freeze=False)

    def _read(self, text_ids: Tensor) -> list[Pair]:
        text = self.transformer.wce(text_ids) + self.transformer.wcpe.weight
        return [block.get_submodule("cross_attn").read(text) for block in self.transformer.h]  # type: ignore[operator]

    def _logits(self, tokens: Tensor, start: int, texts: list[Pair], caches: list[LayerCache | None]) -> Tensor:
        trunk, places, rotation = self.transformer, slice(start, start + tokens.shape[1]), None
        hidden = trunk.wte(tokens)
        if trunk.wpe is None:
            rotation = self.rotations[0, places], self.rotations[1, places]
        else:
            hidden = hidden + trunk.wpe.weight[places]
        for block, text, cache in zip(trunk.h, texts, caches, strict=True):
            hidden = block(hidden, text, rotation, cache)
        return self.lm_head(trunk.ln_f(hidden))
