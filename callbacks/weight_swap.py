"""Other weights put into a module for the length of an evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_tasks.callbacks.shadow_weights import ShadowWeights, copy_all, named_tensors
from lightning_tasks.runtime.pruning import apply_masks
from lightning_tasks.runtime.ranks import rank_and_world_size
from lightning_tasks.storage.pruned_names import pruned_names


class WeightSwap:
    """Swaps other weights into a module when it is made. Under DDP, all ranks must make it together."""

    def __init__(self, module: nn.Module, substitute: ShadowWeights) -> None:
        live = named_tensors(module)
        self._module = module
        self._pruned = pruned_names(live)
        # A buffer that has changed its size since the last update has no substitute.
        self._substitute = {n: t for n, t in substitute.fitted_to(live).items() if t.shape == live[n].shape}
        # Buffers drift apart between DDP's broadcasts. Stashing each rank's own and putting them back would make the
        # next step differ from that of a run resumed here, which has rank 0's everywhere.
        _share_buffers(module)
        self.live = {name: live[name].detach().clone() for name in self._substitute}
        self._swap_in()
        _share_buffers(module)
        self._substitute = {
            name: tensor if isinstance(live[name], nn.Parameter) else live[name].clone()
            for name, tensor in self._substitute.items()
        }

    def undo(self) -> None:
        self._load(self.live)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Have the live weights in the module for the length of a block."""
        self.undo()
        try:
            yield
        finally:
            self._swap_in()

    def _swap_in(self) -> None:
        self._load(self._substitute)

    def _load(self, tensors: dict[str, Tensor]) -> None:
        targets = named_tensors(self._module)
        for name, tensor in tensors.items():
            if targets[name].shape != tensor.shape:  # a buffer that the evaluation has resized
                targets[name].data = torch.empty_like(tensor, dtype=targets[name].dtype)
        copy_all([targets[name] for name in tensors], [t.to(targets[name].device) for name, t in tensors.items()])
        apply_masks(self._module, self._pruned)


@torch.no_grad()
def _share_buffers(module: nn.Module) -> None:
    if rank_and_world_size()[1] > 1:
        for tensor in named_tensors(module).values():
            if not isinstance(tensor, nn.Parameter):
                dist.broadcast(tensor, src=0)
