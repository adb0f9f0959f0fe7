"""The settings of ``SafeCheckpoint``. No torch is imported."""

from typing import Literal

from lightning_tasks.core.config import Config, setting

DEFAULT_MONITOR = "val/loss"


class SafeCheckpointConfig(Config):
    every_minutes: float | None = setting(5.0, above=0)
    """Save last.ckpt this often."""
    every_n_steps: int | None = setting(None, at_least=1)
    """Also save last.ckpt at every Nth optimiser step."""
    monitor: str | None = DEFAULT_MONITOR
    """The logged metric that chooses best.ckpt. The default also finds val_loss, or else the metric that a
    ModelCheckpoint monitors."""
    mode: Literal["min", "max"] = "min"
    """Whether the metric's best value is its lowest or its highest."""
    keep_earlier: int = setting(3, at_least=0)
    """How many of the files that last.ckpt has replaced are kept."""
    longterm_every_hours: float | None = setting(12.0, above=0)
    """The hours of training between two checkpoints that are never deleted."""
    longterm_every_n_steps: int | None = setting(None, at_least=1)
    """The optimiser steps between two checkpoints that are never deleted."""
    later_on_tie: bool = False
    """Of two equal scores, take the later as the best. This suits an accuracy on few items."""
