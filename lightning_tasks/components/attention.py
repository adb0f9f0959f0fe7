"""Fused attention for sequences whose length keeps changing."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    """Call torch's attention, but never through cuDNN, whose plan for each new shape costs far more."""
    with sdpa_kernel(_WITHOUT_CUDNN) if query.is_cuda else nullcontext():
        return functional.scaled_dot_product_attention(query, key, value, mask, **options)


def flash_mask(query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
    """Return the causal mask of the newest tokens' queries, if FlashAttention can apply it without its being made."""
    if not query.is_cuda or not can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True)):
        return None
    from torch.nn.attention.bias import causal_lower_right  # it imports the compiler

    return causal_lower_right(query.shape[2], key.shape[2])


def can_attend_ragged(query: Tensor) -> bool:
    """Return whether ``ragged_attention`` takes (batch, heads, tokens, size) queries of this kind."""
    if not query.is_cuda or query.shape[3] % 8:
        return False
    return can_use_flash_attention(SDPAParams(query, query, query, None, 0.0, False, False))


def ragged_attention(
    query: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor, longest: int, scale: float
) -> Tensor:
    """Return the causal attention of (sequences, tokens, heads, size) queries, which are their sequences' newest.

    Args:
        query: The queries.
        keys: The (slots, KV heads, size) keys of all sequences, which may have gaps between them.
        values: The values, likewise.
        starts: Each sequence's first slot and then the number of slots, in int32.
        lengths: Each sequence's number of keys, in int32.
        longest: A number of keys that no sequence exceeds.
        scale: The factor on the logits.
    """
    sequences, tokens = query.shape[:2]
    query_starts = torch.arange(0, (sequences + 1) * tokens, tokens, dtype=torch.int32, device=query.device)
    # torch's ``varlen_attn`` wraps this operator, but allows no gaps in the older releases that we support.
    output: Tensor = torch.ops.aten._flash_attention_forward(
        *(query.flatten(0, 1), keys, values, query_starts, starts, tokens, longest),
        dropout_p=0.0,
        is_causal=tokens > 1,  # its mask ends at a sequence's last key
        return_debug_mask=False,
        scale=scale,
        seqused_k=lengths,
    )[0]
    return output.unflatten(0, (sequences, tokens))
