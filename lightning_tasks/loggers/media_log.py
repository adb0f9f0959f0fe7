"""Figures and histograms during training, for whichever loggers can take them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer
from PIL import Image
from torch import Tensor

from lightning_tasks.core.files import reporting_write_errors
from lightning_tasks.loggers.metrics_log import RunLogger
from lightning_tasks.runtime.singleton import callbacks_of
from lightning_tasks.storage.run_folder import RunFolder


class FigureReceiver(Callback):
    """A callback that is offered each figure of a run."""

    def log_figure(self, path: Path) -> None:
        raise NotImplementedError


def log_figure(trainer: Trainer, name: str, draw: Callable[[Path], object]) -> None:
    """In a run, have ``draw`` write ``figures/NAME.png``, and show that in the run's TensorBoard. Only rank 0 draws.

    A figure shows the user's data, so no other logger gets it unasked.
    """
    run_logger = next((logger for logger in trainer.loggers if isinstance(logger, RunLogger)), None)
    if run_logger is None or not trainer.is_global_zero:
        return
    path = RunFolder(Path(run_logger.save_dir)).figures / f"{name}.png"
    with reporting_write_errors(path):
        draw(path)
    with Image.open(path) as image:
        run_logger.experiment.add_image(name, np.asarray(image.convert("RGB")), trainer.global_step, dataformats="HWC")
    for receiver in callbacks_of(trainer, FigureReceiver):
        receiver.log_figure(path)


def log_histograms(trainer: Trainer, tensors: Mapping[str, Tensor]) -> None:
    """Log a histogram of each tensor's finite values."""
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
