"""The optional methods through which a task and its data explain themselves before any work starts."""

from typing import Any

from lightning.pytorch import LightningDataModule, Trainer

from lightning_tasks.api.settings import Settings
from lightning_tasks.runtime.console import say, shown


def describe_task(task: Any, settings: Settings) -> str:
    """The task's own ``describe()``, and the file whose weights it has just been given, if any."""
    parameters = sum(weight.numel() for weight in task.parameters())
    text = task.describe() if hasattr(task, "describe") else f"{type(task).__name__}, {parameters:,} parameters"
    if weights := getattr(task, "initial_weights", None):
        text += f"; architecture and {weights} weights from {shown(settings.sections['model'].values['init_from'])}"
    return text


def build_data(settings: Settings, task: Any, stage: str, trainer: Trainer) -> LightningDataModule | None:
    """The DataModule, checked by its ``check_input`` and by the task's ``check_data``."""
    data = settings.build("data")
    with settings.explaining("data"):
        if hasattr(data, "check_input"):
            say(f"Data:   {data.check_input(stage, trainer.num_devices * trainer.num_nodes)}")
        if hasattr(task, "check_data"):
            task.check_data(data, stage)
    return data
