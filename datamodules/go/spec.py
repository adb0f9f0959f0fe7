"""What ``GoDataModule`` tells a task about its rows."""

from lightning_tasks.core.config import DataSpec


class GoSpec(DataSpec):
    """A description of the rows. No weight depends on the board size, so a network needs nothing else from them."""

    is_sample: bool
    """Whether the rows are the built-in ones."""
    files_without: dict[str, str]
    """For each required array that some file lacks, the path of one such file."""
