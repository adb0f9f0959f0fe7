"""torch's StepLR as a pure function, so that a task can continue another trainer's schedule."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_tasks.components.state_dicts import SavedNetwork
from lightning_tasks.core import checks
from lightning_tasks.core.errors import InputError, SettingError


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


def chosen_schedule(settings: Mapping[str, Any], saved: SavedNetwork | None) -> dict[str, float] | None:
    """With ``init_schedule`` the file's, and otherwise the ``schedule`` that was given, if any."""
    if saved and settings["init_schedule"]:
        return saved_schedule(saved.scheduler, saved.path)
    return None if settings["schedule"] is None else checks.step_schedule("schedule", settings["schedule"])
