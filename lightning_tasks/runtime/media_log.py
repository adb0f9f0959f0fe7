"""Pictures and histograms during training, for whichever loggers can take them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from PIL import Image
from torch import Tensor

from lightning_tasks.runtime.files import writing
from lightning_tasks.runtime.metrics_log import RunLogger
from lightning_tasks.runtime.run_folder import RunFolder


def log_picture(trainer: Trainer, name: str, draw: Callable[[Path], object]) -> None:
    """In a run, have ``draw`` write ``figures/NAME.png``, and show that in TensorBoard. Only rank 0 draws."""
    run_logger = next((logger for logger in trainer.loggers if isinstance(logger, RunLogger)), None)
    if run_logger is None or not trainer.is_global_zero:
        return
    path = RunFolder(Path(run_logger.save_dir)).figures / f"{name}.png"
    with writing(path):
        draw(path)
    for writer in _writers(trainer):
        with Image.open(path) as picture:
            writer.add_image(name, np.asarray(picture.convert("RGB")), trainer.global_step, dataformats="HWC")


def log_histograms(trainer: Trainer, tensors: Mapping[str, Tensor]) -> None:
    """A histogram of each tensor's finite values."""
    for writer in _writers(trainer):
        for name, tensor in tensors.items():
            values = tensor.detach().float().cpu()
            if (values := values[values.isfinite()]).numel():
                writer.add_histogram(name, values, trainer.global_step)


def _writers(trainer: Trainer) -> list[Any]:
    experiments = [getattr(logger, "experiment", None) for logger in trainer.loggers if trainer.is_global_zero]
    return [experiment for experiment in experiments if hasattr(experiment, "add_histogram")]
