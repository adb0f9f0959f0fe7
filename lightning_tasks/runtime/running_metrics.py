"""What an epoch has added up so far, in torchmetrics and in ``self.log(on_epoch=True)``. Lightning saves neither."""

from collections.abc import Iterator
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import SpikeDetection
from torchmetrics import Metric

from lightning_tasks.runtime import internals
from lightning_tasks.runtime.singleton import callbacks_of
from lightning_tasks.storage.checkpoint_format import plain_arguments

_COUNTERS = ("_update_count", "_num_vals_seen")


def metric_states(trainer: Trainer) -> dict[str, dict[str, Any] | None]:
    """Return each metric's state by its path, or None for one that Lightning is about to reset."""
    finished = {id(part) for metric in internals.metrics_about_to_be_reset(trainer) for part in metric.modules()}
    return {
        path: None if id(metric) in finished else _state_of(metric)
        for path, metric in _metrics(trainer)
        if metric.update_called
    }


def restore_metric_states(trainer: Trainer, states: dict[str, dict[str, Any] | None]) -> None:
    for path, metric in _metrics(trainer):
        if path not in states:
            continue
        metric.reset()  # a persistent one has been given rank 0's state
        metric.to(trainer.strategy.root_device)
        for name, value in (states[path] or {}).items():
            setattr(metric, name, move_data_to_device(value, metric.device))


def _state_of(metric: Metric) -> dict[str, Any]:
    counters = {name: value for name, value in vars(metric).items() if name in _COUNTERS}
    return plain_arguments(move_data_to_device(metric.metric_state, "cpu") | counters)


def _metrics(trainer: Trainer) -> Iterator[tuple[str, Metric]]:
    """List the module's metrics, each before those within it, which its reset clears too."""
    owners = {"model": trainer.lightning_module} | {
        f"spikes {index}": spikes.running_mean for index, spikes in enumerate(callbacks_of(trainer, SpikeDetection))
    }
    for prefix, owner in owners.items():
        yield from ((path, part) for path, part in owner.named_modules(prefix=prefix) if isinstance(part, Metric))
