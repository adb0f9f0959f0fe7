"""Continuing an optimiser and a StepLR schedule from a file, with the settings kept those of the config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_tasks.core import checks
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.runtime.singleton import SingletonCallback
from lightning_tasks.storage.checkpoint_format import plain_arguments


def saved_schedule(state: Any, path: Path) -> dict[str, float]:
    """Return the schedule that a StepLR's state dict describes."""
    names = {"gamma": "gamma", "every": "step_size", "done": "last_epoch"}
    try:
        return checks.step_schedule(
            "schedule", {"lr": state["base_lrs"][0]} | {ours: state[key] for ours, key in names.items()}
        )
    except (KeyError, IndexError, TypeError, SettingError) as error:
        raise InputError(f"{path}: holds no schedule of the original's. Leave out model.init_schedule.") from error


def scheduled_lr(schedule: Mapping[str, float], since: int) -> float:
    return schedule["lr"] * schedule["gamma"] ** ((schedule.get("done", 0) + since) // schedule["every"])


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
            [
                plain_arguments(configured | {key: group[key] for key in group.keys() & {"initial_lr"}})
                for configured, group in zip(group_settings(optimizer), optimizer.param_groups, strict=True)
            ]
            for optimizer in trainer.optimizers
        ]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer, *settings in zip(trainer.optimizers, self._before, self._configured, strict=False):
            schedulers = [
                config.scheduler for config in trainer.lr_scheduler_configs if config.scheduler.optimizer is optimizer
            ]
            for index, (group, before, now) in enumerate(zip(optimizer.param_groups, *settings, strict=False)):
                changed = {key: value for key, value in now.items() if before.get(key, value) != value}
                if schedulers:
                    # A warm-up may have set the rate to 0 already, so the one that it started from comes first.
                    ratios = [
                        changed.pop(key) / before[key] for key in ("initial_lr", "lr") if key in changed and before[key]
                    ]
                    _rescale_schedule(group, index, schedulers, next(iter(ratios), 1.0))
                group.update(changed)

    def state_dict(self) -> dict[str, Any]:
        return {"configured": self._configured}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._before = state_dict["configured"]


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return each group's settings, which loading a checkpoint overwrites though the user may have changed them."""
    return [
        {key: value for key, value in group.items() if key in ("lr", "weight_decay", "momentum", "betas", "eps")}
        for group in optimizer.param_groups
    ]


def _rescale_schedule(group: dict[str, Any], index: int, schedulers: list[Any], ratio: float) -> None:
    """Keep the place and the shape of a restored schedule, at ``ratio`` times its rates."""
    for key in group.keys() & {"lr", "initial_lr", "max_lr", "min_lr"}:
        group[key] *= ratio
    waiting = list(schedulers)
    while waiting:
        state = vars(waiting.pop())
        waiting += state.get("_schedulers", [])  # of SequentialLR and ChainedScheduler
        for name in state.keys() & {"base_lrs", "max_lrs", "_last_lr"}:
            state[name] = [rate * ratio if place == index else rate for place, rate in enumerate(state[name])]
