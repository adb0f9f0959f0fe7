"""torch's StepLR as a pure function, so that a task can go on from where another trainer's had got to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_tasks.components.state_dicts import SavedNetwork
from lightning_tasks.core import checks
from lightning_tasks.core.errors import InputError, SettingError


def checked_schedule(schedule: Any) -> dict[str, float]:
    """``lr`` is multiplied by ``gamma`` after ``every`` so many epochs or steps, of which ``done`` have passed."""
    given = checks.mapping("schedule", schedule, ("lr", "gamma", "every", "done"))
    return {
        "lr": checks.number("schedule.lr", given.get("lr"), above=0),
        "gamma": checks.number("schedule.gamma", given.get("gamma"), above=0, at_most=1),
        "every": checks.count("schedule.every", given.get("every")),
        "done": checks.count("schedule.done", given.get("done", 0), at_least=0),
    }


def saved_schedule(state: Any, path: Path) -> dict[str, float]:
    """From a StepLR's state dict."""
    names = {"gamma": "gamma", "every": "step_size", "done": "last_epoch"}
    try:
        return checked_schedule({"lr": state["base_lrs"][0]} | {ours: state[key] for ours, key in names.items()})
    except (KeyError, IndexError, TypeError, SettingError) as error:
        raise InputError(f"{path}: holds no schedule of the original's. Leave out model.init_schedule.") from error


def scheduled_lr(schedule: Mapping[str, float], since: int) -> float:
    return schedule["lr"] * schedule["gamma"] ** ((schedule["done"] + since) // schedule["every"])


def chosen_schedule(settings: Mapping[str, Any], saved: SavedNetwork | None) -> dict[str, float] | None:
    """With ``init_schedule`` the file's, and otherwise the ``schedule`` that was given, if any."""
    if saved and settings["init_schedule"]:
        return saved_schedule(saved.scheduler, saved.path)
    return None if settings["schedule"] is None else checked_schedule(settings["schedule"])
