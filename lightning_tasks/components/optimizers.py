"""An optimiser's state from a file, with its settings kept those of the config."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.runtime.singleton import SingletonCallback
from lightning_tasks.storage.checkpoint_format import plain_arguments


def take_over_state(optimizer: Optimizer, saved: Any, path: Path) -> None:
    """Load the state of another run's optimiser, which must be of this kind and have the weights in this order."""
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


class ChangedOptimizerSettings(SingletonCallback):
    """Puts back the settings that the user has changed, and no others, as a module may move its lr by itself."""

    position = 4  # before a LearningRateFinder, whose result is no setting

    def __init__(self) -> None:
        self._before: list[list[dict[str, Any]]] = []
        self._configured: list[list[dict[str, Any]]] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._configured = [
            [plain_arguments(own) for own in group_settings(optimizer)] for optimizer in trainer.optimizers
        ]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scheduled = [config.scheduler.optimizer for config in trainer.lr_scheduler_configs]
        for optimizer, *settings in zip(trainer.optimizers, self._before, self._configured, strict=False):
            for group, before, now in zip(optimizer.param_groups, *settings, strict=False):
                changed = {key: value for key, value in now.items() if before.get(key) != value}
                if optimizer in scheduled and changed.pop("lr", None) is not None:
                    warn("the module's scheduler goes on with its saved rate. For the new one, start with --fresh.")
                group.update(changed)

    def state_dict(self) -> dict[str, Any]:
        return {"configured": self._configured}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._before = state_dict["configured"]


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Loading a checkpoint overwrites these, though the user may have changed them."""
    return [
        {key: value for key, value in group.items() if key in ("lr", "weight_decay", "momentum", "betas", "eps")}
        for group in optimizer.param_groups
    ]
