"""Fused attention for sequences whose length keeps changing."""

from contextlib import nullcontext
from typing import Any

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
