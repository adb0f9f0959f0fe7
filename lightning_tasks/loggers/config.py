"""The settings of the section ``logger``. No torch is imported."""

from lightning_tasks.core.config import Config, setting


class WandbLogConfig(Config):
    project: str = "lightning-tasks"
    """The project in Weights & Biases."""
    entity: str | None = None
    """The team that owns the run. The default is the login's."""
    name: str | None = None
    """The run's name in Weights & Biases. The default is the run folder's name."""
    group: str | None = None
    """A group to gather runs in."""
    tags: list[str] | None = None
    """Tags to find the run by."""
    offline: bool = False
    """Send nothing, and keep the log on this machine for ``wandb sync``. This needs no account."""
    histograms_every_n_steps: int | None = setting(1000, at_least=1)
    """Log histograms of the trained weights and their gradients at every Nth step, or with null never."""
    artifact: bool = False
    """Upload the best checkpoint when the run ends or stops."""
    figures: bool = False
    """Upload the workload's figures. They show your data, such as training images or your handwriting."""
