"""An optimiser's state from a file, with its settings kept those of the config."""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_tasks.runtime.errors import InputError


def take_over_state(optimizer: Optimizer, saved: Any, path: Path) -> None:
    """Load the momenta of another run's optimiser, which must be of this kind and have the weights in this order."""
    if not isinstance(saved, dict) or not saved.get("param_groups"):
        raise InputError(f"{path}: holds no optimiser state. Leave out model.init_optimizer.")
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    states = [saved.get("state", {}).get(index, {}) for group in saved["param_groups"] for index in group["params"]]
    is_same_kind = all(
        (key in saved["param_groups"][0]) == (key in optimizer.defaults) for key in ("betas", "momentum")
    )
    fits = len(states) == len(weights) and all(
        value.shape == weight.shape
        for weight, state in zip(weights, states, strict=True)
        for value in state.values()
        if isinstance(value, Tensor) and value.numel() > 1
    )
    if not (is_same_kind and fits):
        raise InputError(
            f"{path}: its optimiser state is of another kind, or for other weights or groups of them. "
            "Give its run's settings, or leave out model.init_optimizer."
        )
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {n: state for n, state in enumerate(states) if state}})


class ConfiguredGroups:
    """Loading a checkpoint overwrites each group's rate, decay and momentum, though the user may have changed them."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._settings: list[dict[str, Any]] = [
            {key: value for key, value in group.items() if key in ("lr", "weight_decay", "momentum", "betas", "eps")}
            for group in optimizer.param_groups
        ]

    def reassert(self) -> None:
        """In ``on_train_start``."""
        for group, settings in zip(self._optimizer.param_groups, self._settings, strict=False):
            group.update(settings)
