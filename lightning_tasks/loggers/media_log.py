"""Figures and histograms during training, for whichever loggers can take them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from PIL import Image
from torch import Tensor

from lightning_tasks.core.files import reporting_write_errors
from lightning_tasks.loggers.metrics_log import RunLogger
from lightning_tasks.storage.run_folder import RunFolder


def log_figure(trainer: Trainer, name: str, draw: Callable[[Path], object]) -> None:
    """In a run, have ``draw`` write ``figures/NAME.png``, and show that in TensorBoard and W&B. Only rank 0 draws."""
    run_logger = next((logger for logger in trainer.loggers if isinstance(logger, RunLogger)), None)
    if run_logger is None or not trainer.is_global_zero:
        return
    path = RunFolder(Path(run_logger.save_dir)).figures / f"{name}.png"
    with reporting_write_errors(path):
        draw(path)
    for writer in _writers(trainer):
        with Image.open(path) as image:
            writer.add_image(name, np.asarray(image.convert("RGB")), trainer.global_step, dataformats="HWC")
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_image(name, [str(path)], trainer.global_step)


def log_histograms(trainer: Trainer, tensors: Mapping[str, Tensor]) -> None:
    """A histogram of each tensor's finite values."""
    for writer in _writers(trainer):
        for name, tensor in tensors.items():
            if (values := finite_values(tensor)).numel():
                writer.add_histogram(name, values, trainer.global_step)


def finite_values(tensor: Tensor) -> Tensor:
    values = tensor.detach().float().cpu()
    return values[values.isfinite()]


def _writers(trainer: Trainer) -> list[Any]:
    experiments = [getattr(logger, "experiment", None) for logger in trainer.loggers if trainer.is_global_zero]
    return [experiment for experiment in experiments if "add_histogram" in dir(experiment)]  # a dummy has any
