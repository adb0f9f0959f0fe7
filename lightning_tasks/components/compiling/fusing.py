"""Telling a layer that it is being fused into generated kernels, in which another formula may be faster."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_is_generating = False


def is_fused(tensor: Tensor) -> bool:
    """Whether this operation on the tensor is being traced for a generated GPU kernel."""
    return torch.compiler.is_compiling() and _is_generating and tensor.is_cuda


@contextmanager
def generating_kernels() -> Iterator[None]:
    """Say that what is traced within this block goes to the kernel generator, and is not just replayed or exported."""
    global _is_generating
    _is_generating = True
    try:
        yield
    finally:
        _is_generating = False
