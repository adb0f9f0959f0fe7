"""The device on which a command runs its network, and the line that says so."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_tasks.core import checks
from lightning_tasks.core.console import echo
from lightning_tasks.runtime import internals
from lightning_tasks.runtime.random_state import CPU


def chosen_device(name: str, would_gain: bool, needs_float64: bool = False) -> torch.device:
    """Return the device for ``--device``. auto is the best there is, unless the job is too small to gain."""
    device, reason = CPU, ""
    if name != "auto":
        device = checks.usable_device("device", name)
    elif (best := torch.accelerator.current_accelerator(check_available=True)) is not None:
        device, reason = (best, "") if would_gain else (CPU, ", as this job is too small to gain from a GPU")
    if needs_float64 and device.type == "mps":
        device, reason = CPU, ", as this job needs float64, which MPS lacks"
    echo(f"Device: {_name_of(device)}{reason}")
    return device


def device_name(trainer: Trainer) -> str:
    """Return a device's name without starting CUDA, which ranks that are yet to be forked could then not use."""
    device = trainer.strategy.root_device
    return device.type.upper() if internals.spawns_ranks(trainer) else _name_of(device)


def describe_devices(trainer: Trainer, batch_size: int | None = None) -> str:
    """Describe a Trainer's devices and, given the batch size per device, the samples in one optimiser step."""
    count, accumulated = trainer.num_devices * trainer.num_nodes, trainer.accumulate_grad_batches
    text = f"{count} x {device_name(trainer)}, precision {trainer.precision}"
    if not isinstance(batch_size, int):
        return text
    factors = [f"{n} {what}" for n, what in ((count, "devices"), (accumulated, "accumulated")) if n > 1]
    parts = f" ({' x '.join([f'{batch_size:,}', *factors])})" if factors else ""
    return f"{text}, total batch {batch_size * count * accumulated:,}{parts}"


@contextmanager
def as_trained(task: LightningModule, trainer: Trainer) -> Iterator[None]:
    """Put the task back on the run's device and at its precision, after Lightning has moved it to the CPU."""
    # A process that has used CUDA could start no further ranks by forking.
    if internals.spawns_ranks(trainer):
        yield
        return
    try:
        task.to(trainer.strategy.root_device)
        with trainer.precision_plugin.forward_context() if "mixed" in trainer.precision else nullcontext():
            yield
    finally:
        task.cpu()


def _name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
