"""Pruning across a checkpoint. ``ModelPruning`` saves no masks, or saves them in a form that it cannot load."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelPruning
from torch import Tensor, nn
from torch.nn.utils import prune

from lightning_tasks.runtime import internals
from lightning_tasks.runtime.singleton import callbacks_of
from lightning_tasks.storage.pruned_names import MASK, ORIGINAL, named_like, pruned_names


def load_pruned_weights_too(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """Let a module that is not pruned load the weights of one that is, as a ``load_state_dict`` pre-hook."""
    if pruned_names(state):
        renamed = named_like(state, module.state_dict())
        state.clear()
        state.update(renamed)


def pruned_weights(trainer: Trainer) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each pruned weight with its mask."""
    state = trainer.lightning_module.state_dict() if callbacks_of(trainer, ModelPruning) else {}
    return {name: (state[name + ORIGINAL], state[name + MASK].bool()) for name in pruned_names(state)}


def prune_again(trainer: Trainer, weights: dict[str, tuple[Tensor, Tensor]]) -> None:
    """Restore the pruning. Call it once the optimiser exists, as pruning changes the order of the parameters."""
    module = trainer.lightning_module
    for name, (_, mask) in weights.items():
        layer, _, attribute = name.rpartition(".")
        prune.custom_from_mask(module.get_submodule(layer), attribute, mask.to(module.device))
    for pruning in callbacks_of(trainer, ModelPruning) if weights else ():
        # On a CPU a rewind makes the weights share their memory with those to rewind to, which later ones rely on.
        if internals.rewinds_weights(pruning):
            pruning.apply_lottery_ticket_hypothesis()
    with torch.no_grad():
        for name, (original, _) in weights.items():
            module.get_parameter(name + ORIGINAL).copy_(original)
    apply_masks(module, list(weights))


def apply_masks(module: nn.Module, names: list[str]) -> None:
    """Apply the masks now. torch does so only in a forward pass, and chooses what to prune next from the result."""
    for name in names:
        layer, _, attribute = name.rpartition(".")
        masked = module.get_parameter(name + ORIGINAL).detach() * module.get_buffer(name + MASK)
        setattr(module.get_submodule(layer), attribute, masked)
