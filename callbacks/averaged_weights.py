"""Using averaged weights after training."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import PathLike, absolute
from lightning_tasks.storage.checkpoint_format import chosen_weights, read_checkpoint


def load_averaged_weights(checkpoint: PathLike) -> dict[str, Tensor]:
    """Return a state dict with the average that SWASnapshots or EMA saved in a checkpoint, for ``load_state_dict``."""
    path = absolute(checkpoint)
    return chosen_weights(read_checkpoint(path), "averaged", path)[0]


@torch.no_grad()
def recompute_batch_norm(
    module: nn.Module, batches: Iterable[Any], forward: Callable[[Any], Any] | None = None
) -> None:
    """Set each batch norm's running statistics to their plain mean over the batches, for the module's present weights.

    Unlike ``torch.optim.swa_utils.update_bn`` it leaves dropout off, as it will be when the statistics are used.
    A layer of another class takes part by having ``momentum`` and ``running_mean``.

    Args:
        module: Typically one that has just been given averaged weights.
        batches: Training batches; they are moved to the module's device.
        forward: Runs the module on a batch. Default: calls it on the batch, or on a sequence's first element.
    """
    layers: list[Any] = [
        layer
        for layer in module.modules()
        if hasattr(layer, "momentum") and getattr(layer, "running_mean", None) is not None
    ]
    if not layers:
        return
    modes = {layer: layer.training for layer in module.modules()}
    momenta = [layer.momentum for layer in layers]
    limits = {layer: (layer.rmax, layer.dmax) for layer in layers if hasattr(layer, "set_renorm_limits")}
    seen = 0
    try:
        module.eval()
        for layer in limits:
            layer.set_renorm_limits(1.0, 0.0)  # the old statistics must not leak into the new
        for seen, batch in enumerate(batches, start=1):
            for layer in layers:
                layer.training, layer.momentum = True, 1 / seen
            batch = move_data_to_device(batch, layers[0].running_mean.device)
            if forward is None:
                module(batch[0] if isinstance(batch, list | tuple) else batch)
            else:
                forward(batch)
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
        for layer, (rmax, dmax) in limits.items():
            layer.set_renorm_limits(rmax, dmax)
        for layer, training in modes.items():
            layer.training = training
    if not seen:
        raise InputError("recompute_batch_norm was given no batches. Pass a training loader.")
