"""What a task and its data check and say before any work starts."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_tasks.callbacks.stages import Stages
from lightning_tasks.core.console import display_path
from lightning_tasks.runtime.hooks import data_hooks, task_hooks
from lightning_tasks.settings.settings import Settings


def describe_task(task: Any, settings: Settings) -> str:
    """The task's own ``describe()``, and the file whose weights it has just been given, if any."""
    text = task_hooks(task).describe()
    if weights := task_hooks(task).initial_weights:
        values = settings.sections["model"].values
        source = f"{weights} weights from {display_path(values['init_from'])}" if values.get("init_from") else None
        text += f"; architecture and {source}" if source else f"; {weights} weights"
    return text


def check_data(settings: Settings, task: Any, data: Any, stage: str, trainer: Trainer) -> list[str]:
    """Run the checks that the task and the DataModule have in every stage, and return what to print."""
    descriptions, world_size = [], trainer.num_devices * trainer.num_nodes

    def check() -> None:
        if stage == "fit":
            task_hooks(task).check_ranks(world_size)
        task_hooks(task).check_data(data, stage)
        if description := data_hooks(data).check_input(stage, world_size):
            descriptions.append(f"Data:   {description}")

    with settings.explaining(), settings.explaining("data"):
        if stages := Stages.find(trainer):
            stages.rehearse(task, data, check)
        else:
            check()
    return descriptions[:1]
