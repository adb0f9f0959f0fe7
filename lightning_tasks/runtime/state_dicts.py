"""Weights from other trainers' files, loaded strictly."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_tasks.runtime.errors import InputError

_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")


def without_wrappers(state: Mapping[str, Any]) -> dict[str, Any]:
    """Without the prefixes of DDP and torch.compile."""
    return {_WRAPPER_PREFIXES.sub("", str(key)): value for key, value in state.items()}


def with_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The entries below a prefix, without it."""
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def load_strictly(module: nn.Module, weights: Mapping[str, Any], path: Path, what: str, remedy: str) -> None:
    """Copy finite weights into a module that they fit exactly, or say which of them does not.

    Args:
        module: The receiver.
        weights: Its state dict. Batch norm's step counters, which some libraries do not keep, may be missing.
        path: Where they came from.
        what: The module's name in a message.
        remedy: What to do if they do not fit.
    """
    expected = module.state_dict()
    weights = {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")} | dict(weights)
    misfits = [f"{key} is missing" for key in expected if not isinstance(weights.get(key), Tensor)]
    misfits += [f"{key} is not one of its weights" for key in weights if key not in expected]
    misfits += [
        f"{key} is {tuple(value.shape)}, not {tuple(expected[key].shape)}"
        for key, value in weights.items()
        if key in expected and isinstance(value, Tensor) and value.shape != expected[key].shape
    ]
    if misfits:
        more = f", and {len(misfits) - 1:,} more" if len(misfits) > 1 else ""
        raise InputError(f"{path}: does not fit {what} ({misfits[0]}{more}). {remedy}")
    for key, value in weights.items():
        if not value.isfinite().all():
            raise InputError(f"{path}: {key} is not finite, so that run diverged. Use an earlier checkpoint.")
    module.load_state_dict(weights)
