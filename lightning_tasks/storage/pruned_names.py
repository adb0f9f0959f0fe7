"""torch prunes a weight ``NAME`` by replacing it with ``NAME_orig`` and ``NAME_mask``, until that is made permanent."""

from collections.abc import Container, Mapping
from typing import Any

ORIGINAL, MASK = "_orig", "_mask"


def pruned_names(state: Mapping[str, Any]) -> list[str]:
    """Return the weights that a state dict holds as a pair of ``NAME_orig`` and ``NAME_mask``."""
    names = [key.removesuffix(ORIGINAL) for key in state if key.endswith(ORIGINAL)]
    return [name for name in names if name + MASK in state]


def named_like(tensors: Mapping[str, Any], target: Container[str]) -> dict[str, Any]:
    """Rename weights to fit a state dict in which other weights are pruned."""
    merged = [name for name in pruned_names(tensors) if name in target]
    result = {name: tensors[name + ORIGINAL] * tensors[name + MASK] for name in merged}
    parts = {name + suffix for name in merged for suffix in (ORIGINAL, MASK)}
    return {
        name + ORIGINAL if name not in target and name + MASK in target else name: tensor
        for name, tensor in tensors.items()
        if name not in parts
    } | result
