"""What a task asks of ``GoDataModule``, and what that tells the task about its rows."""

from dataclasses import dataclass

from lightning_tasks.core.config import DataSpec
from lightning_tasks.datamodules.go.teaching import Teacher


@dataclass(frozen=True)
class GoRequirements:
    """What a task needs with each row."""

    arrays: frozenset[str] = frozenset()  # the optional ones that it reads
    teacher: Teacher | None = None  # whose outputs it trains on
    reads_targets: bool = True  # or else it is also scored by the teacher's outputs


class GoSpec(DataSpec):
    """A description of the rows. No weight depends on the board size, so a network needs nothing else from them."""

    is_sample: bool
    """Whether the rows are the built-in ones."""
    files_without: dict[str, str]
    """For each required array that some file lacks, the path of one such file."""
