"""A causal transformer over pen tokens that cross-attends to the text, with the original's state-dict keys.

The text's padding is attended to like its characters, because the original's weights rely on that. A monotonic
network has a window on the text in place of the cross-attention.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_tasks.components.attention import fused_attention
from lightning_tasks.datamodules.handwriting.tokens import VOCABULARY
from lightning_tasks.handwriting.config import HandwritingConfig
from lightning_tasks.handwriting.pen import TextWindow
from lightning_tasks.handwriting.recognizer import Recognizer

_ROTARY_BASE = 1000.0
_MONOTONIC_EMBEDDING_SCALE = 0.2  # at the start, so that neighbouring bins look alike and the pen's place counts
Pair = tuple[Tensor, Tensor]


@dataclass
class LayerCache:
    """What one block keeps while sampling: the text's keys and values, and room for those of the tokens."""

    text: Pair | None
    keys: Tensor
    values: Tensor
    length: int = 0

    def extended(self, keys: Tensor, values: Tensor) -> Pair:
        start, self.length = self.length, self.length + keys.shape[2]
        self.keys[:, :, start : self.length], self.values[:, :, start : self.length] = keys, values
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


class Caches(list[LayerCache]):
    """Each block's cache, with the embedded text and the tokens so far, from which a window finds the pen's place."""

    text: Tensor
    tokens: Tensor


def _heads(features: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """Split (N, T, parts * width) features into ``parts`` tensors of the shape (N, heads, T, head width)."""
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
        mixed = fused_attention(queries, keys, values, is_causal=is_first_call)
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
        return self.c_proj(fused_attention(queries, *text).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.c_proj(functional.gelu(self.c_fc(hidden), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, width: int, text_width: int | None, heads: int) -> None:
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(width), SelfAttention(width, heads)
        if text_width is not None:
            self.ln_2, self.cross_attn = nn.LayerNorm(width), CrossAttention(width, text_width, heads)
        self.ln_3, self.mlp = nn.LayerNorm(width), FeedForward(width)

    def forward(self, hidden: Tensor, text: Pair | None, rotation: Pair | None, cache: LayerCache | None) -> Tensor:
        hidden = hidden + self.attn(self.ln_1(hidden), rotation, cache)
        if text is not None:
            hidden = hidden + self.cross_attn(self.ln_2(hidden), text)
        return hidden + self.mlp(self.ln_3(hidden))


class Trunk(nn.Module):
    """The parts in the original's order, by which its optimiser's state is numbered."""

    def __init__(self, config: HandwritingConfig, characters: int) -> None:
        super().__init__()
        text_width = config.text_width or config.width
        self.wte = nn.Embedding(VOCABULARY, config.width)
        self.wpe = None if config.rotary else nn.Embedding(config.max_length, config.width)
        self.wce = nn.Embedding(1 + characters, text_width)
        if not config.monotonic:
            self.wcpe = nn.Embedding(config.max_text_length, text_width)
        attended = None if config.monotonic else text_width
        self.h = nn.ModuleList(Block(config.width, attended, config.num_heads) for _ in range(config.num_layers))
        self.ln_f = nn.LayerNorm(config.width)
        if config.monotonic:
            self.window = TextWindow(config.width, text_width)
            self.wte.weight.data *= _MONOTONIC_EMBEDDING_SCALE


class PenTransformer(nn.Module):
    """Maps (N, T) tokens and (N, max_text_length) text ids to the (N, T, 525) logits of the next token."""

    rotations: Tensor

    def __init__(self, config: HandwritingConfig, characters: int) -> None:
        super().__init__()
        self.config, self.transformer = config, Trunk(config, characters)
        self.lm_head = nn.Linear(config.width, VOCABULARY, bias=False)
        self.reader = Recognizer(characters) if config.reader else None
        if config.rotary:
            half = config.width // config.num_heads // 2
            angles = torch.arange(config.max_length)[:, None] * _ROTARY_BASE ** (-torch.arange(half) / half)
            table = torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)])
            self.register_buffer("rotations", table, persistent=False)

    def forward(self, tokens: Tensor, text_ids: Tensor) -> Tensor:
        text = self._embedded(text_ids)
        return self._logits(tokens, 0, text, self._read(text), [None] * self.config.num_layers)

    def start(self, text_ids: Tensor, length: int) -> Caches:
        """Return the caches for sampling up to ``length`` tokens."""
        text, config, device = self._embedded(text_ids), self.config, text_ids.device.type
        size = (len(text), config.num_heads, length, config.width // config.num_heads)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else text.dtype
        room = partial(text.new_empty, size, dtype=dtype)
        caches = Caches(LayerCache(read, room(), room()) for read in self._read(text))
        caches.text, caches.tokens = text, text_ids[:, :0]
        return caches

    def advance(self, tokens: Tensor, caches: Caches) -> Tensor:
        """Return the (N, 525) logits after a prompt, and from then on after each single token."""
        caches.tokens, texts = torch.cat([caches.tokens, tokens], dim=1), [cache.text for cache in caches]
        return self._logits(caches.tokens, caches[0].length, caches.text, texts, list(caches))[:, -1]

    def resize_alphabet(self, characters: int) -> None:
        """Change the number of characters. The earlier ones keep their embeddings."""
        self.transformer.wce = _resized(self.transformer.wce, 1 + characters)
        if self.reader is not None:
            self.reader.characters = _resized(self.reader.characters, 1 + characters)

    def _embedded(self, text_ids: Tensor) -> Tensor:
        text = self.transformer.wce(text_ids)
        return text * (text_ids[:, :, None] > 0) if self.config.monotonic else text + self.transformer.wcpe.weight

    def _read(self, text: Tensor) -> list[Pair | None]:
        blocks: Any = self.transformer.h
        return [None if self.config.monotonic else block.cross_attn.read(text) for block in blocks]

    def _logits(
        self, tokens: Tensor, start: int, text: Tensor, read: list[Pair | None], caches: list[LayerCache | None]
    ) -> Tensor:
        """Return the logits of the tokens from ``start`` on."""
        trunk, places, rotation = self.transformer, slice(start, tokens.shape[1]), None
        hidden = trunk.wte(tokens[:, start:])
        if self.config.monotonic:
            hidden = hidden + trunk.window(tokens, text, start)
        if trunk.wpe is None:
            rotation = self.rotations[0, places], self.rotations[1, places]
        else:
            hidden = hidden + trunk.wpe.weight[places]
        for block, attended, cache in zip(trunk.h, read, caches, strict=True):
            hidden = block(hidden, attended, rotation, cache)
        return self.lm_head(trunk.ln_f(hidden))


def _resized(embedding: nn.Embedding, count: int) -> nn.Embedding:
    if len(old := embedding.weight) == count:
        return embedding
    rows = torch.cat([old.detach(), torch.randn(count, old.shape[1]).to(old)])[:count]
    return nn.Embedding.from_pretrained(rows.clone(), freeze=False)
