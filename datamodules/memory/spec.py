"""What ``MemoryDataModule`` tells a task about its prompts."""

from pydantic import SkipValidation

from lightning_tasks.core.config import DataSpec
from lightning_tasks.datamodules.memory.prompts import Prompt


class MemorySpec(DataSpec):
    """The prompts by which a task can tell whether its language model can take the data."""

    examples: SkipValidation[tuple[Prompt, ...]]
    """The first prompt of each task."""
    longest: SkipValidation[tuple[Prompt, ...]]
    """The longest prompt of each file that is read."""
